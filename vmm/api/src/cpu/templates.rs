//! The values of `cpu_template`: each makes a few models of CPU pass for an older one.

use calve_machine::Host;
use calve_machine::internal::cpu::{Bits, CpuConfig, CpuidEdit};
use serde::Deserialize;

use crate::fault::{Result, ensure};

/// A model's name, its vendor, and its family, model and stepping as CPUID packs them.
type Model = (&'static str, &'static str, u32);

const SKYLAKE: Model = ("Skylake", "GenuineIntel", 0x5_0654);
const CASCADE_LAKE: Model = ("Cascade Lake", "GenuineIntel", 0x5_0657);
const ICE_LAKE: Model = ("Ice Lake", "GenuineIntel", 0x6_06a6);
const MILAN: Model = ("Milan", "AuthenticAMD", 0xa0_0f11);
const IVY_BRIDGE_SIGNATURE: u64 = 0x3_06e4;
const HASWELL_SIGNATURE: u64 = 0x3_06f2;

// What each hides, of the features that KVM offers on those models.
const ALL_HIDE: &str = "dtes64 dts ss hle rtm mpx rdseed adx clflushopt clwb intel_pt sha_ni umip \
    pku la57 rdpid sgx_lc xsavec xgetbv1 xsaves 3dnowprefetch pdpe1gb avx512f avx512dq avx512ifma \
    avx512pf avx512er avx512cd avx512bw avx512vl avx512vbmi avx512_vnni avx512_vpopcntdq \
    avx512_4vnniw avx512_4fmaps";
const C3_HIDES: &str = "fma movbe bmi1 bmi2 avx2 invpcid abm";
const T2_HIDES: &str =
    "avx512_vbmi2 avx512_bitalg avx512_vp2intersect gfni vaes vpclmulqdq fsrm wbnoinvd mwaitx";
/// What only AMD has, so that `T2A` matches `T2CL`.
const T2A_HIDES: &str = "sse4a misalignsse mmxext fxsr_opt clzero";

const ARCH_CAPABILITIES: u32 = 0x10a;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
pub(crate) enum Template {
    #[default]
    None,
    C3,
    T2,
    T2S,
    T2CL,
    T2A,
}

impl Template {
    /// Checks that it is meant for this host's CPU. On another it would let unknown features by.
    pub(super) fn check(self, host: &Host) -> Result<()> {
        let models: &[Model] = match self {
            Self::None => return Ok(()),
            Self::C3 | Self::T2 => &[SKYLAKE, CASCADE_LAKE, ICE_LAKE],
            Self::T2S => &[SKYLAKE, CASCADE_LAKE],
            Self::T2CL => &[CASCADE_LAKE, ICE_LAKE],
            Self::T2A => &[MILAN],
        };
        let (vendor, signature) = host.cpu_model()?;
        ensure(models.iter().any(|model| (model.1, model.2) == (&vendor, signature)), || {
            let describe = |(name, _, signature): &Model| format!("{name} ({signature:#x})");
            format!(
                "cpu_template {self:?} is for {} {}, and this host's CPU is {vendor} {signature:#x}",
                models[0].1,
                models.iter().map(describe).collect::<Vec<_>>().join(" or "),
            )
        })
    }

    pub(super) fn config(self) -> Option<CpuConfig> {
        let (signature, hides): (_, &[&str]) = match self {
            Self::None => return None,
            Self::C3 => (IVY_BRIDGE_SIGNATURE, &[ALL_HIDE, C3_HIDES]),
            Self::T2 | Self::T2S | Self::T2CL => (HASWELL_SIGNATURE, &[ALL_HIDE, T2_HIDES]),
            Self::T2A => (HASWELL_SIGNATURE, &[ALL_HIDE, T2_HIDES, T2A_HIDES]),
        };
        let edit = |leaf, register, bits| CpuidEdit {
            leaf,
            subleaf: 0,
            flags: None,
            registers: vec![(register, bits)],
        };
        let set = |bits: &[u32]| Bits { clear: 0, set: mask(bits) };
        let mut cpuid = vec![edit(1, 0, Bits { clear: !0, set: signature })];
        if self != Self::C3 {
            // Fast string copies are claimed.
            cpuid.push(edit(7, 1, set(&[9])));
        }
        if self == Self::T2A {
            // Error pointers are always saved; IBRS is preferred, and guards the same mode; and
            // long mode has no segment limits.
            cpuid.push(edit(0x8000_0008, 1, set(&[2, 18, 19, 20])));
        }
        // The flaws that the guest is told of: a fixed list, or the host's less the newer bits.
        let flaws = match self {
            Self::T2S => Some(Bits { clear: !0, set: mask(&[2, 3, 6, 10, 11, 17, 19, 26, 27]) }),
            Self::T2CL => Some(Bits {
                clear: !(0x1ff | 0b111 << 13 | mask(&[17, 19, 24, 26, 27, 28])),
                set: 0,
            }),
            _ => None,
        };
        Some(CpuConfig {
            hidden: hides.join(" ").parse().expect("the templates name known features"),
            cpuid,
            msrs: flaws.map(|bits| (ARCH_CAPABILITIES, bits)).into_iter().collect(),
            ..CpuConfig::default()
        })
    }

    /// The one that a machine was booted with.
    pub(super) fn behind(config: &CpuConfig) -> Self {
        let mut all = [Self::C3, Self::T2, Self::T2S, Self::T2CL, Self::T2A].into_iter();
        all.find(|template| template.config().as_ref() == Some(config)).unwrap_or_default()
    }
}

fn mask(bits: &[u32]) -> u64 {
    bits.iter().map(|bit| 1 << bit).sum()
}

#[cfg(test)]
mod tests {
    use super::Template::{self, C3, T2, T2A, T2CL, T2S};

    #[test]
    fn each_is_known_by_what_it_does_and_leaves_the_level_of_its_model() {
        let v4: calve_machine::CpuFeatures = "x86-64-v4".parse().unwrap();
        for template in [C3, T2, T2S, T2CL, T2A] {
            let config = template.config().unwrap();
            assert_eq!(Template::behind(&config), template);
            let level = if template == C3 { "x86-64-v2" } else { "x86-64-v3" };
            assert_eq!(v4.difference(config.hidden).level(), Some(level));
        }
    }
}
