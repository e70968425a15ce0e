//! Fuzzes manifests, chunks, URLs and S3's responses. An input's first byte says which it is.

use std::collections::HashMap;
use std::time::Duration;

use calve_fuzz::Input;
use serde_json::json;
use ureq::Body;
use ureq::http::{Response, Uri};

use crate::hash::Hash;
use crate::keys::{ChunkKey, usual_key};
use crate::location::Root;
use crate::manifest::{Head, Manifest, to_json};
use crate::objects::bucket::{Bucket, parse_page};
use crate::objects::{Moved, Objects, Page};
use crate::{Error, Location, Result, Store};

const CHUNK: [u8; 4096] = [7; 4096];

#[test]
fn fuzz_manifest() {
    let hash = Hash::of(&CHUNK);
    let manifest = json!({"calve_snapshot": 1, "chunk_bytes": 65536, "working_set": [0, 2], "files": [
        {"name": "state", "bytes": 4096, "chunks": [[0, hash]]},
        {"name": "memory", "bytes": 135168, "chunks": [[0, hash], [2, hash]]},
        {"name": "disk-root.qcow2", "bytes": 1_u64 << 40, "chunks": [[9, hash]]},
    ]});
    let list = format!(
        "<ListBucketResult xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Contents>\
         <Key>{}.unused-9-0123456789abcdef</Key><Size>9</Size>\
         <LastModified>2030-01-01T00:00:00.000Z</LastModified></Contents></ListBucketResult>",
        usual_key(&hash)
    );
    let samples = [
        (4, list.into()),
        (0, to_json(&manifest)),
        (1, to_json(&Head::new(hash))),
        (1, zstd::bulk::compress(&CHUNK, 3).unwrap()),
        (2, "s3://bucket/team/py:v3 é+%41?#\\".into()),
        (2, "file:///directory/py:v3".into()),
        (3, b"\x2d\x01\x03r-2<Error><Code>PermanentRedirect</Code></Error>".into()),
        (3, b"\x94\x01\0<Error><Code>NoSuchKey</Code></Error>".into()),
    ];
    let samples = samples.map(|(kind, bytes)| [vec![kind], bytes].concat());

    let settings = HashMap::from([
        ("AWS_ENDPOINT_URL", "http://localhost:1"),
        ("AWS_ACCESS_KEY_ID", "key"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
    ]);
    // It only signs URLs and checks responses: nothing is sent.
    let bucket = |name: &str| {
        let variables = settings.iter().map(|(&name, &value)| (name.into(), value.into()));
        Bucket::new(name, variables, Duration::ZERO, Duration::ZERO).unwrap()
    };
    let checker = bucket("bucket");
    let mut store = Store::open("file:///absent/x".parse().unwrap(), Duration::ZERO).unwrap();
    calve_fuzz::check(&samples, 10_000, |bytes| {
        let mut input = Input(bytes);
        let outcome = match input.u8() % 5 {
            0 => Manifest::parse(input.0).map(|manifest| check_manifest(&manifest)),
            1 => {
                store.objects = Box::new(Always(input.0.into()));
                let chunk = store.chunk(&Hash::of(&CHUNK), CHUNK.len());
                chunk.map(|chunk| assert_eq!(chunk, CHUNK)).and(store.look_up().map(drop))
            }
            2 => return check_location(&String::from_utf8_lossy(input.0), bucket),
            3 => check_reply(input, &checker),
            _ => return check_list(input.0),
        };
        if let Err(Error { message, .. }) = outcome {
            assert!(message.len() < 400 && !message.contains(char::is_control), "{message:?}");
        }
    });
}

/// Has the same bytes under every key.
struct Always(Vec<u8>);

impl Objects for Always {
    fn get(&self, _: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        Ok(Some(Input(&self.0).bytes(limit).into()))
    }

    fn renew(&self, _: &str) -> Result<bool> {
        Ok(true)
    }

    fn put(&self, _: &str, _: &[u8]) -> Result<()> {
        unreachable!("it is only read")
    }

    fn list(&self, _: &str, _: Option<&str>) -> Result<Page> {
        Ok(Page::default())
    }

    fn move_or_copy(&self, _: &str, _: &str) -> Result<Moved> {
        unreachable!("it is only read")
    }

    fn remove(&self, _: &str) -> Result<()> {
        unreachable!("it is only read")
    }
}

/// Its files stay in their directory, and its pieces stay in their files and do not overlap.
fn check_manifest(manifest: &Manifest) {
    for file in &manifest.files {
        let parts: Vec<_> = std::path::Path::new(&file.name).components().collect();
        assert!(matches!(parts[..], [std::path::Component::Normal(_)]));
        assert!(!["manifest", "arrived", "memory.arriving", "seal"].contains(&&*file.name));
    }
    let (mut end, mut total) = ((0, 0), 0);
    for piece in manifest.pieces() {
        assert!(piece.len > 0 && (piece.file, piece.offset) >= end);
        end = (piece.file, piece.offset + piece.len as u64);
        assert!(end.1 <= manifest.files[piece.file].bytes);
        total += piece.len as u64;
    }
    assert_eq!(manifest.bytes(), total);
    let json = to_json(manifest);
    assert_eq!(to_json(&Manifest::parse(&json).unwrap()), json);
}

/// A name reaches the server as it was typed, and leads nowhere else.
fn check_location(text: &str, bucket: impl Fn(&str) -> Bucket) {
    let Ok(location) = text.parse::<Location>() else { return };
    assert!(Location::is_url(text) && location.to_string() == text);
    let Root::Bucket(name) = &location.root else { return };
    let url: Uri = bucket(name).url_to_get(&location.name).unwrap().parse().unwrap();
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte) {
        true => char::from(byte).into(),
        false => format!("%{byte:02X}"),
    };
    let key: String = location.name.bytes().map(encode).collect();
    assert_eq!(url.authority().unwrap(), "localhost:1");
    assert_eq!(url.path(), format!("/{name}/{key}"));
}

/// What a collection takes for a chunk is among the chunks.
fn check_list(xml: &[u8]) {
    for object in parse_page(xml).unwrap_or_default().objects {
        if let Some(ChunkKey { hash, .. }) = ChunkKey::parse(&object.key) {
            let suffix = object.key.strip_prefix(&usual_key(&hash)).unwrap();
            assert!(!suffix.contains('/'), "{suffix}");
        }
    }
}

/// Only a 2xx status counts as success, and only 404 as a missing object.
fn check_reply(mut input: Input, bucket: &Bucket) -> Result<()> {
    let (status, region_len) = (input.u16(), input.u8());
    let region = input.bytes(region_len.into());
    let head = Response::builder().status(status).header("x-amz-bucket-region", region);
    let Ok(reply) = head.body(Body::builder().data(input.0)) else { return Ok(()) };
    let exists = bucket.check_response("key", Ok(reply))?.is_some();
    assert!(if exists { status / 100 == 2 } else { status == 404 });
    Ok(())
}
