//! The manual's examples, as its pages have them, on the probe guest. `tests/linux/manual.rs` has
//! those that need Linux.

mod api;
mod cgroups;
mod claims;
mod cpus;
mod kernels;
mod snapshots;

use calve_tests::desk::Desk;
use calve_tests::manual::example;
use calve_tests::prelude::*;

/// A desk with the files that examples name, on which every kernel is the probe guest, and `calve`
/// is the script beside this file. Its commands have no network.
fn desk() -> Result<Desk> {
    let mut desk = Desk::with_probe()?;
    desk.scratch.file("stand-in", include_str!("calve"))?;
    desk.sh("mv bin/calve bin/real-calve; install stand-in bin/calve
        install -D probe home/kernels/small/bzImage; cp probe bzImage; cp probe vmlinux
        mkdir bucket; mkfs.ext4 -q root.ext4 1M; ln -s root.ext4 py; ln -s root.ext4 root")?;
    desk.launcher.extend(["unshare".into(), "--net".into()]);
    Ok(desk)
}

/// The same, with the sandbox `warm` and its snapshot `py.snap`.
fn warm_desk() -> Result<Desk> {
    let desk = desk()?;
    desk.sh("calve run -d --name warm --rootfs py --mem 32M; calve snapshot warm -o py.snap")?;
    Ok(desk)
}

/// Runs an example, and counts the probe's answers in what it prints.
fn answers_to(desk: &Desk, key: &str) -> Result<usize> {
    Ok(desk.sh(&example(key)?)?.matches("= ").count())
}
