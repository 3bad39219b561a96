//! The kinds of CPU.

/// A CPU's vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum InstructionSet {
    /// Whatever the C compiler makes of 128-bit vectors.
    Portable,
    Neon,
    Avx2,
    Avx512,
}

impl InstructionSet {
    pub(super) const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The name that follows `cpu:` in a target.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// By its own name, or that of the x86-64 level that has it.
    pub(super) fn named(name: &str) -> Option<Self> {
        match name {
            "x86-64" | "x86-64-v1" | "x86-64-v2" => Some(Self::Portable),
            "x86-64-v3" => Some(Self::Avx2),
            "x86-64-v4" => Some(Self::Avx512),
            "native" => Some(Self::native()),
            _ => Self::ALL.into_iter().find(|set| set.name() == name),
        }
    }

    /// The widest that this machine runs.
    pub(super) fn native() -> Self {
        Self::ALL.into_iter().find(|set| set.is_present()).unwrap_or(Self::Portable)
    }

    /// Whether this machine runs it.
    pub fn is_present(self) -> bool {
        match self {
            Self::Portable => true,
            Self::Neon => cfg!(target_arch = "aarch64"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_present()
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512 => false,
        }
    }
}
