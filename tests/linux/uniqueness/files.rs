//! The files that hold a clone's identity.

use calve_tests::linux::kernel;
use calve_tests::needs::releases;
use calve_tests::prelude::*;

use super::assert_all_words_differ;
use crate::sandboxes::python::workspace;

/// Makes each file unwritable in another way, fills `/run` and hides the cgroups.
const MAKE_UNWRITABLE: &str = r#"set -e
python3 -c 'import fcntl; fcntl.ioctl(open("/etc/hostname"), 0x40086602, b"\x10\0\x08\0\0\0\0\0")'
echo other >/tmp/other; mount --bind /tmp/other /etc/machine-id
mount -o remount,ro,bind /etc/machine-id
mount -t tmpfs -o size=64k none /run; cat /dev/zero >/run/full || true
mount -t tmpfs none /sys/fs/cgroup; sync; mount -o remount,ro /"#;

const SHOW: &str = r#"set -e
cat /etc/hostname /etc/machine-id /proc/sys/kernel/random/boot_id
grep -q "$(hostname) " /etc/hosts; grep -q "\"$(hostname)\"" /run/calve/identity
grep -qE '^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$' \
    /proc/sys/kernel/random/boot_id
grep -q '^/dev/vda / ext4 ro' /proc/mounts"#;

/// On the stock kernel, which has the user namespaces that a mount over `boot_id` could hinder.
#[test]
fn clones_of_a_guest_that_cannot_write_its_identity_have_their_own() -> Result<()> {
    require!(StandardKvm, Kernel, Python);
    let workspace = workspace()?;
    workspace.scratch.file("spoil", MAKE_UNWRITABLE)?;
    workspace.scratch.file("show", SHOW)?;
    let identities = workspace.sh(&format!(
        r#"calve run -d --name parent --rootfs py --mem 256M --kernel {:?} >/dev/null
        calve exec parent -- cat /etc/hostname /etc/machine-id /proc/sys/kernel/random/boot_id
        calve exec parent --user nobody -- unshare -Urpfm --mount-proc true
        calve exec parent -- sh -c "$(cat spoil)"
        calve snapshot parent -o snap; calve rm parent >/dev/null
        calve clone snap -d --name child >/dev/null
        calve exec child -- sh -c "$(cat show)"
        calve fork child -- sh -c "$(cat show)""#,
        kernel()?
    ))?;
    assert_all_words_differ([identities.as_str()], 9);
    Ok(())
}

#[test]
fn clones_of_a_read_only_guest_of_the_first_release_have_their_own_identity() -> Result<()> {
    require!(StandardKvm, Python, Releases);
    let workspace = workspace()?;
    let first =
        releases().into_iter().find(|release| release.version == "0.1.0").context("no 0.1.0")?;
    // The releases would replace each other's conversions in the cache that all tests share.
    let outcome = workspace.exits_with(
        0,
        &format!(
            r#"old={:?}; rm home/images
            $old run -d --name parent --rootfs py --mem 128M -- \
                sh -c 'mount -o remount,ro /; cat /run/calve/ready >/dev/null
                    cat /etc/hostname /etc/machine-id; ! touch /new 2>/dev/null' >/dev/null
            $old snapshot parent --when-ready -o snap; $old rm parent >/dev/null
            for name in one two; do calve clone snap --name $name; done"#,
            first.directory.join("calve")
        ),
    )?;
    assert_all_words_differ([outcome.stdout.as_str()], 4);
    assert_mentions(&outcome.stderr, &["0.1.0", "random state"]);
    Ok(())
}
