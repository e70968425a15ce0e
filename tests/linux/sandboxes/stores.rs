//! A Linux guest and its disk, through a store.

use calve_tests::prelude::*;

use super::python::workspace;

/// The root's base holds `/bin/sh` and Python, and its layer holds `/srv/disk` and `/srv/unread`.
#[test]
fn a_streamed_clone_fetches_its_ram_and_its_disk_as_it_needs_them() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = workspace()?;
    workspace.sh("calve run -d --name one --rootfs py --mem 128M --cpus 2
        calve exec one -- sh -c 'head -c 8388608 /dev/urandom | tee /dev/shm/ram >/srv/disk; sync
            head -c 4194304 /dev/urandom >/srv/unread; sync'
        calve exec one -- dd if=/srv/unread bs=4096 skip=512 count=1 >block
        calve snapshot one -o snap; calve rm one; calve push snap file://$PWD/store/py")?;
    let layer = fs::read(workspace.scratch.path("snap/disk-root.qcow2"))?;
    let block = fs::read(workspace.scratch.path("block"))?;
    let place =
        layer.chunks(4096).position(|it| it == block).context("the layer lacks the file")?;

    // The store lacks a chunk from the middle of that file, so the download cannot end.
    let output = workspace.sh(&format!(
        "hash=$(dd if=snap/disk-root.qcow2 bs=256K skip={} count=1 status=none | sha256sum)
        rm -r snap store/calve-chunks/*/${{hash::64}}
        calve clone file://$PWD/store/py -d --name two >/dev/null
        calve exec two -- sh -c 'echo 3 >/proc/sys/vm/drop_caches
            cmp /dev/shm/ram /srv/disk && wc -c </dev/shm/ram'",
        place / 64
    ))?;
    assert_eq!(output, (8 << 20).to_string());
    workspace.refusal("calve exec two -- cat /srv/unread >/dev/null")?;
    eventually("it has stopped", || Ok(!workspace.info("two")?["reason"].is_null()))?;
    let reason = workspace.info("two")?["reason"].to_string();
    assert_mentions(&reason, &["disk could not be fetched", "is missing"]);
    Ok(())
}
