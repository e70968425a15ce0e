//! No block of the manual goes untested unnoticed.
//!
//! A test claims a block by having its key in a string. Any other block needs a row here.

use std::collections::BTreeSet;
use std::process::Command;

use calve_tests::manual::blocks;
use calve_tests::prelude::*;

const PYTEST: &str = "python/tests runs it";
const SDKS: &str = "tests/e2b runs it";
const PEER: &str = "it needs Firecracker";
const LAB: &str = "the tests themselves run in the lab, which cannot start another";

/// The blocks that no test of this crate runs, and why.
#[rustfmt::skip]
const UNCLAIMED: &[(&str, &str)] = &[
    ("README.md:2", "it is the test command itself, which also installs calve and runs the demo"),
    ("tutorial.md#1-install-calve", "tools/check installs those packages, and calve"),
    ("tutorial.md#5-enter-the-lab-if-the-host-cannot-boot-linux", LAB),
    ("guides/agents.md#start-it", PYTEST),
    ("guides/agents.md#run-its-commands", PYTEST),
    ("guides/agents.md#run-its-commands:2", PYTEST),
    ("guides/agents.md#undo-a-step", PYTEST),
    ("guides/agents.md#let-it-rest", PYTEST),
    ("guides/agents.md#serve-many-agents", PYTEST),
    ("guides/batches.md#run-a-batch-from-python", PYTEST),
    ("guides/e2b.md#make-a-template", "it needs a registry and the package indexes"),
    ("guides/e2b.md#run-code", SDKS),
    ("guides/groups.md#from-python-and-rust", PYTEST),
    ("guides/kernels.md#give-each-test-a-fresh-guest", "tools/check builds that example and runs it"),
    ("guides/lab.md#run-a-command-in-the-lab", LAB),
    ("guides/mcp.md#connect-a-client", SDKS),
    ("guides/ports.md#connect-from-a-program", PYTEST),
    ("guides/python.md", "it needs the package index"),
    ("guides/python.md#sandboxes", PYTEST),
    ("guides/python.md#sandboxes:2", PYTEST),
    ("guides/python.md#jobs", PYTEST),
    ("guides/python.md#ray", PYTEST),
    ("guides/python.md#ray:2", PYTEST),
    ("performance.md#method", PEER),
    ("performance.md#real-linux", PEER),
    ("reference/compatibility.md#records", "it rewrites the records, by the tests that compare them"),
    ("reference/compatibility.md#golden-files", "it rewrites those files, by the test that makes them"),
    ("reference/firecracker.md#how-this-is-checked", PEER),
];

#[test]
fn every_block_is_run_by_a_test_or_has_a_reason_and_every_claim_has_a_block() -> Result<()> {
    let mut grep = Command::new("grep");
    grep.current_dir(env!("CARGO_MANIFEST_DIR"));
    grep.args(["--exclude=claims.rs", "--exclude=links.rs"]);
    grep.args(["-rhoE", r#""[A-Za-z0-9/-]+\.md([#:][^" ]+)?""#]);
    let found = grep.args(["probe", "linux"]).exits_with(0)?.stdout;
    let mut claims: BTreeSet<_> = found.lines().map(|key| key.trim_matches('"').into()).collect();
    for (key, reason) in UNCLAIMED {
        assert!(claims.insert(key.to_string()), "a test runs {key}, though {reason}");
    }
    let blocks: BTreeSet<String> = blocks().into_keys().collect();
    let (untested, gone) = (&blocks - &claims, &claims - &blocks);
    assert!(
        untested.is_empty() && gone.is_empty(),
        "nothing claims {untested:#?}, and the manual has no {gone:#?}; see {}",
        file!()
    );
    Ok(())
}
