//! Baselines, and snapshots that need more than this host has.

use calve_tests::needs::is_pvm;
use calve_tests::prelude::*;
use calve_tests::state_file::StateFile;
use calve_tests::workspace::Workspace;

// Offsets in the `x86cpu` section.
const RAN_ON: usize = 1;
const VENDOR: usize = RAN_ON + 7 * 16;
const FEATURES: usize = VENDOR + 12 + 4;
const XSAVE: usize = FEATURES + 16 * 4;

fn json_of(workspace: &Workspace, script: &str) -> Result<Value> {
    Ok(serde_json::from_str(&workspace.sh(script)?)?)
}

#[test]
fn the_guest_sees_the_hosts_brand_string_and_first_level_caches() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut vm = scratch.boot_probe(1, 32)?;
    for leaf in 0x8000_0002..=0x8000_0005 {
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: Every x86-64 CPU has the instruction and these leaves.
        let host = unsafe { std::arch::x86_64::__cpuid(leaf) };
        for (register, value) in [host.eax, host.ebx, host.ecx, host.edx].into_iter().enumerate() {
            assert_eq!(vm.ask(&format!("cpuid {leaf} 0 {register}"))?, u64::from(value));
        }
    }
    Ok(())
}

#[test]
fn a_baseline_is_all_that_the_guest_sees_and_that_its_snapshot_needs() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    for (baseline, cause) in [
        ("x86-64,ia64,pn", "baseline: pn ia64"),
        ("x86-64-v9", "x86-64-v9"),
        ("probe", "calve cpu"),
        ("''", "no level"),
    ] {
        let error_text =
            workspace.refusal(&format!("calve run --kernel probe --cpu {baseline} -- ping"))?;
        assert_mentions(&error_text, &[cause]);
    }
    let bake = "calve run -d --name one --kernel probe --mem 32M --cpu x86-64,popcnt >/dev/null";
    if is_pvm() {
        assert_mentions(&workspace.refusal(bake)?, &["cannot hide", "sse4_2"]);
        return Ok(());
    }
    let output = workspace.sh(&format!(
        "{bake}
        calve snapshot one -o snap
        calve clone snap -- cpuid 7 0 1
        printf 'cpuid 1 0 2\\npoweroff\\n' | calve run --kernel probe --cpu x86-64"
    ))?;
    // The last is the hypervisor bit, the TSC deadline and x2APIC.
    assert_eq!(output, "= 0\n= 0\n= 81200000");
    let cpu = &json_of(&workspace, "calve inspect snap --json")?["cpu"];
    let features = cpu["features"].as_array().context("it lists no features")?;
    assert!(features.contains(&json!("popcnt")) && !features.contains(&json!("lahf_lm")));
    assert_eq!(cpu["level"], "x86-64");
    Ok(())
}

#[test]
fn the_baseline_of_several_hosts_is_what_they_have_in_common() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    workspace.scratch.file(
        "a",
        "\u{feff}Vendor X\r\nFeatures x86-64-v3 pku aes\r\nDetails avx=256@576 pku=8@2432\r\n",
    )?;
    let details = json!({"avx": "256@576", "pku": "8@2688"});
    let b = json!({"vendor": "X", "features": ["x86-64-v2", "avx", "pku"], "details": details});
    workspace.scratch.file("b", b.to_string())?;
    let common = json_of(&workspace, "calve cpu a b >common; calve cpu common --json")?;
    let features = "fpu cx8 cmov mmx fxsr sse sse2 sse3 ssse3 cx16 sse4_1 sse4_2 popcnt avx \
                    syscall lm lahf_lm";
    assert_eq!(common["features"], json!(features.split(' ').collect::<Vec<_>>()));
    assert_eq!(common["level"], "x86-64-v2");

    workspace.sh("calve cpu >text; calve cpu --json >json; calve cpu text json >own")?;
    assert_mentions(&workspace.refusal("calve cpu a text")?, &["text", "\"X\""]);
    let [plain, baked] = ["", "--cpu own"].map(|flag| {
        let script = "cpuid 1 0 2\\ncpuid 7 0 1\\ncpuid 0xd 0 0\\npoweroff\\n";
        workspace.sh(&format!("printf '{script}' | calve run --kernel probe {flag}"))
    });
    assert_eq!(plain?, baked?);
    Ok(())
}

#[test]
fn a_snapshot_from_a_host_with_more_features_is_refused_with_all_that_is_missing() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let path = workspace.scratch.path("snap/state");
    let mut state = StateFile::read(&path)?;
    let rewrite = |state: &StateFile| {
        fs::remove_file(&path)?;
        fs::write(&path, state.to_bytes())
    };

    // Another model with the same features is no obstacle.
    state.section("x86cpu")?.payload[RAN_ON] ^= 1;
    let created = state.section("about")?.payload[16..].first_chunk_mut().context("too short")?;
    *created = (u64::from_le_bytes(*created) - 3 * 86_400).to_le_bytes();
    rewrite(&state)?;
    workspace.sh("calve clone snap -- ping")?;
    assert_mentions(
        &workspace.sh("calve inspect snap")?,
        &["Runs here    yes", "Age          3 days"],
    );

    let cpu = &mut state.section("x86cpu")?.payload;
    cpu[VENDOR..][..12].copy_from_slice(b"CentaurHauls");
    // Bits 18 and 30 of the first word, and one more XSAVE component.
    cpu[FEATURES + 2] |= 1 << 2;
    cpu[FEATURES + 3] |= 1 << 6;
    cpu[XSAVE] += 1;
    cpu.splice(XSAVE + 8..XSAVE + 8, [40_u32, 4096, 64].into_iter().flat_map(u32::to_le_bytes));
    let mut lacks = vec!["not CentaurHauls", "features pn ia64", "XSAVE component 40"];
    if json_of(&workspace, "calve cpu --json")?["can_scale_tsc"] == false {
        state.section("x86clock")?.payload[16..20].copy_from_slice(&9_000_000_u32.to_le_bytes());
        lacks.push("to 9000000 kHz");
    }
    rewrite(&state)?;
    assert_mentions(&workspace.refusal("calve clone snap -- ping")?, &lacks);
    let description = json_of(&workspace, "calve inspect snap --json")?;
    assert_eq!(description["runs_here"], false);
    assert_mentions(description["why_not"].as_str().context("there is no reason")?, &lacks);
    Ok(())
}
