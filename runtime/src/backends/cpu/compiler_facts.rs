//! What a C compiler says of itself, through the macros that it defines.

use crate::os::Platform;

/// The macros that tell an architecture, and its name in `std::env::consts::ARCH`.
const ARCHITECTURES: [(&str, &str); 2] = [("__x86_64__", "x86_64"), ("__aarch64__", "aarch64")];

#[derive(Clone, Copy, Debug)]
pub(super) struct CompilerFacts {
    pub platform: Platform,
    /// `None` for one that kernels have no instructions for.
    pub architecture: Option<&'static str>,
    /// The major version, if the compiler is gcc.
    pub gcc_version: Option<u32>,
}

impl CompilerFacts {
    /// These have a compiler print its macros, if its input is empty.
    pub const FLAGS: [&str; 5] = ["-dM", "-E", "-x", "c", "-"];

    pub fn from_macros(printed: &str) -> Self {
        let value = |name: &str| {
            printed.lines().find_map(|line| line.strip_prefix("#define ")?.strip_prefix(name)?.strip_prefix(' '))
        };
        let is_defined = |name: &str| value(name).is_some();
        let platform = if is_defined("__MINGW32__") {
            Platform::MinGw
        } else if is_defined("_WIN32") {
            Platform::Msvc
        } else if is_defined("__APPLE__") {
            Platform::Apple
        } else {
            Platform::Elf
        };
        // clang claims to be gcc 4.
        let gcc_version = value("__GNUC__").filter(|_| !is_defined("__clang__"));
        Self {
            platform,
            architecture: ARCHITECTURES
                .iter()
                .find(|(name, _)| is_defined(name))
                .map(|(_, architecture)| *architecture),
            gcc_version: gcc_version.and_then(|version| version.trim().parse().ok()),
        }
    }
}
