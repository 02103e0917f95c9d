//! A link over a non-blocking TCP stream. Each frame is preceded by its length, as a little-endian `u32`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use crate::distributed::link::{Link, check_frame_len};

/// The most memory that is reserved for a frame on the word of its length prefix alone.
const MAX_RESERVED_BYTES: usize = 1 << 16;

pub(super) struct Socket {
    stream: TcpStream,
    outgoing: Vec<u8>,
    /// How many bytes of `outgoing` have been written to the stream.
    written: usize,
    /// The length of the frame that is arriving, once its length prefix has been read.
    incoming_len: Option<usize>,
    /// What has arrived so far of the length prefix, or of the frame.
    incoming: Vec<u8>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, outgoing: Vec::new(), written: 0, incoming_len: None, incoming: Vec::new() })
    }

    /// Reads towards a total of `len` bytes, and returns them once all have arrived. Memory grows only as they do.
    fn read(&mut self, len: usize) -> io::Result<Option<Vec<u8>>> {
        let missing = len - self.incoming.len();
        match (&self.stream).take(missing as u64).read_to_end(&mut self.incoming) {
            Ok(_) if self.incoming.len() == len => Ok(Some(std::mem::take(&mut self.incoming))),
            Ok(_) => Err(io::Error::other("the connection was closed")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Link for Socket {
    fn send(&mut self, frame: &[u8]) {
        self.outgoing.extend(u32::try_from(frame.len()).unwrap_or(u32::MAX).to_le_bytes());
        self.outgoing.extend_from_slice(frame);
    }

    fn flush(&mut self) -> io::Result<bool> {
        while self.written < self.outgoing.len() {
            match self.stream.write(&self.outgoing[self.written..]) {
                Ok(len) => self.written += len,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Ok(false);
                }
                Err(error) => return Err(error),
            }
        }
        self.outgoing.clear();
        self.written = 0;
        Ok(true)
    }

    fn receive(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>> {
        if self.incoming_len.is_none()
            && let Some(&[a, b, c, d]) = self.read(size_of::<u32>())?.as_deref()
        {
            let len = u32::from_le_bytes([a, b, c, d]) as usize;
            check_frame_len(len, limit)?;
            self.incoming.reserve(len.min(MAX_RESERVED_BYTES));
            self.incoming_len = Some(len);
        }
        let Some(len) = self.incoming_len else { return Ok(None) };
        let frame = self.read(len)?;
        if frame.is_some() {
            self.incoming_len = None;
        }
        Ok(frame)
    }
}
