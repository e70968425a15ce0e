//! `calve run` with Debian's stock kernel.

use std::io::Write;

use calve_tests::command::Outcome;
use calve_tests::initramfs::Initramfs;
use calve_tests::linux::{COMMAND_LINE, Shell, kernel, small_kernel};
use calve_tests::prelude::*;

/// The whole script is in the pipe, and the pipe closed, before the kernel starts.
fn run_script(initrd: &[u8], arguments: &str, script: &str) -> Result<Outcome> {
    let scratch = Scratch::new()?;
    let (input, mut writer) = std::io::pipe()?;
    writer.write_all(script.as_bytes())?;
    drop(writer);
    let mut command = calve();
    command.args(["run", "--mem", "256M", "--append", arguments, "--kernel"]).arg(kernel()?);
    command.arg("--initrd").arg(scratch.file("initrd", initrd)?).run_on(input)
}

#[test]
fn a_piped_script_is_not_lost_and_poweroff_ends_the_process() -> Result<()> {
    require!(StandardKvm, Kernel);
    // Many times what the UART holds, and every line counts.
    let sums: String = (1..=100).map(|term| format!("sum=$((sum + {term}))\n")).collect();
    let script = format!("{sums}echo sum is $sum\npoweroff -f\n");
    let outcome = run_script(&Initramfs::busybox()?.into_bytes(), "quiet", &script)?;
    assert_mentions(&outcome.stdout, &["sum is 5050"]);
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    Ok(())
}

#[test]
fn init_gets_its_arguments_and_all_of_an_odd_sized_initrd_and_reboot_ends_it() -> Result<()> {
    require!(StandardKvm, Kernel);
    let initramfs = Initramfs::busybox()?.modules(&["virtio_mmio"])?.file("last", b"the end\n");
    let mut initrd = initramfs.into_bytes();
    initrd.push(0);
    let script =
        "echo $(cat /init-arguments) $(cat /last) $(ls -d /sys/module/*_mmio)\nreboot -f\n";
    let outcome = run_script(&initrd, "quiet -- a b", script)?;
    assert_mentions(&outcome.stdout, &["[a][b] the end /sys/module/virtio_mmio"]);
    assert_eq!(outcome.code, Some(120), "{outcome:?}");
    Ok(())
}

#[test]
fn a_panic_ends_the_process() -> Result<()> {
    require!(StandardKvm, Kernel);
    let outcome = run_script(&Initramfs::busybox()?.into_bytes(), "quiet", "exit\n")?;
    assert_mentions(&outcome.stdout, &["Kernel panic"]);
    // This kernel's pvpanic driver is a module, so only the reset that follows shows the panic.
    assert_mentions(&outcome.stderr, &["Kernel panic", "the guest panicked"]);
    assert_eq!(outcome.code, Some(122), "{outcome:?}");
    Ok(())
}

#[test]
fn a_kernel_that_reads_no_acpi_finds_all_its_vcpus() -> Result<()> {
    require!(StandardKvm, SmallKernel);
    let scratch = Scratch::new()?;
    let initrd = scratch.file("initrd", Initramfs::busybox()?.into_bytes())?;
    let args = format!("{COMMAND_LINE} acpi=off");
    let source =
        json!({"kernel_image_path": small_kernel()?, "initrd_path": initrd, "boot_args": args});
    let mut vm = scratch.vmm()?;
    vm.boot_linux(source, 2)?;
    assert_eq!(vm.sh("test ! -e /sys/firmware/acpi && nproc")?, "2");
    Ok(())
}
