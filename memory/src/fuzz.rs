//! Feeds this crate what other processes and files control. An input's first byte chooses what.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use calve_snapshot::HugePages;
use calve_snapshot::memory::{Image, WorkingSet, offset_of};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vm_memory::{Bytes, GuestAddress};

use crate::page_server::{Connection, Reply, Request};
use crate::{Backing, PAGE_SIZE, PageMap, PageSet, Pages, Ram};

const PAGES: u64 = 16;

#[test]
fn fuzz_memory() {
    // Every byte of a file is its number.
    let files = [1, 2, 3].map(|byte| {
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        file.write_all_at(&vec![byte; PAGES as usize * PAGE_SIZE], 0).unwrap();
        file
    });
    let page_map = Arc::new(PageMap::open());
    let samples = [
        b"\x00\x0c\xf1\x38\xe1{\"written\":[{\"start\":1,\"end\":2},{\"start\":4,\"end\":70000}],\
          \"used\":[{\"start\":0,\"end\":9},{\"start\":12,\"end\":16}]}"
            .to_vec(),
        b"\x01\"Start\"\n{\"Pages\":[1,70000]}\n\"More\"\n\"All\"\n\
          {\"Disks\":[{\"inode\":7,\"range\":{\"start\":0,\"end\":9}}]}\n"
            .to_vec(),
        b"\x02{\"Waiting\":{\"done\":1,\"total\":2}}\n\
          {\"Ready\":{\"ranges\":[{\"start\":0,\"end\":9}],\"is_all\":false}}\n\
          {\"Failed\":\"no\"}\n"
            .to_vec(),
    ];
    calve_fuzz::check(&samples, 3000, |input| match input {
        [0, a, b, c, d, working_set @ ..] => {
            let diffs = [u16::from_le_bytes([*a, *b]), u16::from_le_bytes([*c, *d])];
            mapping(&files, diffs, working_set, &page_map);
        }
        [1, lines @ ..] => messages::<Request>(lines),
        [2, lines @ ..] => messages::<Reply>(lines),
        _ => {}
    });
}

/// Each page is mapped from the last diff whose bitmap has it, and no working set changes that.
fn mapping(files: &[File; 3], diffs: [u16; 2], working_set: &[u8], page_map: &Arc<PageMap>) {
    let mut image = Image::flat(files[0].try_clone().unwrap());
    let mut expected = [1; PAGES as usize];
    for (byte, bitmap) in (2..).zip(diffs) {
        let mut pages = PageSet::default();
        pages.insert_bitmap(0, &[bitmap.into()]);
        let runs: Vec<Pages> = pages.runs();
        for page in runs.iter().cloned().flatten() {
            expected[page as usize] = byte;
        }
        image = image.with_diff(files[usize::from(byte) - 1].try_clone().unwrap(), &runs);
    }
    let half = offset_of(PAGES / 2);
    let regions = [0..half, half..2 * half];
    let ram = Ram::map(&regions, Backing::Image(image), HugePages::None, page_map.clone()).unwrap();
    if let Ok(working_set) = serde_json::from_slice::<WorkingSet>(working_set) {
        ram.prefetch(&working_set).unwrap();
    }
    for (page, byte) in (0..).zip(expected) {
        assert_eq!(ram.memory().read_obj::<u8>(GuestAddress(offset_of(page))).unwrap(), byte);
    }
}

/// Each message takes a line, and means the same when it is sent on.
fn messages<T: Serialize + DeserializeOwned + std::fmt::Debug>(lines: &[u8]) {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    let lines = &lines[..lines.len().min(4096)];
    sender.write_all(lines).unwrap();
    sender.shutdown(std::net::Shutdown::Write).unwrap();
    let (mut sender, mut receiver) = (Connection::from(sender), Connection::from(receiver));
    let mut count = 0;
    while let Ok(message) = receiver.receive::<T>() {
        receiver.send(&message).unwrap();
        assert_eq!(format!("{:?}", sender.receive::<T>().unwrap()), format!("{message:?}"));
        count += 1;
    }
    assert!(count <= lines.split(|&byte| byte == b'\n').count());
}
