//! Splits the command's input into lines, whichever system saved it.

use std::io::{ErrorKind, Read};

use anyhow::{Context, Result, ensure};

const CHUNK_BYTES: usize = 8 << 10;

/// The lines of UTF-8 or UTF-16 text, each given as soon as it has arrived.
///
/// A line ends in LF, CRLF or CR alone. A byte order mark is dropped.
pub struct Lines<R> {
    source: R,
    max_line_mib: u64,
    decoder: encoding_rs::Decoder,
    /// The text of the latest read, of which the first `consumed` bytes have been used.
    chunk: String,
    consumed: usize,
    /// The previous line ended in CR, so an LF that comes next belongs to that ending.
    after_carriage_return: bool,
    source_ended: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(source: R, max_line_mib: u64) -> Self {
        Self {
            source,
            max_line_mib,
            decoder: encoding_rs::UTF_8.new_decoder(),
            chunk: String::new(),
            consumed: 0,
            after_carriage_return: false,
            source_ended: false,
        }
    }

    fn next_line(&mut self) -> Result<Option<String>> {
        let mut line = String::new();
        loop {
            if self.consumed == self.chunk.len() {
                if self.source_ended {
                    return Ok(Some(line).filter(|line| !line.is_empty()));
                }
                self.read_chunk()?;
                continue;
            }
            let rest = &self.chunk[self.consumed..];
            if std::mem::take(&mut self.after_carriage_return) && rest.starts_with('\n') {
                self.consumed += 1;
                continue;
            }
            let ending = rest.find(['\r', '\n']);
            line += &rest[..ending.unwrap_or(rest.len())];
            let limit = self.max_line_mib;
            ensure!(line.len() as u64 <= limit << 20, "a line is over the limit of {limit} MiB");
            let Some(ending) = ending else {
                self.consumed = self.chunk.len();
                continue;
            };
            self.after_carriage_return = rest[ending..].starts_with('\r');
            self.consumed += ending + 1;
            return Ok(Some(line));
        }
    }

    fn read_chunk(&mut self) -> Result<()> {
        let mut bytes = [0; CHUNK_BYTES];
        let len = loop {
            match self.source.read(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => break outcome?,
            }
        };
        self.source_ended = len == 0;
        self.consumed = 0;
        self.chunk.clear();
        self.chunk.reserve(self.decoder.max_utf8_buffer_length(len).context("the input is too long")?);
        let (_, _, is_damaged) =
            self.decoder.decode_to_string(&bytes[..len], &mut self.chunk, self.source_ended);
        ensure!(!is_damaged, "it is not UTF-8 text; save it as UTF-8");
        Ok(())
    }
}

impl<R: Read> Iterator for Lines<R> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_line().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(source: impl Read) -> Result<Vec<String>> {
        Lines::new(source, 1).collect()
    }

    #[test]
    fn every_ending_and_encoding_gives_the_same_lines_wherever_a_read_stops() {
        let text = "\u{feff}one\rtwo\r\n\r\nthré\u{2028}e\n\rlast";
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [text.as_bytes(), &utf16] {
            for cut in 0..=bytes.len() {
                let lines = lines_of(bytes[..cut].chain(&bytes[cut..])).unwrap();
                assert_eq!(lines, ["one", "two", "", "thré\u{2028}e", "", "last"], "cut at {cut}");
            }
        }
        assert_eq!(lines_of(&b"only\r\n"[..]).unwrap(), ["only"]);
    }

    #[test]
    fn damaged_text_and_an_endless_line_are_refused() {
        assert!(lines_of(&b"caf\xe9\n"[..]).unwrap_err().to_string().contains("not UTF-8"));
        assert!(lines_of(std::io::repeat(b'a')).unwrap_err().to_string().contains("limit of 1 MiB"));
    }
}
