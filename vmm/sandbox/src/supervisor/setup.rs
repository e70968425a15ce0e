//! Makes what a sandbox needs on the host, and forks its monitor.

use std::fs::File;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::time::SystemTime;

use calve_snapshot::memory::Image;

use super::cgroups::Cgroups;
use super::monitor::{self, Kit};
use super::network::{self, Passt};
use super::users::User;
use super::watch::Running;
use super::{Orders, Report, Start};
use crate::error::{During, from_snapshot};
use crate::folder::Folder;
use crate::manifest::NetworkKind;
use crate::record::{Info, Record};
use crate::{Result, channel, share};

pub(super) fn start<'a>(
    orders: &'a Orders,
    mut files: Vec<File>,
    folder: &'a Folder,
    owner: &UnixStream,
) -> Result<Running<'a>> {
    let manifest = &orders.manifest;
    let (debug, gdb_socket) = orders.debugging.open(&mut files)?;
    let mut warnings = Vec::new();
    let cgroups =
        if orders.is_jailed { Cgroups::plan(orders, &mut warnings)? } else { Cgroups::default() };
    let mut user = if orders.is_jailed { User::choose(orders, &mut warnings) } else { User::Same };
    let address = (manifest.network != NetworkKind::None).then(network::own_address);
    let info = Info {
        name: orders.name.clone(),
        started: SystemTime::now(),
        stop_reason: None,
        is_detached: false,
        exit_code: None,
        vcpus: manifest.vcpus,
        memory_mib: manifest.memory_mib,
        address,
        pid: 0,
        supervisor_pid: std::process::id(),
        uid: user.host_uid(),
        warnings,
    };
    let mut record = Record { info, defaults: manifest.defaults.clone(), cgroups: cgroups.paths() };
    folder.write_record(&record)?;
    let cgroups = cgroups.create()?;

    let user_network = address.filter(|_| manifest.network == NetworkKind::User);
    let (passt, passt_socket) =
        user_network.map(|address| Passt::start(address, &orders.published)).transpose()?.unzip();
    let (base, image) = keep_for_snapshots(orders, &files)?;
    let pairs = manifest.shares.iter().map(|_| UnixStream::pair());
    let (servers, shares) = pairs.collect::<io::Result<_>>().during(|| "create sockets")?;
    let prepare = || {
        let ((channel, theirs), (console, console_writer)) = (UnixStream::pair()?, io::pipe()?);
        let kit = Kit {
            files,
            // With no name it cannot be left behind, and is never synced.
            overlay: manifest
                .has_disk
                .then(|| tempfile::tempfile_in(folder.file(".")))
                .transpose()?,
            listener: UnixListener::bind(folder.file(Folder::AGENT))?,
            passt: passt_socket,
            shares,
            address,
            console: console_writer,
            channel: theirs,
            debug,
        };
        io::Result::Ok((kit, channel, console, UnixListener::bind(folder.file(Folder::CONTROL))?))
    };
    let (kit, channel, console, control) =
        prepare().during(|| "create the sandbox's sockets and disk")?;

    let process = monitor::fork(orders, kit, cgroups, &user)?;
    share::serve_all(&manifest.shares, servers)?;
    user.map_into(process.id(), &channel, &mut record.info.warnings);
    (record.info.pid, record.info.uid) = (process.id(), user.host_uid());
    folder.write_record(&record)?;
    let _ = channel::send(owner, &Report::Started(Box::new(record.clone())), &[]);
    Ok(Running {
        folder,
        manifest,
        record: Mutex::new(record),
        process,
        channel: Mutex::new(channel),
        console,
        control,
        base,
        image,
        _gdb_socket: gdb_socket,
        _held: (user, passt),
    })
}

/// The root disk's base, and a clone's RAM.
fn keep_for_snapshots(orders: &Orders, files: &[File]) -> Result<(Option<File>, Option<Image>)> {
    let keep = |file: &File| file.try_clone().during(|| "keep a snapshot's files");
    let base = files.first().filter(|_| orders.manifest.has_disk).map(keep).transpose()?;
    let Start::Restore { extents, .. } = &orders.start else { return Ok((base, None)) };
    let ram =
        files.iter().skip(if base.is_some() { 3 } else { 1 }).map(keep).collect::<Result<_>>()?;
    Ok((base, Some(Image::from_parts(ram, extents.clone()).map_err(from_snapshot)?)))
}
