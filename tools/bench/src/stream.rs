//! Clones of a snapshot in an S3 server on loopback, from an empty cache.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use calve_harness::S3Server;
use calve_probe::Arena;
use calve_sandbox::{Builder, Home, Sandbox};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::lifecycle::STAMP;
use crate::report::Unit;
use crate::sandbox::{ask, configure};
use crate::subject::{KERNEL, Subject, check};

const USED_MIB: u64 = 1024;
const CLONES: usize = 8;
const URL: &str = "s3://bucket/stored";
const DISK_MIB: u64 = 1024;
const DISK_URL: &str = "s3://bucket/with-disk";
const FIND_WEED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../s3/weed");

pub(crate) fn measure(calve: &mut Subject, rounds: u32) -> Result<()> {
    let weed = Command::new(FIND_WEED).stderr(Stdio::inherit()).output()?;
    ensure!(weed.status.success(), "{FIND_WEED} found no S3 server");
    let weed = Path::new(str::from_utf8(&weed.stdout)?.trim_end());
    let server = &S3Server::start(weed, calve.path("weed"))?;
    let first_ping = bake(calve)?;
    server.namespace.enter(|| {
        run(command(calve, server, false).args(["record", "stored", "--", "ping"]))?;
        run(command(calve, server, true).args(["push", "stored", URL]))?;
        add_traffic(calve, server, "store: the whole snapshot");
        for _ in 0..rounds {
            for (flag, row) in [(Some("--pull"), "pull, then clone"), (None, "streamed clone")] {
                let clone = |calve: &Subject, is_relayed| {
                    let mut command = command(calve, server, is_relayed);
                    command.args(["clone", URL]).args(flag).args(["--", "ping"]);
                    command
                };
                on_answer(calve, clone(calve, false), first_ping, |calve, start| {
                    calve.record_time(&format!("store: {row} to answer"), start);
                })?;
                // Traffic is counted in a separate run, because the relay would slow a timed one.
                if flag.is_none() {
                    server.relay.state().bytes = 0;
                    on_answer(calve, clone(calve, true), first_ping, |calve, _| {
                        add_traffic(calve, server, "store: fetched by that answer");
                    })?;
                }
            }
        }
        root_disk(calve, server, rounds)?;
        memory(calve, server, "stored", "local")?;
        memory(calve, server, URL, "streamed")
    })
}

/// A small guest with a large root disk, which answers once it has read one MiB of that.
fn root_disk(calve: &mut Subject, server: &S3Server, rounds: u32) -> Result<()> {
    let (root, snapshot) = (calve.path("root.ext4"), calve.path("with-disk"));
    run(Command::new("/sbin/mke2fs").arg("-q").arg(&root).arg("1M"))?;
    pad_with_noise(&root, DISK_MIB << 20)?;
    let builder = Builder::from_rootfs(&root).kernel(calve.path(KERNEL)).memory_mib(64);
    configure(calve, builder)?.start()?.snapshot(&snapshot)?;
    server.relay.state().bytes = 0;
    run(command(calve, server, true).arg("push").arg(&snapshot).arg(DISK_URL))?;
    add_traffic(calve, server, "store, disk: the whole snapshot");
    fs::remove_file(root).and_then(|()| fs::remove_dir_all(snapshot))?;

    let read = format!("block-read {} {} 0x10000 4", DISK_MIB << 19, 1 << 20);
    let clone = |calve: &Subject, flag: Option<&str>, is_relayed| {
        let mut command = command(calve, server, is_relayed);
        command.args(["clone", DISK_URL]).args(flag).args(["--", &read]);
        command
    };
    for _ in 0..rounds {
        for (flag, row) in [(Some("--pull"), "pull, then clone"), (None, "streamed clone")] {
            on_answer(calve, clone(calve, flag, false), 0, |calve, start| {
                calve.record_time(&format!("store, disk: {row} to answer"), start);
            })?;
        }
        server.relay.state().bytes = 0;
        on_answer(calve, clone(calve, None, true), 0, |calve, _| {
            add_traffic(calve, server, "store, disk: fetched by that answer");
        })?;
    }
    Ok(())
}

/// Makes a disk image `len` bytes long, with bytes that do not compress after its file system.
pub(crate) fn pad_with_noise(image: &Path, len: u64) -> Result<()> {
    let mut image = File::options().append(true).open(image)?;
    let missing = len.saturating_sub(image.metadata()?.len());
    io::copy(&mut File::open("/dev/urandom")?.take(missing), &mut image)?;
    Ok(())
}

/// Makes the snapshot `stored`, and returns what `ping` answers in a clone.
fn bake(calve: &Subject) -> Result<u64> {
    let builder = Builder::from_kernel(calve.path(KERNEL)).memory_mib(USED_MIB + 64);
    let parent = configure(calve, builder)?.start()?;
    ask(&parent, &format!("scramble {USED_MIB} 1"))?;
    ask(&parent, &format!("stamp {USED_MIB} {STAMP}"))?;
    parent.snapshot(calve.path("stored"))?;
    ask(&parent, "ping")
}

