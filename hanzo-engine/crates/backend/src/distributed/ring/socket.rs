//! Frames over TCP: four bytes of length, and then that many.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use crate::distributed::link::{Link, within_limit};

pub(super) struct Socket {
    stream: TcpStream,
    outgoing: Vec<u8>,
    written: usize,
    /// The length of the frame that is coming, once that has come.
    expected: Option<usize>,
    incoming: Vec<u8>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, outgoing: Vec::new(), written: 0, expected: None, incoming: Vec::new() })
    }

    /// Takes memory only as the bytes come.
    fn read(&mut self, len: usize) -> io::Result<Option<Vec<u8>>> {
        match (&self.stream).take((len - self.incoming.len()) as u64).read_to_end(&mut self.incoming) {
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
        const USUAL_BYTES: usize = 1 << 16;
        if self.expected.is_none()
            && let Some(&[a, b, c, d]) = self.read(size_of::<u32>())?.as_deref()
        {
            let len = within_limit(u32::from_le_bytes([a, b, c, d]) as usize, limit)?;
            self.incoming.reserve(len.min(USUAL_BYTES));
            self.expected = Some(len);
        }
        let Some(len) = self.expected else { return Ok(None) };
        Ok(self.read(len)?.inspect(|_| self.expected = None))
    }
}
