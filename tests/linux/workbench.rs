//! Linux with no root file system, and shared directories.

use std::os::unix::fs::MetadataExt;

use calve_tests::linux::{kernel, small_kernel};
use calve_tests::manual::example;
use calve_tests::prelude::*;
use calve_tests::workspace::{NOBODY, Workspace};

use crate::sandboxes::unprivileged::with_subordinate_ids;

/// Its `bzImage` is the small kernel, without the files that show how it was built.
fn workspace() -> Result<Workspace> {
    let workspace = Workspace::new()?;
    fs::copy(small_kernel()?, workspace.scratch.path("bzImage"))?;
    Ok(workspace)
}

const SELFTEST: &str = r#"#!/bin/sh -e
cd /src
mkdir -p a/b; echo one >a/b/f; echo two >>a/b/f; mv a made; ln made/b/f made/hard
chmod 4750 made/hard; touch -d @1000 made/hard; cp many/1 made/copy; rm many/1
ls many | wc -l; stat -c '%u %h' made/b/f; cp /ro/big made/big
ln -s ../outside made/link
for path in out/file /src/../outside/file; do cat $path 2>/dev/null && exit 1; done
mount -o remount,rw none /ro; mount -o remount,rw none /usr
touch /ro/new /usr/new 2>&1 | grep -c 'Read-only file system'
dmesg | grep -c 'Linux version'
exit 7
"#;

#[test]
fn a_kernel_alone_runs_a_command_from_a_share_whose_files_are_the_users() -> Result<()> {
    require!(StandardKvm, Root, SmallKernel);
    with_subordinate_ids("", run_selftest_as_nobody)
}

fn run_selftest_as_nobody() -> Result<()> {
    let workspace = workspace()?.for_nobody()?;
    workspace.scratch.file("selftest", SELFTEST)?;
    workspace.sh(
        "mkdir -p src/many 'r:o' outside; echo secret >outside/file; ln -s $PWD/outside src/out
        (cd src/many; touch {1..1500}); head -c 700K /dev/urandom >r:o/big; install selftest src",
    )?;
    let run = "calve run --kernel bzImage --mem 128M --share src:/src --share r:o:/ro:ro";
    let outcome =
        workspace.exits_with(7, &format!("{run} --console --timeout 10m -- /src/selftest"))?;
    assert_eq!(outcome.stdout, "1499\n0 2\n2\n1\n");
    assert_mentions(&outcome.stderr, &["Linux version"]);
    let made = fs::metadata(workspace.scratch.path("src/made/b/f"))?;
    assert_eq!((made.uid(), made.mode(), made.mtime()), (NOBODY, 0o100_750, 1000));
    let script = "cmp r:o/big src/made/big; cat src/made/hard; readlink src/made/link; ls r:o";
    assert_eq!(workspace.sh(script)?, "one\ntwo\n../outside\nbig");
    workspace.await_no_trace()
}

