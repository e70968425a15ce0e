//! What the first clone on a host fetches from a store, for a warm Python with a large root disk.
//!
//! The rows count all that had arrived when the command and its page server had ended, whether the
//! guest asked for it or not. That is no less than what the answer needed.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::commands::{check_output, text};
use super::home::Home;
use super::job::{Job, Worker};
use super::setup::{Program, Setup};
use crate::report::{Samples, Unit};
use crate::stream::pad_with_noise;

const DISK_BYTES: u64 = 1 << 30;
const SNAPSHOT: &str = "stored.snap";

pub(super) fn measure(program: &Program, setup: &Setup) -> Result<Samples> {
    let store = program.directory.join("store");
    let url = format!("file://{}/python", text(&store)?);
    bake(program, setup)?;
    Home::new(program)?.run(&["push", SNAPSHOT, &url])?;
    fs::remove_dir_all(program.directory.join(SNAPSHOT))?;

    let mut samples = Samples::default();
    for job in [Job::Ping, Job::Small, Job::Large] {
        for _ in 0..setup.slow_rounds() {
            let home = Home::new(program)?;
            check_output(&home.run(&["clone", &url, "--input", job.name()])?, job, 1)?;
            let mut entries = fs::read_dir(home.path().join("snapshots"))?;
            let entry = entries.next().context("nothing is cached")??.path();
            // Its page server has the lock until it ends.
            File::open(&entry)?.lock()?;
            let arrived = fs::read(entry.join("arrived"))?;
            let mut add = |row: &str, is_counted: &dyn Fn(usize) -> bool| {
                let [stored, unpacked] = chunk_mib(&store, &entry, is_counted)?;
                samples.add(&format!("{row}, as stored"), Unit::Mib, stored);
                samples.add(&format!("{row}, unpacked"), Unit::Mib, unpacked);
                anyhow::Ok(())
            };
            add("the whole snapshot", &|_| true)?;
            add(&format!("{}: fetched", job.name()), &|index| arrived.get(index) == Some(&1))?;
        }
    }
    fs::remove_dir_all(store)?;
    Ok(samples)
}

/// Each copy of the disk goes as soon as it can, because the lab keeps its files in RAM.
fn bake(program: &Program, setup: &Setup) -> Result<()> {
    let (home, kernel, disk) =
        (Home::new(program)?, setup.bzimage(), program.directory.join("root"));
    fs::copy(setup.disk(), &disk)?;
    pad_with_noise(&disk, disk.metadata()?.len() + DISK_BYTES)?;
    let run =
        ["run", "--kernel", text(&kernel)?, "--rootfs", text(&disk)?, "-d", "--name", "parent"];
    home.run(
        &[&run[..], &["--", "python3", "/worker.py", "sandbox", Worker::Plain.name()]].concat(),
    )?;
    fs::remove_file(&disk)?;
    home.run(&["snapshot", "parent", "--when-ready", "-o", SNAPSHOT]).map(drop)
}

/// The size of the manifest and of the counted chunks: in the store, and unpacked. They are
/// numbered in the manifest's order.
fn chunk_mib(store: &Path, entry: &Path, is_counted: &dyn Fn(usize) -> bool) -> Result<[f64; 2]> {
    let json = fs::read_to_string(entry.join("manifest"))?;
    let manifest: Value = json.parse()?;
    let chunk_bytes = manifest["chunk_bytes"].as_u64().context("the manifest has no chunk size")?;
    let files = manifest["files"].as_array().context("the manifest has no files")?;
    let chunks = files.iter().filter_map(|file| file["chunks"].as_array()).flatten();
    let counted = chunks.enumerate().filter(|(index, _)| is_counted(*index));
    let hashes: Vec<_> = counted.filter_map(|(_, chunk)| chunk[1].as_str()).collect();

    let unpacked = json.len() as u64 + hashes.len() as u64 * chunk_bytes;
    let own = entry.file_name().and_then(|name| name.to_str());
    let mut stored = 0;
    for hash in hashes.into_iter().chain(own) {
        stored += store.join(format!("calve-chunks/{}/{hash}", &hash[..2])).metadata()?.len();
    }
    Ok([stored, unpacked].map(|bytes| bytes as f64 / f64::from(1 << 20)))
}
