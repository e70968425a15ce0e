//! The manual's examples that need Linux. `tests/probe/manual` has the rest.

use std::path::Path;
use std::process::Command;

use calve_harness::Namespace;
use calve_tests::initramfs::Initramfs;
use calve_tests::linux::{COMMAND_LINE, Shell, small_kernel};
use calve_tests::manual::{example, follow};
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use crate::sandboxes::python;

/// A workspace with `./py`, and with stand-ins for the scripts that build guests. Each prints the
/// path that the real script printed before the tests began, because the lab has no network.
fn workspace() -> Result<Workspace> {
    let workspace = python::workspace()?;
    workspace.sh(
        r#"stand_in() { echo "echo \$CALVE_TEST_$2" | install -D /dev/stdin "tools/$1"; }
        stand_in kernel/build SMALL_KERNEL
        stand_in rootfs/python ROOTFS
        stand_in rootfs/numpy NUMPY_ROOTFS"#,
    )?;
    Ok(workspace)
}

#[test]
fn the_tutorial_works_from_start_to_end_and_its_clones_are_warm() -> Result<()> {
    require!(StandardKvm, Root, Python, NumPy);
    let workspace = workspace()?;
    let steps = [
        "tutorial.md#2-build-a-guest-kernel",
        "tutorial.md#3-make-a-root-file-system",
        "tutorial.md#4-write-the-worker",
        "tutorial.md#6-boot-the-parent",
        "tutorial.md#7-take-a-snapshot",
        "tutorial.md#7-take-a-snapshot:2",
        "tutorial.md#8-fan-out",
        "tutorial.md#9-collect-the-results",
        "tutorial.md#9-collect-the-results:2",
        "tutorial.md#10-clean-up",
    ];
    let output = follow(&workspace, &steps)?.concat();
    assert_eq!(output.matches("the set-up is done").count(), 1, "{output}");

    // Each job ran in a clone, on the sieve that the parent built, and printed nothing else.
    let results = fs::read_to_string(workspace.scratch.path("tutorial/results.jsonl"))?;
    assert_eq!(results.lines().count(), 4);
    for line in results.lines() {
        let clone: Value = serde_json::from_str(line)?;
        let job: Value = serde_json::from_str(clone["stdout"].as_str().context("no stdout")?)?;
        assert_eq!(clone["name"], format!("job{}", clone["index"]));
        assert_eq!(job["set_up_in"], "warm");
    }
    workspace.await_no_trace()
}

#[test]
fn the_readmes_example_works() -> Result<()> {
    require!(StandardKvm, Root, Python, NumPy);
    let workspace = workspace()?;
    follow(&workspace, &["README.md#import-once-run-many-times"])?;
    workspace.await_no_trace()
}

#[test]
fn the_guide_to_sandboxes_works() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = workspace()?;
    let keys = [
        "guides/sandboxes.md#run-one-command",
        "guides/sandboxes.md#keep-a-sandbox-running",
        "guides/sandboxes.md#keep-a-sandbox-running:2",
        "guides/sandboxes.md#copy-files",
        "guides/sandboxes.md#limit-how-long-things-take",
        "guides/sandboxes.md#remove-a-sandbox",
    ];
    follow(&workspace, &keys)?;
    workspace.sh("test ! -e py/srv/words")?;
    workspace.await_no_trace()
}

#[test]
fn the_guide_to_clones_works() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let keys = [
        "guides/clones.md#snapshot-at-the-ready-call",
        "guides/clones.md#run-a-new-command-in-each-clone",
        "guides/clones.md#keep-clones-running",
        "guides/clones.md#keep-clones-ready-in-a-pool",
        "guides/clones.md#fork-a-running-sandbox",
        "guides/clones.md#keep-secrets-out-of-snapshots",
    ];
    follow(&workspace()?, &keys).map(drop)
}

#[test]
fn the_guides_to_snapshots_and_stores_work() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = workspace()?;
    let keys = [
        "guides/snapshots.md#take-a-snapshot",
        "guides/snapshots.md#save-only-what-changed",
        "guides/snapshots.md#inspect-verify-and-flatten",
        "guides/snapshots.md#inspect-verify-and-flatten:2",
        "guides/snapshots.md#make-clones-start-faster",
        "guides/stores.md#push-a-snapshot",
        "guides/stores.md#clone-from-the-store",
        "guides/stores.md#clone-from-the-store:2",
    ];
    follow(&workspace, &keys).map(drop)
}

