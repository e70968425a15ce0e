//! Large programs from Debian's packages, each built into an image, saved warm and cloned.
//!
//! This is too slow for every run in the lab. `tools/check --services` runs it.

use calve_tests::prelude::*;

use crate::sandboxes::python;

/// A stage of the Dockerfile, the RAM that it needs, and what its check prints in a clone.
const SERVICES: [(&str, &str, &str); 7] = [
    ("postgres", "512M", "saved 42"),
    ("nginx", "256M", "www-data Welcome to nginx!"),
    ("node", "512M", "hello from node-clone"),
    ("bubblewrap", "256M", "pid 2, no network"),
    ("systemd", "512M", "systemd running 67108864"),
    ("podman", "1G", "from a container"),
    ("chromium", "2G", "42 seccomp namespace"),
];

#[test]
fn each_service_runs_on_the_default_kernel_and_answers_in_a_clone() -> Result<()> {
    require!(StandardKvm, Root, Python, Services);
    let workspace = python::workspace()?;
    workspace.scratch.directory("app")?;
    workspace.scratch.file("app/Dockerfile", include_str!("Dockerfile"))?;
    workspace.sh("cp $CALVE_TEST_SERVICES_ROOTFS app/root.tar; calve build --target base app")?;
    // The lab shows a guest AVX and protection keys, which its kernel then cannot turn on.
    let cpu = if calve_tests::needs::is_lab() { "--cpu x86-64-v2" } else { "" };
    let mut failures = String::new();
    for (name, memory, expected) in SERVICES {
        let answer = workspace.sh(&format!(
            "calve build --target {name} --mem {memory} {cpu} --snapshot snap \
                --ready '/check ready' app >&2
            calve clone snap --name {name}-clone -- /check; rm -r snap"
        ));
        eprintln!("{name}: {answer:?}");
        if !answer.is_ok_and(|answer| answer == expected) {
            failures += &format!(" {name}");
        }
    }
    anyhow::ensure!(failures.is_empty(), "these failed:{failures}");
    Ok(())
}
