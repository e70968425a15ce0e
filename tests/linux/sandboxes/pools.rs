//! Clones of Linux that prefetch a learned working set, and those that come from a pool.

use std::collections::BTreeSet;

use calve_tests::prelude::*;

use super::python::workspace;

/// Writes to most pages of 12 MiB, and reports on them, on its identity and on its clock.
const WORKER: &str = r#"
import json, os, random, time, zlib
data = bytearray(random.Random(1).randbytes(12 << 20))
def job():
    data[::4096] = bytes(len(data) // 4096)
    return zlib.crc32(data)
expected = zlib.crc32(b"".join(b"\0" + data[at + 1 : at + 4096] for at in range(0, len(data), 4096)))
me = json.load(open("/run/calve/ready"))
uptime = time.monotonic()
print(json.dumps([job() == expected, me["name"] == os.uname().nodename, random.random(), uptime]), flush=True)
os._exit(0)
"#;
const WAIT_SECONDS: f64 = 10.0;

#[test]
fn prefetched_and_pooled_clones_are_right_and_unique_and_their_clocks_have_stood_still()
-> Result<()> {
    require!(StandardKvm, Python);
    let workspace = workspace()?;
    workspace.scratch.file("worker.py", WORKER)?;
    let output = workspace.sh(&format!(
        r#"calve run -d --name warm --rootfs py --mem 128M -- python3 -c "$(cat worker.py)" >/dev/null
        calve snapshot warm --when-ready -o snap
        calve rm warm
        calve clone snap -n 2 --json
        calve rm --wait
        calve clone snap --json
        coproc calve pool snap -n 2
        read -r ready <&${{COPROC[0]}}
        sleep {WAIT_SECONDS}
        calve clone snap --json
        calve clone snap --json
        kill $COPROC_PID
        wait"#
    ))?;
    let (mut draws, mut uptimes, mut pooled) = (BTreeSet::new(), Vec::new(), Vec::new());
    for line in output.lines() {
        let line: Value = serde_json::from_str(line)?;
        let (is_right, has_its_name, draw, uptime): (bool, bool, f64, f64) =
            serde_json::from_str(line["stdout"].as_str().context("no output")?)?;
        assert!(is_right && has_its_name, "{line}");
        draws.insert(draw.to_bits());
        uptimes.push(uptime);
        pooled.push(line["from_pool"] == true);
    }
    assert_eq!((draws.len(), pooled), (5, vec![false, false, false, true, true]));
    assert!(uptimes[3] < uptimes[2] + WAIT_SECONDS / 2.0, "{uptimes:?}");
    Ok(())
}
