//! The files of a `multipart/form-data` body as streams, in bounded memory.

use std::io::{self, Read};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use bytes::{Buf, Bytes};
use futures_executor::block_on;
use multer::{Field, Multipart};

use crate::fault::{Fault, Kind, Result, invalid};

const PART_LEN: usize = 64 << 10;
/// The parser keeps all that it is given until it finds a boundary or the end of a part's headers.
const MAX_UNPARSED_LEN: usize = 1 << 20;

/// The content of one file.
struct Content<'a, 'r> {
    field: Field<'r>,
    part: Bytes,
    unparsed_len: &'a AtomicUsize,
}

/// Calls `store` with the `filename` and the content of each part that is called `file`.
pub(super) fn for_each_file(
    content_type: &str,
    body: &mut (dyn Read + Send),
    mut store: impl FnMut(Option<String>, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let boundary = multer::parse_boundary(content_type).map_err(to_fault)?;
    let (unparsed_len, mut is_parsers_turn) = (&AtomicUsize::new(0), false);
    let parts = futures_util::stream::poll_fn(move |context| {
        // It reads for as long as anything is ready, so it is made to wait after each part.
        if std::mem::replace(&mut is_parsers_turn, false) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        is_parsers_turn = true;
        Poll::Ready(read_part(body, unparsed_len).transpose())
    });
    let mut form = Multipart::new(parts, boundary);
    while let Some(field) = block_on(form.next_field()).map_err(to_fault)? {
        // As in Go's parser, which E2B uses. Nothing is percent-decoded.
        let filename = field.file_name().map(|name| name.replace(r"\\", r"\"));
        let is_file = field.name() == Some("file");
        let mut content = Content { field, part: Bytes::new(), unparsed_len };
        if is_file {
            store(filename, &mut content)?;
        }
        io::copy(&mut content, &mut io::sink())?;
    }
    Ok(())
}

fn read_part(body: &mut dyn Read, unparsed_len: &AtomicUsize) -> Result<Option<Vec<u8>>> {
    let mut part = vec![0; PART_LEN];
    let len = body.read(&mut part)?;
    if unparsed_len.fetch_add(len, Ordering::Relaxed) > MAX_UNPARSED_LEN {
        return invalid("the form has 1 MiB with no content in it");
    }
    part.truncate(len);
    Ok((len > 0).then_some(part))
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
            let part = block_on(self.field.chunk()).map_err(|it| io::Error::other(to_fault(it)))?;
            self.unparsed_len.store(0, Ordering::Relaxed);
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
