//! The platform wheel, as a newcomer installs it.

use calve_tests::manual::example;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::sources::{publish, serve};
use super::unprivileged::with_subordinate_ids;

#[test]
fn the_wheel_alone_runs_the_readmes_first_example_for_a_user_without_rights() -> Result<()> {
    require!(StandardKvm, Root, Python, Wheel);
    with_subordinate_ids("", install_and_run)
}

fn install_and_run() -> Result<()> {
    let host = Workspace::new()?;
    host.sh("cp $CALVE_TEST_ROOTFS layer; mkdir -p usr/bin; ln -s python3 usr/bin/python
        tar -rf layer usr/bin/python")?;
    publish(&host, json!({"Cmd": ["python3"]}))?;
    let (_server, address) = serve(&host)?;

    let user = Workspace::new()?;
    user.sh("cp $CALVE_TEST_WHEEL .")?;
    let user = user.for_nobody()?;
    let commands = example("README.md")?;
    assert_mentions(&commands, &["pip install calve-*.whl", "--image python:3.13-slim"]);
    let commands = commands.replace("python:3.13-slim", &format!("{address}/app:v1"));
    // Debian's pip, which is compiled already, stands in for that of the environment.
    let printed = user.sh(&format!(
        r#"export PATH=/usr/bin:/bin HOME=$PWD XDG_CACHE_HOME=$PWD/cache PIP_NO_INDEX=1
        python3 -m venv --without-pip venv; source venv/bin/activate
        pip() {{ python /usr/lib/python3/dist-packages/pip "$@" >&2; }}
        {commands}
        calve kernel path; ls venv/bin/calve-jailer; deactivate
        venv/bin/python -c 'import calve; print(calve.Sandbox.list())'"#
    ))?;
    let kernel = user.scratch.path("venv/share/calve/kernel/vmlinux");
    let (version, rest) = printed.split_once('\n').context("too few lines")?;
    assert!(version.starts_with("Python 3."), "{printed}");
    assert_eq!(rest, format!("{}\nvenv/bin/calve-jailer\n[]", kernel.display()));
    Ok(())
}
