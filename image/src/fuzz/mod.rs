//! Fuzzes what is read from archives, registries and kernel packages. An input's first byte says
//! which it is, and [`CUT`] divides the rest into parts.

mod kernel_files;
mod samples;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use calve_fuzz::Input;
use memchr::memmem;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::kernel::Recipe;
use crate::registry::{Reference, auth, http};
use crate::rootfs::from_archive;
use crate::source::tar::is_header;
use crate::{Error, Options};

const CUT: &[u8] = b"<cut>";

#[test]
fn fuzz_archive() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    fs::create_dir(directory.path().join("kernel")).unwrap();
    calve_fuzz::check(&samples::all(), 600, |bytes| {
        let mut input = Input(bytes);
        let (kind, parts) = (input.u8(), split(input.0));
        let outcome = match kind % 4 {
            0 => check_archive(&with_checksums(input.0)),
            1 => check_archive(&image(&parts)),
            2 => check_texts(&parts),
            _ => check_kernel(&parts, directory.path()),
        };
        if let Err(cause) = outcome {
            let error = Error::new(String::new(), cause);
            let message = error.to_string();
            assert!(!matches!(error, Error::Io { .. } | Error::NoSpace { .. }), "{error:?}");
            assert!(message.len() < 8000 && !message.contains(char::is_control), "{message:?}");
        }
    });
}

#[test]
fn the_samples_are_valid() {
    for sample in samples::all() {
        match sample[0] {
            0 => check_disk(&convert(&sample[1..]).unwrap()),
            1 => check_disk(&convert(&image(&split(&sample[1..]))).unwrap()),
            _ => {}
        }
    }
}

fn split(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(at) = memmem::find(bytes, CUT).filter(|_| parts.len() < 9) {
        parts.push(&bytes[..at]);
        bytes = &bytes[at + CUT.len()..];
    }
    parts.push(bytes);
    parts
}

/// Corrects the checksum of each record that looks like a tar header.
fn with_checksums(archive: &[u8]) -> Vec<u8> {
    let mut archive = archive.to_vec();
    for record in archive.chunks_exact_mut(512).filter(|it| it[257..].starts_with(b"ust")) {
        record[148..156].fill(b' ');
        let sum: u32 = record.iter().map(|&byte| u32::from(byte)).sum();
        record[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    archive
}

/// An archive whose list is the first part, and whose blobs are the others. In JSON, `$N` stands
/// for the hash of a later part, and `%N` for its size.
fn image(parts: &[&[u8]]) -> Vec<u8> {
    let mut archive = samples::Tar::default().file("oci-layout", b"");
    let mut known: Vec<(String, String)> = Vec::new();
    for (number, part) in parts.iter().enumerate().rev() {
        let bytes = match part.first() {
            Some(b'{' | b'[') => {
                let json = String::from_utf8_lossy(part).into_owned();
                known.iter().fold(json, |json, (mark, value)| json.replace(mark, value)).into()
            }
            _ => with_checksums(part),
        };
        let hash = ring::digest::digest(&ring::digest::SHA256, &bytes);
        let hash = crate::digest::hex(hash.as_ref());
        archive = match number {
            0 if part.starts_with(b"[") => archive.file("manifest.json", &bytes),
            0 => archive.file("index.json", &bytes),
            _ => archive.file(&format!("blobs/sha256/{hash}"), &bytes),
        };
        known.push((format!("${number}"), hash));
        known.push((format!("%{number}"), bytes.len().to_string()));
    }
    archive.0
}

fn convert(archive: &[u8]) -> io::Result<File> {
    let create = |name: &str| Ok(File::from(memfd_create(name, MemfdFlags::CLOEXEC)?));
    let file = create("source")?;
    file.write_all_at(archive, 0)?;
    if is_header(archive) {
        // The end marker, which the samples leave out.
        file.set_len(archive.len() as u64 + 1024)?;
    }
    let options = Options {
        pull: crate::Pull::Never,
        must_be_sized: false,
        free_bytes: 0,
        max_entries: 999,
        max_unpacked_bytes: 1 << 20,
        docker_config: None,
    };
    from_archive(&file, &create, &options, &mut |_, done, total| assert!(done <= total))
        .map(|(disk, _)| disk)
}

fn check_archive(archive: &[u8]) -> io::Result<()> {
    let disk = convert(archive)?;
    // A check takes as long as a hundred conversions.
    if crc32fast::hash(archive).is_multiple_of(32) {
        check_disk(&disk);
    }
    Ok(())
}

fn check_disk(disk: &File) {
    let path = format!("/proc/{}/fd/{}", std::process::id(), disk.as_raw_fd());
    let mut e2fsck = Command::new("e2fsck");
    e2fsck.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()));
    let output = e2fsck.args(["-fn", &path]).output().expect("it needs e2fsprogs");
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && !report.contains("? no"), "{report}");
}

/// The name of an image, a challenge and a redirect.
fn check_texts(parts: &[&[u8]]) -> io::Result<()> {
    let text = |index| String::from_utf8_lossy(parts.get(index).copied().unwrap_or_default());
    let escaped = text(1).replace('\\', r"\\").replace('"', r#"\""#);
    let challenge = auth::bearer_challenge(&format!(r#"A b="{escaped}", Bearer c="{escaped}""#));
    assert_eq!(Vec::from_iter(challenge.unwrap()), [("c".into(), text(1).into())]);
    auth::bearer_challenge(&text(1));

    let name = Reference::parse(&text(0))?;
    assert_eq!(Reference::parse(&name.to_string()).unwrap().to_string(), name.to_string());
    let path = format!("/v2/{}/manifests/{}", name.repository, name.version());
    let url = http::parse(&format!("https://{}{path}", name.registry))?;
    let server = http::parse(&format!("https://{}", name.registry))?;
    assert!(url.origin() == server.origin() && url.username().is_empty() && url.path() == path);
    assert!(!path.contains("/.") && !path.contains("//"));

    // A redirect that stays on the server keeps the credentials, so it must really stay there.
    let next = http::join(&url, &text(2))?;
    if let Ok(sent) = next.as_str().parse::<ureq::http::Uri>()
        && next.origin() == url.origin()
    {
        assert_eq!((sent.host(), sent.port_u16()), (url.host_str(), url.port()));
    }
    Ok(())
}

/// A kernel, three modules, and the lists beside them.
fn check_kernel(parts: &[&[u8]], directory: &Path) -> io::Result<()> {
    let names =
        ["vmlinuz", "a.ko", "b-c.ko.gz", "d.ko", "modules.builtin", "modules.builtin.modinfo"];
    for (index, name) in names.into_iter().chain(["modules.alias"]).enumerate() {
        File::create(directory.join(name))?
            .write_all(parts.get(index).copied().unwrap_or_default())?;
    }
    let kernel = &directory.join("vmlinuz");
    let recipe =
        Recipe { kernel, modules: Some(directory), extra: &[], wanted_modules: &["a", "e"] };
    let (archive, found) = recipe.build()?;
    assert!(found.release.is_none_or(|it| !it.contains('/') && !it.starts_with('.')));
    assert!(archive.len().is_multiple_of(4));
    for (index, path) in found.packed.iter().enumerate() {
        assert!(names[1..4].contains(&&**path) && !found.packed[..index].contains(path));
    }
    Ok(())
}
