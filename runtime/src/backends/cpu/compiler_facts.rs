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

    /// Whether the compiler's libraries load on this `system` and `architecture`, named as in `std::env::consts`.
    pub fn suits(&self, system: &str, architecture: &str) -> bool {
        let is_for_system = match system {
            "windows" => self.platform.is_windows(),
            "macos" => self.platform == Platform::Apple,
            _ => self.platform == Platform::Elf,
        };
        is_for_system && self.architecture == Some(architecture)
    }
}

#[cfg(test)]
mod tests {
    use super::CompilerFacts;

    fn with_macros(names: &[&str]) -> CompilerFacts {
        CompilerFacts::from_macros(&names.iter().map(|name| format!("#define {name} 1\n")).collect::<String>())
    }

    #[test]
    fn windows_refuses_cygwins_gcc_and_one_for_32_bits() {
        assert!(with_macros(&["__MINGW32__", "_WIN32", "__x86_64__"]).suits("windows", "x86_64"));
        assert!(with_macros(&["_WIN32", "__x86_64__"]).suits("windows", "x86_64"));
        assert!(!with_macros(&["__CYGWIN__", "__x86_64__"]).suits("windows", "x86_64"));
        assert!(!with_macros(&["__MINGW32__", "_WIN32", "__i386__"]).suits("windows", "x86_64"));
    }

    #[test]
    fn a_mac_refuses_the_stub_that_stands_for_absent_tools() {
        assert!(with_macros(&["__APPLE__", "__aarch64__"]).suits("macos", "aarch64"));
        assert!(!with_macros(&[]).suits("macos", "aarch64"));
    }
}
