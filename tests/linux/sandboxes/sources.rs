//! Where a sandbox's kernel and root come from.

use calve_tests::command::Running;
use calve_tests::linux::kernel;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::python;

#[test]
fn debians_kernel_boots_and_clones_with_the_modules_beside_it() -> Result<()> {
    require!(StandardKvm, Root, Kernel, Python);
    let (workspace, kernel) = (python::workspace()?, kernel()?);
    workspace.sh(&format!("calve run -d --name a --kernel {kernel:?} --rootfs py --mem 256M"))?;
    let script = "'uname -r; ping -c 1 $(ip route | awk \"/default/ {print \\$3}\") >/dev/null'";
    let release = workspace
        .sh(&format!("calve snapshot a -o snap; calve clone snap --net tap sh -ec {script}"))?;
    assert!(kernel.ends_with(format!("vmlinuz-{release}")), "{release}");
    Ok(())
}

/// Puts a blob in the registry's storage, and returns its descriptor.
fn store(workspace: &Workspace, kind: &str, bytes: &[u8]) -> Result<Value> {
    workspace.scratch.file("blob", bytes)?;
    let hex = workspace.sh("hex=$(sha256sum <blob | cut -c-64) top=storage/docker/registry/v2
        install -D blob $top/blobs/sha256/${hex::2}/$hex/data
        for place in {_layers,_manifests/revisions}/sha256/$hex _manifests/tags/v1/current; do
            mkdir -p $top/repositories/app/$place
            printf sha256:$hex >$top/repositories/app/$place/link
        done
        echo $hex")?;
    let kind = format!("application/vnd.oci.image.{kind}");
    Ok(json!({"mediaType": kind, "digest": format!("sha256:{hex}"), "size": bytes.len()}))
}

/// Makes `app:v1` of the archive `layer`. The tag names the last blob to be stored.
pub(super) fn publish(workspace: &Workspace, config: Value) -> Result<()> {
    let layer = store(workspace, "layer.v1.tar", &fs::read(workspace.scratch.path("layer"))?)?;
    let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
    let config =
        json!({"os": "linux", "architecture": "amd64", "config": config, "rootfs": rootfs});
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": store(workspace, "config.v1+json", config.to_string().as_bytes())?,
        "layers": [layer],
    });
    store(workspace, "manifest.v1+json", manifest.to_string().as_bytes()).map(drop)
}

pub(super) fn serve(workspace: &Workspace) -> Result<(Running, String)> {
    let storage = json!({"filesystem": {"rootdirectory": workspace.scratch.path("storage")}});
    let config = json!({"version": 0.1, "storage": storage, "http": {"addr": "127.0.0.1:0"}});
    workspace.scratch.file("registry.yml", config.to_string())?;
    let (log, mut command) = (workspace.scratch.path("log"), workspace.command("docker-registry"));
    command.args(["serve", "registry.yml"]).stdout(std::process::Stdio::null());
    let (server, mut address) = (Running::start(command.stderr(fs::File::create(&log)?))?, None);
    eventually("the registry listens", || {
        let log = fs::read_to_string(&log)?;
        let rest = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"'));
        address = rest.map(|(address, _)| address.to_owned());
        Ok(address.is_some())
    })?;
    Ok((server, address.unwrap_or_default()))
}

#[test]
fn an_image_brings_its_environment_and_entry_point_and_is_pulled_once() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = python::workspace()?;
    let config = json!({
        "Env": ["GREETING=hello", "END=."],
        "Entrypoint": ["/bin/busybox", "sh", "-c", "echo $GREETING $0 in $PWD$END"],
        "Cmd": ["world"],
        "WorkingDir": "/bin",
    });
    workspace.sh("tar -cf layer -C / --dereference bin/busybox")?;
    publish(&workspace, config)?;
    // Other tests share that cache.
    workspace.sh("rm home/images")?;
    let (server, address) = serve(&workspace)?;
    let run = format!("calve run --mem 128M --image {address}/app:v1");
    assert_eq!(workspace.sh(&run)?, "hello world in /bin.");
    drop(server);
    assert_eq!(workspace.sh(&format!("{run} --env END=! -- you"))?, "hello you in /bin!");
    let replaced = format!("{run} --pull never --entrypoint /bin/busybox -- echo plain");
    assert_eq!(workspace.sh(&replaced)?, "plain");
    assert_eq!(workspace.sh(&format!("{run} --entrypoint '' -- /bin/busybox echo none"))?, "none");
    assert_mentions(&workspace.refusal(&format!("{run} --pull always"))?, &[&address]);
    assert_eq!(workspace.sh("calve images -q")?, format!("{address}/app:v1"));
    assert_eq!(workspace.sh("calve rmi $(calve images -q); calve images --json")?, "[]");
    assert_mentions(&workspace.refusal(&format!("{run} --pull never"))?, &["not on this host"]);
    workspace.await_no_trace()
}

/// Makes, renames and removes files forever, and leaves writeback to the kernel.
const CHURN: &str = r#"
import itertools, os
held = open("/srv/unlinked", "w"); held.write("x" * 100000); held.flush(); os.unlink(held.name)
for round in itertools.count():
    os.makedirs(f"/srv/{round}/a")
    for name in range(20):
        with open(f"/srv/{round}/a/{name}", "w") as file:
            file.write(str(name) * 3000)
            if name == 7:
                file.flush()
                os.fsync(file.fileno())
    os.rename(f"/srv/{round}/a", f"/srv/{round}/b")
    os.unlink(f"/srv/{round}/b/3")
    if round == 3:
        open("/run/churning", "w")
"#;

/// A snapshot's disk is as a kill at that instant would leave it.
#[test]
fn a_root_disk_is_consistent_after_a_kill() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = python::workspace()?;
    workspace.scratch.file("churn.py", CHURN)?;
    workspace.sh(
        r#"calve run -d --name a --rootfs py --mem 128M -- python3 -c "$(cat churn.py)"
        calve exec a --timeout 10m -- sh -c 'until [ -e /run/churning ]; do sleep 1; done'
        calve snapshot a -o snap; calve rm a
        qemu-img convert -O raw snap/disk-root.qcow2 disk"#,
    )?;
    let script = "wc -c </srv/2/b/7; dmesg | grep EXT4-fs";
    let output =
        workspace.sh(&format!("calve run --rootfs disk --mem 128M -- sh -c '{script}'"))?;
    assert_mentions(&output, &["3000", "recovery complete"]);
    assert!(!output.contains("error") && !output.contains("e2fsck"), "{output}");
    // The first run only replays the journal, as a mount does.
    let report = workspace.sh("e2fsck -p -E journal_only disk; e2fsck -fn disk")?;
    // Linux counts what is free again at each mount.
    let mut problems = report.split("\n\n").filter(|text| text.contains("? no"));
    assert!(problems.all(|text| text.contains(" count wrong (")), "{report}");
    Ok(())
}