#[test]
fn clones_carry_on_with_open_files_in_the_directories_that_they_are_given() -> Result<()> {
    require!(StandardKvm, SmallKernel);
    let workspace = workspace()?;
    workspace.sh(
        "mkdir own out0 out1 inner; echo . >inner/end; echo parent >own/id; touch out{0,1}/log
        for i in 0 1; do echo clone $i >out$i/id; done
        calve run -d --name $TAG --kernel bzImage --mem 128M --share own:/out -w /out \
            --share inner:/out/a/b -- \
            sh -c 'exec >>log; cat /run/calve/ready >/dev/null; cat id a/b/end'
        calve snapshot $TAG --when-ready -o snap; calve fork $TAG",
    )?;
    let share = |host, guest| json!({"host": workspace.scratch.path(host), "guest": guest, "read_only": false});
    let shares = json!([share("own", "/out"), share("inner", "/out/a/b")]);
    assert_eq!(workspace.info(&workspace.tag)?["shares"], shares);
    workspace.sh("calve rm $TAG")?;
    assert_mentions(
        &workspace.refusal("calve clone snap --share inner:/out/a/b")?,
        &["\"/out\"", "--share"],
    );
    let logs = workspace.sh("calve clone snap -n 2 --share 'out{i}:/out' --share inner:/out/a/b
        cat own/log out?/log")?;
    assert_eq!(logs, "parent\n.\nclone 0\n.\nclone 1\n.");
    workspace.await_no_trace()
}

/// Debian's cloud kernel has virtio-fs and no 9P. Its configuration is then edited to lack
/// virtio-fs too.
#[test]
fn a_distributions_kernel_has_shares_and_without_them_gets_busybox() -> Result<()> {
    require!(StandardKvm, Kernel);
    let (workspace, run) =
        (Workspace::new()?, format!("calve run --mem 256M --kernel {:?}", kernel()?));
    let script = format!("mkdir src; {run} --share src:/src -- sh -c 'echo made >/src/file'");
    assert_eq!(workspace.sh(&format!("{script}; cat src/file"))?, "made");

    workspace.sh(&format!(
        "boot=$(dirname {:?}); modules=$(echo $boot/../lib/modules/*)
        cp $boot/vmlinuz-* bzImage; config=$(basename $boot/config-*)
        grep -v VIRTIO_FS $boot/$config >$config; mkdir modules; ln -s $modules/kernel modules
        grep -v virtiofs $modules/modules.builtin >modules/modules.builtin",
        kernel()?
    ))?;
    let run = "calve run --mem 256M --kernel bzImage --modules modules";
    assert_eq!(workspace.sh(&format!("echo 'readlink /bin/ls' | {run}"))?, "busybox");
    assert_mentions(&workspace.refusal(&format!("{run} --share .:/src"))?, &["CONFIG_VIRTIO_FS"]);
    Ok(())
}

/// Like `make defconfig`, Debian's generic kernel has virtio-pci and the virtio console built in.
/// This tree has built only its modules for 9P, so there is no virtio-mmio and no vsock, and its
/// configuration leaves virtio-fs out.
#[test]
fn a_build_tree_with_the_drivers_of_defconfig_boots_and_clones() -> Result<()> {
    require!(StandardKvm, Kernel);
    let workspace = Workspace::new()?;
    workspace.sh(&format!(
        "package=$(dirname {:?})/../../debian-amd64; release=$(ls $package/lib/modules)
        install -D $package/boot/vmlinuz-* linux/arch/x86/boot/bzImage
        install -D $package/boot/config-* linux/include/config/auto.conf
        sed -i /VIRTIO_FS/d linux/include/config/auto.conf
        echo $release >linux/include/config/kernel.release
        for path in fs/netfs/netfs fs/9p/9p net/9p/9pnet{{,_virtio}}; do
            mkdir -p linux/$(dirname $path); echo $path.o >>linux/modules.order
            xz -dc $package/lib/modules/$release/kernel/$path.ko.xz >linux/$path.ko
        done
        head -c 300K /dev/urandom >noise
        mkdir s; calve run -d --name $TAG --mem 256M --kernel linux/arch/x86/boot/bzImage \\
            --share s:/s -- sleep 1d
        calve exec $TAG -- cat <noise | cmp - noise
        calve snapshot $TAG -o snap; calve rm $TAG",
        kernel()?
    ))?;
    let script = "ls /sys/bus/virtio/drivers; ls /sys/bus/pci/drivers/virtio-pci | grep -m1 -o 0000
        for p in A B; do (for i in $(seq 100); do echo $p $i; done >>/s/log) & done; wait
        flock -n /s/log echo locked; grep /s /proc/mounts";
    let drivers = workspace.sh(&format!("calve clone snap --share s:/s -- sh -c '{script}'"))?;
    assert_mentions(&drivers, &["9pnet_virtio", "virtio_console", "0000", "locked", "/s 9p"]);
    assert_eq!(workspace.sh("sort -u s/log | wc -l")?, "200");
    assert!(!drivers.contains("vsock"), "{drivers}");
    Ok(())
}

/// One commit changes the kernel so that the test crashes, and another does not build.
#[test]
fn the_manuals_bisection_finds_the_commit() -> Result<()> {
    require!(StandardKvm, SmallKernel);
    let workspace = Workspace::new()?;
    workspace.sh(&format!(
        r#"mkdir tests linux; cp {:?} vmlinux
        printf '#!/bin/sh\ngrep -q calve@calve /proc/version || kill -SEGV $$' >tests/selftest
        chmod +x tests/selftest; cd linux; git init -q
        git config user.name test; git config user.email test@localhost
        commit() {{
            printf 'bzImage:\n\tmkdir -p arch/x86/boot; %s >arch/x86/boot/$@\nolddefconfig:\n' "$2" >Makefile
            git add Makefile; git commit -q --allow-empty -m $1; git tag $1
        }}
        good='cat ../vmlinux' bad='LC_ALL=C sed s/calve@calve/wrong@wrong/g ../vmlinux'
        commit v6.12 "$good"; commit unbuildable false; commit mended "$good"
        commit culprit "$bad"; commit later "$bad""#,
        small_kernel()?.with_file_name("vmlinux")
    ))?;
    let recipe = example("guides/kernels.md#bisect-a-regression")?.replace("60s", "10m");
    let found = workspace
        .sh(&format!("cd linux; {{ {recipe} }} >&2; git log -1 --format=%s bisect/bad"))?;
    assert_eq!(found, "culprit");
    Ok(())
}
