//! A CPU's instructions, as a set of features.
//!
//! Code that depends on an instruction asks whether the set [`has`](InstructionSet::has) its feature. The names that follow
//! `cpu:` in a target stand for usual sets. Exported modules and tuning records hold those names, so a released name must keep
//! its meaning.
//!
//! Each named set has a *twin*, whose name ends in `-plain`. A twin gets the same schedules, but its source has plain C in place of
//! every instruction. So any machine can test them all.
//!
//! A new feature needs a variant of [`CpuFeature`], a place in `CpuFeature::ALL`, an arm in each of that type's methods, and a row
//! in `NAMED_SETS` for a set that has it.

/// An extension that a CPU may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CpuFeature {
    /// 32 vector registers of 512 bits, with masks.
    Avx512F,
    /// AVX-512 operations on elements of 32 and 64 bits, beyond those of the foundation.
    Avx512Dq,
    /// AVX-512 operations on elements of 8 and 16 bits.
    Avx512Bw,
    /// AVX-512 operations on vectors of 128 and 256 bits.
    Avx512Vl,
    /// 16 vector registers of 256 bits, for integers as well as floats.
    Avx2,
    /// Fused multiply-adds on x86.
    Fma,
    /// Conversions between `f16` and `f32` on x86.
    F16c,
    /// AArch64's 32 vector registers of 128 bits.
    Neon,
    /// Sums of products of bytes and of `i16`, in AVX2's vectors.
    AvxVnni,
    /// The same in AVX-512's vectors.
    Avx512Vnni,
    /// Sums of products of `bf16`.
    Avx512Bf16,
    /// Products of tiles of bytes and of `bf16`. A kernel asks the system for them, and uses vectors if it is refused.
    Amx,
    /// Sums of products of bytes on AArch64.
    NeonDot,
}

use CpuFeature::*;

impl CpuFeature {
    const ALL: [Self; 13] =
        [Avx512F, Avx512Dq, Avx512Bw, Avx512Vl, Avx2, Fma, F16c, Neon, AvxVnni, Avx512Vnni, Avx512Bf16, Amx, NeonDot];

    /// The architecture that has the feature, as `std::env::consts::ARCH` names it.
    fn architecture(self) -> &'static str {
        match self {
            Avx512F | Avx512Dq | Avx512Bw | Avx512Vl | Avx2 | Fma | F16c => "x86_64",
            AvxVnni | Avx512Vnni | Avx512Bf16 | Amx => "x86_64",
            Neon | NeonDot => "aarch64",
        }
    }

    /// The flag that lets gcc and clang use the feature, unless they use it anyway or only see it in inline assembly.
    pub fn compiler_flag(self) -> Option<&'static str> {
        match self {
            Avx512F => Some("-mavx512f"),
            Avx512Dq => Some("-mavx512dq"),
            Avx512Bw => Some("-mavx512bw"),
            Avx512Vl => Some("-mavx512vl"),
            Avx2 => Some("-mavx2"),
            Fma => Some("-mfma"),
            F16c => Some("-mf16c"),
            Neon | AvxVnni | Avx512Vnni | Avx512Bf16 | Amx | NeonDot => None,
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn is_present(self) -> bool {
        let extended = || raw_cpuid::CpuId::new().get_extended_feature_info();
        match self {
            Avx512F => is_x86_feature_detected!("avx512f"),
            Avx512Dq => is_x86_feature_detected!("avx512dq"),
            Avx512Bw => is_x86_feature_detected!("avx512bw"),
            Avx512Vl => is_x86_feature_detected!("avx512vl"),
            Avx2 => is_x86_feature_detected!("avx2"),
            Fma => is_x86_feature_detected!("fma"),
            F16c => is_x86_feature_detected!("f16c"),
            Avx512Vnni => is_x86_feature_detected!("avx512vnni"),
            Avx512Bf16 => is_x86_feature_detected!("avx512bf16"),
            // Stable Rust does not detect these two.
            AvxVnni => extended().is_some_and(|features| features.has_avx_vnni()),
            Amx => extended().is_some_and(|features| features.has_amx_bf16() && features.has_amx_int8()),
            Neon | NeonDot => false,
        }
    }

    #[cfg(target_arch = "aarch64")]
    fn is_present(self) -> bool {
        self == Neon || (self == NeonDot && std::arch::is_aarch64_feature_detected!("dotprod"))
    }

    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    fn is_present(self) -> bool {
        false
    }
}

/// The features of a CPU that generated code may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct InstructionSet {
    /// One bit for each [`CpuFeature`].
    bits: u32,
    /// Whether this is the twin, whose source uses none of the features.
    is_plain: bool,
}

/// The end of a twin's name.
const PLAIN_SUFFIX: &str = "-plain";

/// A set of features that targets can name.
struct NamedSet {
    /// The name that follows `cpu:` when a target is printed.
    name: &'static str,
    /// The x86-64 levels that parse to this set too.
    levels: &'static [&'static str],
    set: InstructionSet,
}

/// Each set comes before those that it contains, so the first that a machine runs is the best.
const NAMED_SETS: [NamedSet; 9] = [
    NamedSet { name: "amx", levels: &[], set: InstructionSet::AVX512.with(&[Avx512Vnni, Avx512Bf16, Amx]) },
    NamedSet { name: "avx512-bf16", levels: &[], set: InstructionSet::AVX512.with(&[Avx512Vnni, Avx512Bf16]) },
    NamedSet { name: "avx512-vnni", levels: &[], set: InstructionSet::AVX512.with(&[Avx512Vnni]) },
    NamedSet { name: "avx512", levels: &["x86-64-v4"], set: InstructionSet::AVX512 },
    NamedSet { name: "avx-vnni", levels: &[], set: InstructionSet::AVX2.with(&[AvxVnni]) },
    NamedSet { name: "avx2", levels: &["x86-64-v3"], set: InstructionSet::AVX2 },
    NamedSet { name: "neon-dot", levels: &[], set: InstructionSet::of(&[Neon, NeonDot]) },
    NamedSet { name: "neon", levels: &[], set: InstructionSet::of(&[Neon]) },
    NamedSet { name: "portable", levels: &["x86-64", "x86-64-v1", "x86-64-v2"], set: InstructionSet::PORTABLE },
];

