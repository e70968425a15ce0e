//! The keys and types of the JSON that real runs print.

use std::collections::{BTreeMap, BTreeSet};

use calve_harness::Namespace;
use calve_tests::prelude::*;
use calve_tests::state_file::StateFile;
use calve_tests::workspace::Workspace;

use super::{assert_is_as_recorded, commands};

/// Objects whose keys are data.
const MAPS: [&str; 2] = [".details", ".labels"];

/// Between them, each command's runs give every type that the probe guest can bring about.
const RUNS: [(&str, &str); 15] = [
    ("calve checkpoint", "calve checkpoint tapped a --json; calve checkpoint tapped --list --json"),
    (
        "calve clone",
        "calve clone snap --json -- ping; calve clone snap --json -d
        calve clone shop.snap --json -- ping
        ! calve clone foreign --json -- ping; echo a | calve clone snap --json --inputs - -- ping",
    ),
    ("calve cpu", "calve cpu --json; calve cpu poor.cpu --json"),
    ("calve demo", "calve demo -n 1 --json"),
    ("calve df", "calve df --json"),
    (
        "calve fork",
        "calve fork tapped --json -- ping; calve fork tapped --json -d
        ! calve fork tapped --json --name tapped -- ping
        calve fork --group shop --json -- ping",
    ),
    (
        "calve images",
        "echo FROM scratch | calve build -t plain -f - tmp >&2
        printf 'FROM scratch\\nENTRYPOINT a\\nCMD b\\nWORKDIR /c\\nUSER 1\\nEXPOSE 80\\nLABEL d=e' |
            calve build -t full -f - tmp >&2
        calve images --json",
    ),
    (
        "calve inspect",
        "calve inspect diff --json; calve inspect foreign --json; calve inspect shop.snap --json
        calve snapshot tapped -o wired; calve inspect wired --json",
    ),
    ("calve port", "calve port ruled --add 0:80 --json; calve port ruled --json"),
    ("calve prune", "calve prune --json"),
    ("calve ps", "calve ps --json"),
    ("calve stats", "calve stats --json; calve stats --json --interval 1ms"),
    ("calve store gc", "calve push snap file://$PWD/a/x >&2; calve store gc file://$PWD/a --json"),
    (
        "calve store ls",
        "calve push snap file://$PWD/b/x >&2; sed s/:1,/:2,/ b/x >b/newer
        calve store ls file://$PWD/b --json",
    ),
    ("calve wait", "! calve wait stopped --json"),
];

/// The probe guest has no files or processes, so the tests in `tests/linux` compare all these keys.
const NEED_LINUX: [&str; 2] = ["calve fs ", "calve process "];

/// The types that were seen at each path, which is written as `jq` takes it.
#[derive(Default)]
struct Shape(BTreeMap<String, BTreeSet<&'static str>>);

impl Shape {
    fn of(lines: &str) -> Result<Self> {
        let mut shape = Self::default();
        for line in lines.lines() {
            shape.add("", &serde_json::from_str(line).context(line.to_owned())?);
        }
        Ok(shape)
    }

    fn add(&mut self, path: &str, value: &Value) {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "number",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(items) => {
                items.iter().for_each(|item| self.add(&format!("{path}[]"), item));
                "array"
            }
            Value::Object(fields) => {
                let is_map = MAPS.iter().any(|name| path.ends_with(name));
                for (key, field) in fields {
                    let step = if is_map { "[]".into() } else { format!(".{key}") };
                    self.add(&format!("{path}{step}"), field);
                }
                "object"
            }
        };
        self.0.entry(path.into()).or_default().insert(kind);
    }

    fn to_text(&self) -> String {
        let line = |(path, kinds): (&String, &BTreeSet<_>)| {
            let kinds = Vec::from_iter(kinds.iter().copied()).join(" or ");
            format!("    .{}: {kinds}\n", path.trim_start_matches('.'))
        };
        self.0.iter().map(line).collect()
    }
}

/// Sandboxes in each state, a diff with a working set, and a snapshot that no host can run.
fn populated_workspace() -> Result<Workspace> {
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve run -d --name tapped --kernel probe --mem 32M --net tap
        calve update tapped --ttl 1h --label a=b --disk-rate 1G --disk-iops 9999 --net-rate 1G
        calve run -d --name db --kernel probe --mem 32M --network shop
        KEY=value calve run -d --name ruled --kernel probe --mem 32M --net user --allow a.test \
            --deny b.test --secret KEY@a.test
        calve snapshot --group shop -o shop.snap
        calve clone snap -d --name stopped
        calve snapshot stopped -o diff --parent snap; calve record diff -- ping
        ! calve exec stopped -- poweroff
        cp -r snap foreign; rm foreign/state
        printf 'Vendor X\\nFeatures fpu\\nDetails avx=256@576\\n' >poor.cpu")?;
    let mut state = StateFile::read(&workspace.scratch.path("snap/state"))?;
    let cpu = &mut state.section("x86cpu")?.payload;
    // This also changes the model that it last ran on, which has the first bytes.
    let vendor = cpu.windows(12).position(|text| text.iter().all(u8::is_ascii_alphabetic));
    for at in [1, vendor.context("it names no vendor")?] {
        cpu[at] ^= 1;
    }
    workspace.scratch.file("foreign/state", state.to_bytes())?;
    eventually("it has stopped", || Ok(workspace.info("stopped")?["pid"].is_null()))?;
    Ok(workspace)
}

#[test]
fn the_json_of_every_command_is_as_recorded() -> Result<()> {
    require!(Kvm, Root);
    let mut commands = commands::with_json()?;
    commands.retain(|command| !NEED_LINUX.iter().any(|group| command.starts_with(group)));
    assert_eq!(commands, RUNS.map(|(command, _)| command), "each needs its runs");
    let (workspace, mut entries) = (populated_workspace()?, Vec::new());
    for (command, script) in RUNS {
        entries.push(format!("{command} --json\n{}", Shape::of(&workspace.sh(script)?)?.to_text()));
    }
    assert_is_as_recorded("json.txt", &entries.join("\n"))
}

#[test]
fn the_metrics_are_as_recorded() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let (image, metrics) = (scratch.file("image", [0; 4096])?, scratch.path("metrics"));
    let mut vm = Namespace::new()?.enter(|| scratch.vmm())?;
    vm.put("/metrics", json!({"metrics_path": metrics}))?;
    vm.attach_drive("ID", &image)?;
    vm.put("/network-interfaces/ID", json!({"iface_id": "ID", "host_dev_name": "tap0"}))?;
    vm.put("/pmem/ID", json!({"id": "ID", "path_on_host": image}))?;
    vm.boot(scratch.probe_kernel()?, 1, 32)?;
    vm.put("/actions", json!({"action_type": "FlushMetrics"}))?;
    let shape = Shape::of(&fs::read_to_string(metrics)?)?;
    assert_is_as_recorded("metrics.txt", &format!("A line of metrics\n{}", shape.to_text()))
}
