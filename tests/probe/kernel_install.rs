//! `calve kernel install`, from a Debian mirror on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

/// Publishes the probe guest as the kernel of release `$1`, beside an older package.
const PUBLISH: &str = r#"publish() {
    local name=linux-image-$1-cloud-amd64 index=mirror/dists/trixie/main/binary-amd64
    rm -rf package; mkdir -p package/DEBIAN $index mirror/pool; chmod 755 package/DEBIAN
    install -D probe package/boot/vmlinuz-$1; install -D /dev/null package/usr/lib/modules/$1/a.ko
    ln -s / package/boot/link
    printf 'Package: %s\nVersion: 1\nArchitecture: amd64\nMaintainer: test\nDescription: a\n' \
        $name >package/DEBIAN/control
    dpkg-deb -Zxz -z1 --build package mirror/pool/$1+a.deb >/dev/null
    printf '%s\n' 'Package: linux-image-0-cloud-amd64' 'Filename: pool/absent' '' \
        "Package: $name" "Filename: pool/$1+a.deb" "Size: $(stat -c %s mirror/pool/$1+a.deb)" \
        "SHA256: $(sha256sum <mirror/pool/$1+a.deb | cut -c-64)" '' \
        'Package: linux-image-cloud-amd64' "Depends: $name (= 1)" | xz >$index/Packages.xz
}
export XDG_CACHE_HOME=$PWD/cache"#;

/// Serves the files of a directory, and returns its URL.
fn serve(root: PathBuf) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let file = fs::read(root.join(&head[0].split(' ').nth(1).unwrap()[1..]));
            let status = if file.is_ok() { 200 } else { 404 };
            let _ = write!(stream, "HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n");
            let _ = stream.write_all(&file.unwrap_or_default());
        }
    });
    Ok(url)
}

#[test]
fn the_newest_kernel_becomes_the_default_and_a_bad_download_changes_nothing() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let url = serve(workspace.scratch.path(""))?;
    let install = format!("calve kernel install --mirror {url}/mirror");
    let script = |lines: &str| format!("{PUBLISH}\n{lines}");
    for release in ["6.1", "6.2"] {
        let path = workspace.sh(&script(&format!("publish {release}; {install}")))?;
        assert!(path.ends_with(&format!("home/kernels/downloaded/boot/vmlinuz-{release}")));
        assert_eq!(workspace.sh(&script("calve kernel path"))?, path);
    }
    for (damage, words) in [
        ("printf X | dd of=mirror/pool/6.3+a.deb bs=1 conv=notrunc", "digest"),
        ("truncate -s 1000 mirror/pool/6.3+a.deb", "digest"),
        ("rm mirror/pool/6.3+a.deb", "status 404"),
        ("xz </dev/null >mirror/dists/trixie/main/binary-amd64/Packages.xz", "no kernel"),
    ] {
        workspace.sh(&script(&format!("publish 6.3; {damage}")))?;
        assert_mentions(&workspace.refusal(&script(&install))?, &[words]);
    }
    let files = workspace.sh("cd home/kernels; find . ! -type d ! -name '*.lock' | sort")?;
    assert_eq!(files, "./downloaded/boot/vmlinuz-6.2\n./downloaded/usr/lib/modules/6.2/a.ko");
    let run = r#"calve run --kernel "$(calve kernel path)" -- ping"#;
    assert_eq!(workspace.sh(&script(run))?, "= 1");
    Ok(())
}