impl InstructionSet {
    /// No features: whatever the C compiler makes of 128-bit vectors.
    pub(super) const PORTABLE: Self = Self::of(&[]);
    const AVX2: Self = Self::of(&[Avx2, Fma, F16c]);
    const AVX512: Self = Self::AVX2.with(&[Avx512F, Avx512Dq, Avx512Bw, Avx512Vl]);

    const fn of(features: &[CpuFeature]) -> Self {
        let mut bits = 0;
        let mut position = 0;
        while position < features.len() {
            bits |= 1 << features[position] as u32;
            position += 1;
        }
        Self { bits, is_plain: false }
    }

    const fn with(self, features: &[CpuFeature]) -> Self {
        Self { bits: self.bits | Self::of(features).bits, ..self }
    }

    fn without(self, features: &[CpuFeature]) -> Self {
        Self { bits: self.bits & !Self::of(features).bits, ..self }
    }

    /// The set without the features that only multiply narrow numbers.
    pub fn without_dots(self) -> Self {
        self.without(&[AvxVnni, Avx512Vnni, Avx512Bf16, Amx, NeonDot])
    }

    /// The features that generated source may use. A twin has none.
    pub fn in_source(self) -> Self {
        if self.is_plain { Self::PORTABLE } else { self }
    }

    /// The features without which generated source cannot run.
    pub fn needed(self) -> Self {
        self.in_source().without(&[Amx])
    }

    /// Whether schedules may count on `feature`.
    pub fn has(self, feature: CpuFeature) -> bool {
        self.bits & Self::of(&[feature]).bits != 0
    }

    /// Every feature in the set.
    pub fn features(self) -> impl Iterator<Item = CpuFeature> {
        CpuFeature::ALL.into_iter().filter(move |&feature| self.has(feature))
    }

    /// The architecture that the features belong to, as `std::env::consts::ARCH` names it. `None` if any will do.
    pub fn architecture(self) -> Option<&'static str> {
        self.in_source().features().next().map(CpuFeature::architecture)
    }

    /// Whether this machine has all of the features.
    pub fn is_present(self) -> bool {
        self.in_source().features().all(CpuFeature::is_present)
    }

    /// The name that follows `cpu:` in a target.
    pub fn name(self) -> String {
        let named =
            NAMED_SETS.iter().find(|named| named.set.bits == self.bits).expect("every set comes from `NAMED_SETS`");
        format!("{}{}", named.name, if self.is_plain { PLAIN_SUFFIX } else { "" })
    }

    /// The names of all sets, best first.
    pub(super) fn names() -> impl Iterator<Item = &'static str> {
        NAMED_SETS.iter().map(|named| named.name)
    }

    /// The set with this name or this x86-64 level. `native` is this machine's.
    pub(super) fn named(name: &str) -> Option<Self> {
        if name == "native" {
            return Some(Self::native());
        }
        let (name, is_plain) = name.strip_suffix(PLAIN_SUFFIX).map_or((name, false), |name| (name, true));
        let named = NAMED_SETS.iter().find(|named| named.name == name || named.levels.contains(&name))?;
        Some(Self { is_plain, ..named.set })
    }

    /// The best named set that this machine runs.
    pub(super) fn native() -> Self {
        NAMED_SETS.iter().map(|named| named.set).find(|set| set.is_present()).unwrap_or(Self::PORTABLE)
    }

    pub(super) fn vector_bytes(self) -> usize {
        if self.has(Avx512F) {
            64
        } else if self.has(Avx2) {
            32
        } else {
            16
        }
    }

    pub(super) fn vector_registers(self) -> usize {
        if self.has(Avx512F) || self.has(Neon) { 32 } else { 16 }
    }
}

impl std::fmt::Debug for InstructionSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Target;

    #[test]
    fn released_names_keep_their_meaning() {
        let cases = [
            ("cpu:x86-64-v4", "cpu:avx512", 64, 32, Some("x86_64")),
            ("cpu:x86-64-v3", "cpu:avx2", 32, 16, Some("x86_64")),
            ("llvm:neon", "cpu:neon", 16, 32, Some("aarch64")),
            ("cpu:x86-64-v2", "cpu:portable", 16, 16, None),
        ];
        for (alias, name, vector_bytes, registers, architecture) in cases {
            let target: Target = alias.parse().unwrap();
            assert_eq!(target.to_string(), name);
            assert_eq!(target, name.parse().unwrap());
            assert_eq!((target.vector_bytes(), target.vector_registers()), (vector_bytes, registers));
            assert_eq!(target.instructions().architecture(), architecture);
        }
    }

    #[test]
    fn a_set_comes_before_those_that_it_contains_and_lists_all_its_features() {
        for (position, named) in NAMED_SETS.iter().enumerate() {
            assert_eq!(named.set.features().count(), named.set.bits.count_ones() as usize);
            for earlier in &NAMED_SETS[..position] {
                assert!(!earlier.set.features().all(|feature| named.set.has(feature)), "{}", named.name);
            }
        }
        assert!(InstructionSet::native().is_present());
    }
}
