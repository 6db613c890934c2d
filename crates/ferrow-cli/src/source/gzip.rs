//! Reads what `gzip -d` reads: any number of members, and zeros as padding after them.

use std::io::{self, BufRead, ErrorKind, Read};

use flate2::bufread::GzDecoder;

pub(super) const MAGIC: &[u8] = b"\x1f\x8b";

/// Holds the member being read, and nothing after the last.
pub(super) struct Decoder<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Decoder<R> {
    pub(super) fn new(input: R) -> Self {
        Self(Some(GzDecoder::new(input)))
    }
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(buffer).map_err(explain)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let another = find_member(member.get_mut())?;
            self.0 = self.0.take().filter(|_| another).map(|it| GzDecoder::new(it.into_inner()));
        }
        Ok(0)
    }
}

/// Skips padding, and says whether a member follows.
fn find_member(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let ahead = input.fill_buf()?;
        let zeros = ahead.iter().take_while(|&&byte| byte == 0).count();
        match ahead.first() {
            None => return Ok(false),
            Some(0) => input.consume(zeros),
            Some(&byte) if byte == MAGIC[0] => return Ok(true),
            Some(_) => return Err(io::Error::other("other bytes follow its gzip data")),
        }
    }
}

fn explain(error: io::Error) -> io::Error {
    io::Error::other(match error.kind() {
        ErrorKind::UnexpectedEof => "it is truncated: its gzip data ends early".into(),
        ErrorKind::InvalidInput | ErrorKind::InvalidData => format!("it is damaged: {error}"),
        _ => return error,
    })
}