#[test]
fn the_guide_to_root_file_systems_works() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = workspace()?;
    fs::remove_file(workspace.scratch.path("py"))?;
    let keys =
        ["guides/images.md#boot-from-a-directory", "guides/images.md#boot-from-a-directory:2"];
    follow(&workspace, &keys).map(drop)
}

#[test]
fn the_guide_to_shared_directories_works() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let keys = [
        "guides/shares.md#read-and-write-the-hosts-files",
        "guides/shares.md#give-each-clone-a-directory",
    ];
    follow(&workspace()?, &keys).map(drop)
}

/// The tap is in the sandbox's own namespace, which leads nowhere.
#[test]
fn the_guide_to_networks_works() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let keys = ["guides/networking.md#use-a-tap-device", "guides/networking.md#use-a-tap-device:2"];
    follow(&workspace()?, &keys).map(drop)
}

/// The example takes its directory and its home from the process, so this test runs itself again.
#[test]
#[allow(unused_variables, reason = "the example names its results")]
fn the_librarys_example_works() -> Result<()> {
    const IS_CHILD: &str = "CALVE_TEST_IS_THE_EXAMPLE";
    if std::env::var_os(IS_CHILD).is_some() {
        include!(concat!(env!("OUT_DIR"), "/guides/rust.md.rs"));
        return Ok(());
    }
    require!(StandardKvm, Root, Python);
    assert_mentions(&example("guides/rust.md#run-sandboxes")?, &["py.snap"]);
    let (workspace, program) = (python::workspace()?, std::env::current_exe()?);
    let variables = format!("{IS_CHILD}=1 CALVE_PROGRAM=$PWD/bin/calve");
    workspace.sh(&format!(
        "{variables} {program:?} the_librarys_example_works; calve inspect py.snap"
    ))?;
    workspace.await_no_trace()
}

/// Busybox, and the host's curl with its libraries.
fn initramfs_with_curl() -> Result<Vec<u8>> {
    const CURL: &str = "/usr/bin/curl";
    let start = "#!/bin/sh\nexec /mnt/ld-linux-x86-64.so.2 --library-path /mnt /mnt/curl \"$@\"\n";
    let mut initramfs = Initramfs::busybox()?.file("bin/curl", start.as_bytes());
    let libraries = Command::new("ldd").arg(CURL).exits_with(0)?.stdout;
    for path in libraries.split_whitespace().filter(|word| word.starts_with('/')).chain([CURL]) {
        let name = Path::new(path).file_name().unwrap_or_default().display();
        initramfs = initramfs.file(&format!("mnt/{name}"), &fs::read(path)?);
    }
    Ok(initramfs.into_bytes())
}

/// The tap is down, in a namespace that leads nowhere. The VMM itself answers.
#[test]
fn curl_in_a_guest_reads_the_metadata() -> Result<()> {
    require!(StandardKvm, Root, SmallKernel);
    let scratch = Scratch::new()?;
    let mut vm = Namespace::new()?.enter(|| scratch.vmm())?;
    for request in example("guides/metadata.md#write-the-document")?.lines() {
        let (path, body) =
            request.trim_start_matches("api PUT ").split_once(' ').context("no body")?;
        vm.put(&format!("/{path}"), serde_json::from_str(body.trim_matches('\''))?)?;
    }
    let (kernel, initrd) = (small_kernel()?, scratch.file("initrd", initramfs_with_curl()?)?);
    let source =
        json!({"kernel_image_path": kernel, "initrd_path": initrd, "boot_args": COMMAND_LINE});
    vm.boot_linux(source, 1)?;
    vm.sh("ifconfig eth0 192.0.2.2 up")?;
    let output = vm
        .sh(&format!("{{ {} }} </dev/null", example("guides/metadata.md#read-it-in-the-guest")?))?;
    assert!(output.ends_with("vm-1"), "{output}");
    Ok(())
}
