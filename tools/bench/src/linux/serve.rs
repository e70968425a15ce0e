//! Whether the memory of `calve serve` stays flat, whatever passes through it.

use std::io::{self, Read};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use calve_harness::e2b::Server;
use serde_json::json;
use ureq::SendBody;

use super::commands::text;
use super::home::Home;
use super::setup::{Program, Setup};
use crate::report::{Samples, Unit};
use crate::serve::peak_mib;

const FILE_LEN: u64 = 1 << 30;
const FILE: &str = "/files?path=/dev/shm/large";
const FORM_START: &[u8] = b"--b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n";
const FORM_END: &[u8] = b"\r\n--b--\r\n";
/// Many times as long as it takes to fill every buffer on the way.
const STALL: Duration = Duration::from_secs(5);

pub(super) fn measure(program: &Program, setup: &Setup) -> Result<Samples> {
    let (home, mut samples) = (Home::new(program)?, Samples::default());
    let (kernel, disk) = (setup.bzimage(), setup.disk());
    let guest = ["--kernel", text(&kernel)?, "--rootfs", text(&disk)?];
    home.run(&[&["run", "-d", "--name=parent", "--mem=1200M"], &guest[..]].concat())?;
    home.run(&["exec", "parent", "--", "mount", "-o", "remount,size=1100M", "/dev/shm"])?;
    home.run(&["snapshot", "parent", "-o", "serve.snap"])?;
    home.run(&["rm", "parent"])?;
    let flags = ["serve", "--listen=127.0.0.1:0", "--template=base=serve.snap", "--pool=0"];
    let server = Server::start(home.command(&flags).stderr(Stdio::null()))?;
    let client = &server.client;
    let sandbox = client.create(json!({"timeout": 3600}))?;
    let mut record = |row| peak_mib(&server).map(|mib| samples.add(row, Unit::Mib, mib));
    client.run(&sandbox, &["true"])?;
    record("after a first command")?;

    let mut form = FORM_START.chain(io::repeat(b'x').take(FILE_LEN)).chain(FORM_END);
    let headers = [&sandbox.headers()[..], &[("content-type", "multipart/form-data; boundary=b")]];
    let reply = client.send("POST", FILE, &headers.concat(), SendBody::from_reader(&mut form))?;
    ensure!(reply.status() == 200, "the upload failed: {}", reply.into_body().read_to_string()?);
    record("and an upload of 1 GiB")?;

    let download = || client.send("GET", FILE, &sandbox.headers(), ());
    let len = io::copy(&mut download()?.into_body().into_reader(), &mut io::sink())?;
    ensure!(len == FILE_LEN, "the download had {len} bytes");
    record("and its download")?;

    let unread = [download()?, client.start(&sandbox, &["cat", "/dev/zero"])?];
    ensure!(unread.iter().all(|reply| reply.status() == 200), "a request was refused");
    thread::sleep(STALL);
    record("and a download and a command, unread")?;
    Ok(samples)
}
