//! Forks and diffs of a Linux guest that is writing memory and disk.

use calve_tests::prelude::*;

use super::python::workspace;

/// Keeps 16 MiB of RAM and a file in step, and reports if they differ. `/dev/shm/round` counts rounds.
const WRITER: &str = r#"
import itertools, mmap, os
ram, disk = bytearray(16 << 20), os.open("/srv/data", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
block = mmap.mmap(-1, 256 << 10)
for round in itertools.count(1):
    old, new = bytes([(round - 1) % 256]), bytes([round % 256])
    assert ram[::4096] == old * 4096, "RAM is torn"
    ram[::4096] = new * 4096
    if round > 1:
        os.preadv(disk, [block], 0)
        assert block[:] == old * len(block), "the disk is torn"
    block[:] = new * len(block)
    os.pwrite(disk, block, 0)
    with open("/dev/shm/next", "w") as file:
        file.write(str(round))
    os.rename("/dev/shm/next", "/dev/shm/round")
"#;

/// Succeeds once the writer has made three more rounds.
const AWAIT_PROGRESS: &str = r#"sh -c 'until [ -e /dev/shm/round ]; do sleep 1; done; goal=$(($(cat /dev/shm/round) + 3))
    until [ $(cat /dev/shm/round) -ge $goal ]; do sleep 0.2; done; echo ok'"#;

#[test]
fn forks_and_diffs_under_load_are_consistent() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = workspace()?;
    workspace.scratch.file("writer.py", WRITER)?;
    let output = workspace.sh(&format!(
        r#"calve run -d --name one --rootfs py --mem 128M -- python3 -c "$(cat writer.py)" >/dev/null
        calve exec one --timeout 5m -- {AWAIT_PROGRESS}
        calve fork one -d --name two >/dev/null
        calve rm one
        calve exec two --timeout 5m -- {AWAIT_PROGRESS}
        calve fork two --timeout 5m -- {AWAIT_PROGRESS}
        calve snapshot two -o whole
        calve snapshot two -o diff --parent whole
        # Nothing but this snapshot may suffer: not the sandbox, the others, or the cached image.
        calve snapshot two -o spoilt
        for file in spoilt/*; do chmod u+w $file; echo spoilt >$file; done
        calve exec two -- sh -c 'echo 3 >/proc/sys/vm/drop_caches; cat /bin/sh >/dev/null'
        test -z "$(find whole diff -type f -links +1)"
        calve logs two
        calve rm two
        calve clone diff --timeout 5m -- {AWAIT_PROGRESS}"#
    ))?;
    assert_eq!(output, "ok\nok\nok\nok");
    Ok(())
}
