//! Compressed kernels, and what is refused before Linux would boot.

use calve_probe::{ELF, bzimage};
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

const RELEASE: &str = "6.12.0-test";

#[test]
fn compressed_kernels_boot_unless_they_are_damaged_or_too_large() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::new()?;
    workspace.scratch.file("elf", ELF)?;
    workspace.scratch.file("bz", bzimage())?;
    for tool in ["gzip", "xz", "zstd"] {
        for format in ["elf", "bz"] {
            workspace
                .sh(&format!("{tool} -1 <{format} >k; echo poweroff | calve run --kernel k"))?;
        }
        let run = "calve run --kernel k --mem 4M";
        let cut = workspace.refusal(&format!("truncate -s 3000 k; {run}"))?;
        assert_mentions(&cut, &["damaged", tool]);
        let large = workspace.refusal(&format!("head -c 64M /dev/zero | {tool} -1 >k; {run}"))?;
        assert_mentions(&large, &["more than 4 MiB"]);
    }
    Ok(())
}

/// A workspace whose `linux` has a release, and this configuration beside it.
fn workspace_with_config(options: &str) -> Result<Workspace> {
    let (workspace, mut image) = (Workspace::with_probe()?, bzimage());
    image[0x20e..0x210].copy_from_slice(&0x100_u16.to_le_bytes());
    image[0x300..][..RELEASE.len()].copy_from_slice(RELEASE.as_bytes());
    workspace.scratch.file("linux", image)?;
    workspace.scratch.file(&format!("config-{RELEASE}"), options)?;
    Ok(workspace)
}

#[test]
fn each_option_that_a_kernel_lacks_is_named() -> Result<()> {
    let small = include_str!("../../resources/kernel/x86_64.config");
    let options = small.replace("CGROUPS=y", "CGROUPS=n").replace("9P_FS=y", "9P_FS=m");
    let options = options.replace("VIRTIO_FS=y", "VIRTIO_FS=m");
    let workspace = workspace_with_config(&options)?;
    let refusal = workspace.refusal("calve run --kernel linux --share .:/src")?;
    assert_mentions(
        &refusal,
        &["lacks CONFIG_CGROUPS, CONFIG_VIRTIO_FS.", "scripts/config -e CGROUPS"],
    );
    // The host's busybox stands in for its other programs.
    assert_mentions(&workspace.refusal("calve run --kernel linux")?, &["lacks CONFIG_CGROUPS."]);
    let without_busybox = workspace.refusal("PATH=$PWD/bin calve run --kernel linux")?;
    assert_mentions(&without_busybox, &["CONFIG_VIRTIO_FS", "busybox"]);
    Ok(())
}

#[test]
fn a_share_that_cannot_work_is_refused_with_the_reason() -> Result<()> {
    let workspace = workspace_with_config("")?;
    for (flags, reason) in [
        ("--share .", "HOST:GUEST"),
        ("--share .:src", "absolute"),
        ("--share .:/src:r0", "only :ro"),
        ("--share .:/", "below /"),
        ("--share .:/a/../b", "without `..`"),
        ("--share absent:/src", "No such file"),
        ("--share /dev/null:/src", "Not a directory"),
        ("--share .:/src --share bin:/src/", "two directories"),
        ("--share=.:/{1..9}", "the limit is 8"),
    ] {
        assert_mentions(
            &workspace.refusal(&format!("calve run --kernel linux {flags}"))?,
            &[reason],
        );
    }
    assert_mentions(&workspace.refusal("calve run --kernel probe --share .:/src")?, &["not Linux"]);
    Ok(())
}

#[test]
fn a_snapshot_cannot_choose_what_its_clones_share() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    assert_mentions(
        &workspace.refusal("calve clone snap --share .:/src -- true")?,
        &["had no share at \"/src\""],
    );
    let path = workspace.scratch.path("snap/sandbox.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path)?)?;
    for (host, guest, is_read_only) in
        [(json!(workspace.home), "/usr", true), (json!("/usr"), "/usr", false)]
    {
        manifest["shares"] = json!([{"host": host, "guest": guest, "is_read_only": is_read_only}]);
        fs::write(&path, manifest.to_string())?;
        assert_mentions(&workspace.refusal("calve clone snap -- true")?, &["--share HOST:GUEST"]);
    }
    Ok(())
}

/// The value of a line in `/proc/PID/status`.
fn status(pid: u32, key: &str) -> Result<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    Ok(line.context("no such line")?.trim().into())
}

#[test]
fn each_share_is_served_by_a_process_that_has_only_its_directory() -> Result<()> {
    require!(Kvm, Root);
    const DAC_OVERRIDE_AND_FOWNER: &str = "000000000000000a";
    const DAC_READ_SEARCH: &str = "0000000000000004";
    for flags in ["", "--no-jail"] {
        let workspace = Workspace::with_probe()?;
        workspace.sh(&format!(
            "mkdir a b; touch a/in_a b/in_b; mkfs.ext4 -q image 256K
            calve run -d --name $TAG --kernel probe --rootfs image --mem 32M {flags} \
                --share a:/a --share b:/b:ro"
        ))?;
        let mut servers = Vec::new();
        eventually("both servers are confined", || {
            servers = workspace.processes()?;
            servers.retain(|&pid| status(pid, "Name").is_ok_and(|name| name == "calve-share"));
            servers.retain(|&pid| status(pid, "Seccomp").is_ok_and(|mode| mode == "2"));
            Ok(servers.len() == 2)
        })?;
        let mut seen = Vec::new();
        for pid in servers {
            assert_eq!(status(pid, "NoNewPrivs")?, "1");
            let fds =
                workspace.sh(&format!("readlink /proc/{pid}/fd/* | cut -d: -f1 | sort | xargs"))?;
            // Its root, its own fds, the standard streams and the device.
            assert_eq!(fds, "/ / /dev/null /dev/null /dev/null socket");
            seen.push((workspace.sh(&format!("ls -A /proc/{pid}/root/"))?, status(pid, "CapPrm")?));
        }
        seen.sort();
        let expected = [("in_a", DAC_OVERRIDE_AND_FOWNER), ("in_b", DAC_READ_SEARCH)];
        assert_eq!(seen, expected.map(|(names, capabilities)| (names.into(), capabilities.into())));
        workspace
            .sh(&format!("kill -KILL {}", workspace.pid(&workspace.tag, "supervisor_pid")?))?;
        workspace.await_no_process()?;
    }
    Ok(())
}
