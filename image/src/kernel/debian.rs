//! Downloads Debian's kernel for cloud guests, which needs no build, and unpacks it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use url::Url;

use crate::digest::Digest;
use crate::error::{Context, NETWORK, invalid, not_found};
use crate::registry::http::{self, Client, TIMEOUT};
use crate::stream::{decompress, tap};
use crate::{Error, FileKind, Options, Phase, Progress, read_archive};

/// Debian's own archive.
pub const DEBIAN_MIRROR: &str = "https://deb.debian.org/debian";
/// That of Debian 13, which has Linux 6.12.
const INDEX: &str = "dists/trixie/main/binary-amd64/Packages.xz";
/// It depends on the newest kernel.
const META_PACKAGE: &str = "linux-image-cloud-amd64";
const MAX_LEN: u64 = 512 << 20;

/// The fields of a package in the index.
#[derive(Default)]
struct Package {
    name: String,
    depends: String,
    filename: String,
    size: String,
    sha256: String,
}

/// Unpacks the kernel, its config and its modules into the empty `directory`, as they are below `/`
/// on a Debian host. The mirror's TLS vouches for its index, and the index for the package.
pub fn download_debian_kernel(
    mirror: &str,
    directory: &Path,
    progress: &mut Progress,
) -> Result<(), Error> {
    let mut download = || {
        let root = http::parse(&format!("{}/", mirror.trim_end_matches('/')))?;
        let client = Client::for_server(&root, TIMEOUT);
        let mut index = get(&client, &root, INDEX)?;
        let package = newest_kernel(BufReader::new(decompress(&mut index)?.take(MAX_LEN)))
            .with_context(|| INDEX)?;
        let file = fetch(get(&client, &root, &package.filename)?, &package, directory, progress);
        file.and_then(|file| unpack(file, directory, progress)).with_context(|| &package.name)
    };
    download().map_err(|cause| Error::new("download Debian's kernel".into(), cause))
}

fn get(client: &Client, root: &Url, path: &str) -> io::Result<http::Response> {
    let response = client.get(&http::join(root, path)?, &[].into())?;
    let kind = match response.status {
        200 => return Ok(response),
        404 => ErrorKind::NotFound,
        _ => NETWORK,
    };
    Err(io::Error::new(kind, format!("the mirror gives status {} for {path:?}", response.status)))
}

fn newest_kernel(index: impl BufRead) -> io::Result<Package> {
    let (mut kernels, mut package) = (Vec::new(), Package::default());
    for line in index.split(b'\n').chain([Ok(Vec::new())]) {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        match line.split_once(": ") {
            Some(("Package", value)) => package.name = value.into(),
            Some(("Depends", value)) => package.depends = value.into(),
            Some(("Filename", value)) => package.filename = value.into(),
            Some(("Size", value)) => package.size = value.into(),
            Some(("SHA256", value)) => package.sha256 = value.into(),
            None if line.is_empty() && package.name.starts_with("linux-image-") => {
                kernels.push(std::mem::take(&mut package));
            }
            _ => {}
        }
    }
    let meta = kernels.iter().rfind(|package| package.name == META_PACKAGE);
    let wanted = meta.and_then(|meta| meta.depends.split([' ', ',']).next()).map(String::from);
    let kernel = kernels.into_iter().find(|package| Some(&package.name) == wanted.as_ref());
    kernel.ok_or_else(|| not_found(format!("it has no kernel for {META_PACKAGE}")))
}

/// The verified package, in a file that has no name.
fn fetch(
    mut response: impl Read,
    package: &Package,
    directory: &Path,
    progress: &mut Progress,
) -> io::Result<File> {
    let digest = Digest::try_from(format!("sha256:{}", package.sha256))?;
    let size = package.size.parse().ok().filter(|&size| size <= MAX_LEN);
    let size = size.ok_or_else(|| invalid("the index gives it no size below 512 MiB"))?;
    let path = directory.join("package");
    let mut file = File::create_new(&path)?;
    fs::remove_file(path)?;
    let (mut hasher, mut done) = (digest.hasher(), 0);
    let mut received = tap((&mut response).take(size), |bytes| {
        hasher.update(bytes);
        done += bytes.len() as u64;
        progress(Phase::Download, done, size);
        Ok(())
    });
    io::copy(&mut received, &mut file)?;
    drop(received);
    digest.verify(hasher)?;
    file.rewind().map(|()| file)
}

fn unpack(package: File, directory: &Path, progress: &mut Progress) -> io::Result<()> {
    let (size, mut done) = (package.metadata()?.len(), 0);
    let mut members = ar::Archive::new(tap(BufReader::new(package), |bytes| {
        done += bytes.len() as u64;
        progress(Phase::Unpack, done, size);
        Ok(())
    }));
    while let Some(mut member) = members.next_entry().transpose()? {
        if member.header().identifier().starts_with(b"data.tar") {
            read_archive(&mut member, &Options::default(), &mut |path, info, content| {
                // Without links, no path can lead out of the directory.
                let path = Path::new(OsStr::from_bytes(path));
                let is_inside = |part| matches!(part, Component::CurDir | Component::Normal(_));
                if !matches!(info.kind, FileKind::File(_)) || !path.components().all(is_inside) {
                    return Ok(());
                }
                let path = directory.join(path);
                fs::create_dir_all(path.parent().unwrap_or(directory))?;
                io::copy(content, &mut File::create(path)?).map(drop)
            })?;
        }
    }
    Ok(())
}
