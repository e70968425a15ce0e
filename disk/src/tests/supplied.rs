//! Disks whose base and layer arrive only as they are asked for.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use vm_memory::VolatileSlice;

use super::fixture::{Directory, Model};
use crate::{Disk, Error, Supplier, Top};

const BLOCK: u64 = 4096;

/// Fills a file that starts with only its header, one block at a time.
struct Download {
    source: Vec<u8>,
    file: File,
    arrived: Mutex<BTreeSet<u64>>,
}

fn blocks(range: Range<u64>) -> Range<u64> {
    range.start / BLOCK..range.end.div_ceil(BLOCK)
}

impl Supplier for Download {
    fn has(&self, range: Range<u64>) -> bool {
        blocks(range).all(|block| self.arrived.lock().unwrap().contains(&block))
    }

    fn wait_for(&self, range: Range<u64>) {
        for block in blocks(range) {
            let bytes = &self.source[(block * BLOCK) as usize..][..BLOCK as usize];
            self.file.write_all_at(bytes, block * BLOCK).unwrap();
            self.arrived.lock().unwrap().insert(block);
        }
    }
}

/// A directory with `base` and `layer`, and the model of the two.
fn layers(rng: &mut Rng) -> (Directory, Model) {
    let (directory, mut model) = Directory::with_base(rng);
    let disk = directory.new_disk(&["base"], "top");
    model.exercise(rng, &disk, 6);
    disk.capture(&directory.create("layer"), "base").unwrap();
    (directory, model)
}

fn arriving(directory: &Directory) -> Arc<Disk> {
    let lower = ["base", "layer"].map(|name| {
        let (source, copy) = (directory.bytes(name), format!("{name}.arriving"));
        let download =
            Download { source, file: directory.create(&copy), arrived: Mutex::default() };
        download.file.set_len(directory.len(name)).unwrap();
        download.wait_for(0..BLOCK);
        (directory.read_only(&copy), Some(Arc::new(download) as Arc<dyn Supplier>))
    });
    directory.create("top");
    let top = Top::New { file: directory.writable("top"), backing_name: "layer".into() };
    Arc::new(Disk::supplied(lower.into(), top).unwrap())
}

#[test]
fn reads_writes_captures_and_exports_wait_for_what_they_use() {
    for seed in 0..8 {
        let rng = &mut Rng::with_seed(seed);
        let (directory, model) = layers(rng);
        model.clone().exercise(rng, &arriving(&directory), 30);

        arriving(&directory).capture(&directory.create("again"), "base").unwrap();
        model.assert_matches(&directory.open(&["base", "again"], Top::None).unwrap());

        arriving(&directory).export_raw(&directory.create("export")).unwrap();
        model.assert_matches(&Disk::raw(directory.read_only("export"), true).unwrap());
    }
}

#[test]
fn a_read_that_may_not_wait_refuses_data_that_has_not_arrived() {
    let rng = &mut Rng::with_seed(1);
    let (directory, model) = layers(rng);
    let (disk, mut bytes) = (arriving(&directory), vec![0; model.bytes.len()]);
    // These load both tables.
    for offset in [model.origin, disk.size() - 1] {
        disk.read_at(offset, &[VolatileSlice::from(&mut bytes[..1])]).unwrap();
    }
    let outcome = disk.try_read_at(model.origin, &[VolatileSlice::from(&mut bytes[..])]);
    assert!(matches!(outcome, Err(Error::WouldBlock)), "{outcome:?}");
}
