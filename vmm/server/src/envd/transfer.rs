//! `/files`: downloads and uploads, which pass through a part at a time.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use calve_sandbox::{Files, WriteMode};
use flate2::bufread::MultiGzDecoder;
use hyper::StatusCode;
use serde_json::json;

use super::account::Account;
use super::multipart::for_each_file;
use crate::fault::{Fault, Kind, Result, invalid, unsupported};
use crate::http::{Body, Reply, Request};
use crate::sandboxes::Entry;
use crate::state::State;

const PART_LEN: usize = 64 << 10;
const MAX_UPLOAD_LEN: u64 = 64 << 30;
const MAX_FILES: usize = 10_000;

pub(super) fn download(entry: &Entry, request: &Request) -> Result<Reply> {
    let account = Account::find(entry, request.query("username"))?;
    let path = account.resolve(request.query("path").unwrap_or_default())?;
    let mut file = account.files(&entry.sandbox).open(path)?;
    let reply = Reply::stream("application/octet-stream", move |sink| {
        loop {
            let mut part = vec![0; PART_LEN];
            match file.read(&mut part)? {
                0 => return Ok(()),
                len => part.truncate(len),
            }
            sink.send(part)?;
        }
    });
    // A browser must not run a guest's file as a page of the server's.
    Ok(reply.header("x-content-type-options", "nosniff"))
}

pub(super) fn upload(state: &State, entry: &Entry, mut request: Request) -> Result<Reply> {
    if request.head.headers.keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return unsupported("metadata on files");
    }
    request.check_len(MAX_UPLOAD_LEN).and_then(|()| state.check_space())?;
    let account = Account::find(entry, request.query("username"))?;
    let given_path = request.query("path").map(String::from);
    let content_type = request.header("content-type").unwrap_or_default().to_owned();
    let mut decoded: Box<dyn Read + Send> = match request.header("content-encoding") {
        None | Some("identity") => Box::new(&mut request.body),
        Some("gzip") => {
            Box::new(MultiGzDecoder::new(BufReader::with_capacity(PART_LEN, &mut request.body)))
        }
        Some(other) => return unsupported(format_args!("the encoding {other:?}")),
    };
    let mut body = Upload { source: &mut decoded, len: 0 };

    let (files, mut stored) = (account.files(&entry.sandbox), Vec::new());
    let mut store_as = |filename: Option<String>, content: &mut dyn Read| {
        let path =
            given_path.clone().or(filename).filter(|it| !it.is_empty() && !it.ends_with('/'));
        let path =
            account.resolve(&path.ok_or_else(|| Kind::Invalid.because("the file has no name"))?)?;
        if stored.len() == MAX_FILES {
            return invalid(format!("an upload has at most {MAX_FILES} files"));
        }
        store(&files, &path, content)
            .map_err(|fault| fault.recast(Kind::Conflict, Kind::Invalid))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        stored.push(json!({"name": name, "path": path.to_string_lossy(), "type": "file"}));
        Ok(())
    };
    match content_type.to_ascii_lowercase().starts_with("multipart/") {
        true => for_each_file(&content_type, &mut body, &mut store_as)?,
        false => store_as(None, &mut body)?,
    }
    if stored.is_empty() {
        return invalid("the form has no part called `file`");
    }
    Ok(Reply::json(StatusCode::OK, &stored.into()))
}

/// A file that exists is replaced only once all of the new one has come. A new file is written in
/// place, so that a watch sees it created. A failure leaves it, since it may be a retry's by then.
fn store(files: &Files<'_>, path: &Path, content: &mut dyn Read) -> Result<()> {
    let is_new = files.stat(path).map_err(Fault::from).is_err_and(|it| it.kind == Kind::NotFound);
    let mode = if is_new { WriteMode::Overwrite } else { WriteMode::Replace };
    let mut file = files.create_with(path, mode, None)?;
    let mut part = vec![0; PART_LEN];
    loop {
        match content.read(&mut part)? {
            0 => return Ok(file.finish()?),
            len => file.write_all(&part[..len])?,
        }
    }
}

/// A body after any decompression.
struct Upload<'a> {
    source: &'a mut (dyn Read + Send),
    len: u64,
}

impl Read for Upload<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let not_gzip =
            |error: io::Error| Kind::Invalid.because(format!("the body is not gzip: {error}"));
        let len =
            self.source.read(buffer).map_err(|error| error.downcast().unwrap_or_else(not_gzip));
        let len = len.map_err(io::Error::other::<Fault>)?;
        self.len += len as u64;
        if self.len > MAX_UPLOAD_LEN {
            return Err(io::Error::other(Body::too_large(MAX_UPLOAD_LEN)));
        }
        Ok(len)
    }
}