fn command(calve: &Subject, server: &S3Server, is_relayed: bool) -> Command {
    let mut command = Command::new(&calve.vmm);
    command.current_dir(calve.path("")).env("CALVE_HOME", calve.path("home"));
    command.envs(server.variables(is_relayed)).stdout(Stdio::piped());
    command
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?} gave {output:?}");
    Ok(())
}

fn add_traffic(calve: &mut Subject, server: &S3Server, row: &str) {
    calve.samples.add(row, Unit::Mib, server.relay.state().bytes as f64 / f64::from(1 << 20));
}

/// Runs a clone, calls `record` the moment that it has answered, and empties the cache.
fn on_answer(
    calve: &mut Subject,
    mut command: Command,
    expected: u64,
    record: impl FnOnce(&mut Subject, Instant),
) -> Result<()> {
    let start = Instant::now();
    let mut clone = command.spawn()?;
    let stdout = BufReader::new(clone.stdout.as_mut().context("the clone has no stdout")?);
    let mut lines = stdout.lines().map_while(io::Result::ok);
    let line = lines.find(|line| line != "started").unwrap_or_default();
    record(calve, start);
    ensure!(
        clone.wait()?.success() && line == format!("= {expected:x}"),
        "the clone answered {line:?}"
    );
    let entry = cached(calve)?;
    // Its page server has the lock until it ends.
    File::open(&entry)?.lock()?;
    fs::remove_dir_all(entry)?;
    Subject::settle();
    Ok(())
}

fn cached(calve: &Subject) -> Result<PathBuf> {
    Ok(fs::read_dir(calve.path("home/snapshots"))?.next().context("nothing is cached")??.path())
}

/// Measures the memory of clones that have each read all of RAM: their processes' own memory and
/// page tables, the snapshot's pages in the host's cache, and any page server at its peak.
fn memory(calve: &mut Subject, server: &S3Server, source: &str, kind: &str) -> Result<()> {
    let arguments = ["clone", source, "-n", &CLONES.to_string(), "-d", "--ttl", "30m"];
    run(command(calve, server, false).args(arguments))?;
    let home = Home::at(calve.path("home"))?;
    let clones = home.list()?.into_iter().map(|info| Ok(home.open(&info.name)?));
    let clones = clones.collect::<Result<Vec<_>>>()?;
    let directory = if source == URL { cached(calve)? } else { calve.path(source) };

    let mut arena = Arena::default();
    arena.stamp(USED_MIB, STAMP);
    let sum = arena.sum(USED_MIB);
    let measured = thread::scope(|scope| {
        let read = |clone| move || check("sum", ask(clone, &format!("sum {USED_MIB}"))?, sum);
        let readers: Vec<_> = clones.iter().map(|clone| scope.spawn(read(clone))).collect();
        let page_server = peak_kib_of_page_server(&directory)?;
        readers.into_iter().try_for_each(|reader| reader.join().expect("a reader panicked"))?;
        let pids =
            clones.iter().map(Sandbox::info).flat_map(|info| [info.pid, info.supervisor_pid]);
        let processes = pids.map(own_kib).sum::<Option<u64>>().context("a clone has gone")?;
        let files = fs::read_dir(&directory)?.map(|file| resident_kib(&file?.path()));
        anyhow::Ok(page_server + processes + files.sum::<Result<u64>>()?)
    });
    clones.into_iter().try_for_each(Sandbox::remove)?;
    let row = format!("store: memory of {CLONES} {kind} clones");
    calve.samples.add(&row, Unit::Mib, measured? as f64 / 1024.0);
    Ok(())
}

/// Samples the page server until it exits. A local snapshot has none.
fn peak_kib_of_page_server(directory: &Path) -> Result<u64> {
    let last_argument = format!("\0{}\0", directory.display());
    let is_page_server = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.ends_with(&last_argument))
    };
    let mut pids =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let pid = pids.find(is_page_server);
    let sample = || {
        thread::sleep(Duration::from_millis(20));
        own_kib(pid?)
    };
    Ok(std::iter::from_fn(sample).max().unwrap_or(0))
}

fn own_kib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name| {
        let row = status.lines().find_map(|row| row.strip_prefix(name))?;
        row.trim_end_matches("kB").trim().parse::<u64>().ok()
    };
    ["RssAnon:", "RssShmem:", "VmPTE:"].into_iter().map(field).sum()
}

#[allow(unsafe_code)]
fn resident_kib(path: &Path) -> Result<u64> {
    let len = path.metadata()?.len() as usize;
    if len == 0 {
        return Ok(0);
    }
    let (file, mut pages) = (File::open(path)?, vec![0; len.div_ceil(4096)]);
    // SAFETY: The mapping is new and never read, and `pages` has a byte for each of its pages.
    unsafe {
        let start = mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0)?;
        ensure!(libc::mincore(start, len, pages.as_mut_ptr()) == 0, "mincore failed");
        munmap(start, len)?;
    }
    Ok(4 * pages.iter().filter(|&&page| page & 1 == 1).count() as u64)
}
