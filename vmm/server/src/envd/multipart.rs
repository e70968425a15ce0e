//! The files of a `multipart/form-data` body as streams, in bounded memory.

use std::io::{self, Read};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use multer::{Field, Multipart};

use crate::fault::{Fault, Kind, Result, invalid};

const PART_LEN: usize = 64 << 10;
/// The parser keeps all that it is given until it finds a boundary or the end of a part's headers.
const MAX_UNPARSED_LEN: usize = 1 << 20;

/// The parser takes all input that is ready, however much it holds. So it gets some only when it is stuck.
#[derive(Default)]
struct Feed {
    is_stuck: AtomicBool,
    /// What it has been given in the current step.
    unparsed_len: AtomicUsize,
}

/// The content of one file.
struct Content<'a, 'r> {
    field: Field<'r>,
    part: Bytes,
    feed: &'a Feed,
}

/// Calls `store` with the `filename` and the content of each part that is called `file`.
pub(super) fn for_each_file(
    content_type: &str,
    body: &mut (dyn Read + Send),
    mut store: impl FnMut(Option<String>, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let boundary = multer::parse_boundary(content_type).map_err(to_fault)?;
    let feed = &Feed::default();
    let parts = futures_util::stream::poll_fn(move |_| {
        match feed.is_stuck.swap(false, Ordering::Relaxed) {
            true => Poll::Ready(feed.read_part(body).transpose()),
            false => Poll::Pending,
        }
    });
    let mut form = Multipart::new(parts, boundary);
    while let Some(field) = feed.complete(form.next_field())? {
        // As in Go's parser, which E2B uses. Nothing is percent-decoded.
        let filename = field.file_name().map(|name| name.replace(r"\\", r"\"));
        let is_file = field.name() == Some("file");
        let mut content = Content { field, part: Bytes::new(), feed };
        if is_file {
            store(filename, &mut content)?;
        }
        io::copy(&mut content, &mut io::sink())?;
    }
    Ok(())
}

impl Feed {
    /// Runs one step of the parser, which waits for nothing but input.
    fn complete<T>(&self, step: impl Future<Output = multer::Result<T>>) -> Result<T> {
        self.unparsed_len.store(0, Ordering::Relaxed);
        let mut step = pin!(step);
        loop {
            match step.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(outcome) => return outcome.map_err(to_fault),
                Poll::Pending => self.is_stuck.store(true, Ordering::Relaxed),
            }
        }
    }

    fn read_part(&self, body: &mut dyn Read) -> Result<Option<Vec<u8>>> {
        let mut part = vec![0; PART_LEN];
        let len = body.read(&mut part)?;
        if self.unparsed_len.fetch_add(len, Ordering::Relaxed) > MAX_UNPARSED_LEN {
            return invalid("the form has 1 MiB with no content in it");
        }
        part.truncate(len);
        Ok((len > 0).then_some(part))
    }
}

fn to_fault(error: multer::Error) -> Fault {
    let malformed = |error: &dyn std::fmt::Display| {
        Kind::Invalid.because(format!("the form is malformed: {error}"))
    };
    match error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast().map_or_else(|it| malformed(&it), |it| *it)
        }
        other => malformed(&other),
    }
}

impl Read for Content<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() {
            let part = self.feed.complete(self.field.chunk()).map_err(io::Error::other)?;
            let Some(part) = part else { return Ok(0) };
            self.part = part;
        }
        let len = buffer.len().min(self.part.len());
        self.part.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: &str = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"/a/%22é\"\r\n\r\n\
        one\r\n--b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n\r\n--b--\r\n";

    fn files(mut body: impl Read + Send) -> Result<Vec<(Option<String>, Vec<u8>)>> {
        let mut files = Vec::new();
        for_each_file("multipart/form-data; boundary=b", &mut body, |name, content| {
            let mut bytes = Vec::new();
            content.read_to_end(&mut bytes)?;
            files.push((name, bytes));
            Ok(())
        })?;
        Ok(files)
    }

    #[test]
    fn a_form_that_never_begins_is_not_collected() {
        assert_eq!(files(io::repeat(b'x')).unwrap_err().kind, Kind::Invalid);
    }

    #[test]
    fn small_parts_do_not_make_it_read_ahead() {
        let small = "--b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n1\r\n".repeat(100);
        let mut body = Read::chain(small.as_bytes(), io::repeat(b'x')).take(u64::MAX);
        let mut count = 0;
        let outcome = for_each_file("multipart/form-data; boundary=b", &mut body, |_, _| {
            count += 1;
            if count < 100 { Ok(()) } else { invalid("enough") }
        });
        assert_eq!(outcome.unwrap_err().message, "enough");
        assert_eq!(u64::MAX - body.limit(), small.len() as u64);
    }

    /// Wherever a read ends, even within a boundary.
    #[test]
    fn a_form_can_be_split_anywhere() {
        for (start, rest) in (0..FORM.len()).map(|index| FORM.as_bytes().split_at(index)) {
            assert_eq!(files(Read::chain(start, rest)).unwrap(), files(FORM.as_bytes()).unwrap());
        }
    }

    #[test]
    fn fuzz_e2b_multipart() {
        let expected = [(Some("/a/%22é".into()), b"one".to_vec()), (None, Vec::new())];
        assert_eq!(files(FORM.as_bytes()).unwrap(), expected);
        calve_fuzz::check(&[FORM.into()], 3000, |input| {
            let (start, rest) = input.split_at(input.len() / 2);
            if let (Ok(whole), Ok(split)) = (files(input), files(Read::chain(start, rest))) {
                assert_eq!(whole, split);
            }
        });
    }
}
