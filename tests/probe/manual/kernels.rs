//! Examples that boot the user's own kernel, disk or firmware, or debug a guest.

use calve_tests::ring0;

use super::*;

#[test]
fn a_kernel_runs_from_its_tree_and_with_a_shared_directory() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    // Only Linux is given directories, and calve knows it by this.
    workspace
        .sh("install -D probe arch/x86/boot/bzImage; echo 'Linux version 6.12.0-pvm ' >>bzImage")?;
    // Linux finds its devices through ACPI, but the probe has to be told where its vsock is.
    let with_vsock = "--append virtio_mmio.device=4K@0xc0002000:7 --share";
    let script = example("guides/kernels.md#test-a-kernel")?.replace("--share", with_vsock);
    assert_eq!(workspace.sh(&script)?.matches("= ").count(), 3);
    Ok(())
}

#[test]
fn a_kernel_comes_from_a_package_or_from_the_build_script() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    workspace.sh(r"install -D probe package/boot/vmlinuz-1; install -d -m 755 package/DEBIAN
        printf '%s\n' 'Package: linux' 'Version: 1' 'Architecture: all' >package/DEBIAN/control
        dpkg-deb -Znone --build package linux-image-1.deb
        echo 'echo bzImage' | install -D /dev/stdin tools/kernel/build")?;
    assert_eq!(answers_to(&workspace, "guides/kernels.md#use-a-distributions-kernel")?, 1);
    assert_eq!(answers_to(&workspace, "guides/kernels.md#get-a-kernel")?, 1);
    Ok(())
}

#[test]
fn a_kernel_boots_on_the_console_with_an_initrd_or_a_disk() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    workspace.scratch.file("initrd.cpio", "070701")?;
    assert_eq!(answers_to(&workspace, "guides/console.md#boot-a-kernel")?, 2);
    Ok(())
}

/// SeaBIOS takes seconds on PVM, and has tests of its own.
#[test]
fn firmware_starts_with_a_disk() -> Result<()> {
    require!(Kvm, Root);
    let (workspace, script) = (workspace()?, example("guides/console.md#boot-through-a-bios")?);
    let seabios = script.split(' ').find(|word| word.starts_with('/')).context("it has no ROM")?;
    assert!(fs::exists(seabios)?);
    // mov al, 42; out 0xf4, al
    workspace.scratch.file("rom", [&[0; 4080][..], b"\xb0\x2a\xe6\xf4", &[0; 12]].concat())?;
    workspace.sh("cp root.ext4 distro.raw")?;
    workspace.exits_with(42, &script.replace(seabios, "rom")).map(drop)
}

#[test]
fn a_disk_is_imported_and_qemu_img_reads_its_layers() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    assert_eq!(answers_to(&workspace, "guides/console.md#keep-a-disk-image-unchanged")?, 1);
    workspace.sh(r"cp root.base base.qcow2
        printf '%s\n' 'block-write 0 4096 4096 1 1' block-flush poweroff |
            real-calve run --kernel probe --disk root.base,overlay=layer.qcow2")?;
    workspace.sh(&example("reference/disk-format.md#using-qemu-img")?)?;
    workspace
        .sh("rm root.base; qemu-img compare layer.qcow2 disk.raw; ! cmp disk.raw root.ext4")?;
    Ok(())
}

#[test]
fn gdb_stops_at_breakpoints() -> Result<()> {
    require!(Breakpoints, Root);
    let (workspace, kernel) = (workspace()?, ring0::workspace()?);
    let kernel = kernel.scratch.path("ring0");
    workspace
        .command("objcopy")
        .arg("--redefine-sym=main=start_kernel")
        .arg(kernel)
        .arg("vmlinux")
        .exits_with(0)?;
    // Each line has a terminal of its own.
    let block = example("guides/debugging.md#attach-gdb")?;
    let (calve, gdb) = block.trim_end().split_once('\n').context("it has one line")?;
    let output = workspace.sh(&format!(
        "{calve} & trap 'kill $! 2>/dev/null || :' EXIT
        until [ -S gdb.sock ]; do kill -0 $!; sleep 0.02; done
        {gdb} <<<kill"
    ))?;
    assert_mentions(&output, &["Breakpoint 1, start_kernel"]);
    Ok(())
}

#[test]
fn gdb_opens_a_core() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    workspace.sh("calve run -d --name hung --kernel vmlinux --mem 32M --cpus 2")?;
    let output = workspace.sh(&format!(
        "{{ {} }} <<<'info threads'",
        example("guides/debugging.md#examine-a-core-file")?
    ))?;
    assert_mentions(&output, &["LWP 1", "LWP 2"]);
    Ok(())
}
