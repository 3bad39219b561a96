//! How each system names its libraries, and what its C compilers must be told. A cross-compiler has another than this machine's.

/// The source that goes before every unit's on Windows.
pub(crate) const WINDOWS_PRELUDE: &str = include_str!("windows_math.h");

/// A format of libraries, with the conventions of the compilers that make it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// Linux, and other systems with ELF files.
    Elf,
    /// macOS.
    Apple,
    /// Windows, with MinGW's gcc or a clang that works like it.
    MinGw,
    /// Windows, with a clang that uses Microsoft's C library and linker.
    Msvc,
}

impl Platform {
    /// The file of the shared library `name`.
    pub fn shared_library(self, name: &str) -> String {
        match self {
            Self::Elf => format!("lib{name}.so"),
            Self::Apple => format!("lib{name}.dylib"),
            Self::MinGw | Self::Msvc => format!("{name}.dll"),
        }
    }

    /// The file of the static library `name`.
    pub fn static_library(self, name: &str) -> String {
        if self == Self::Msvc { format!("{name}.lib") } else { format!("lib{name}.a") }
    }

    /// The file that a program is linked with in place of the shared library, if there is one. These are Rust's names too.
    pub fn import_library(self, name: &str) -> Option<String> {
        match self {
            Self::Elf | Self::Apple => None,
            Self::MinGw => Some(format!("lib{name}.dll.a")),
            Self::Msvc => Some(format!("{name}.dll.lib")),
        }
    }

    /// Whether this is either of Windows's.
    pub fn is_windows(self) -> bool {
        matches!(self, Self::MinGw | Self::Msvc)
    }

    /// Source that goes before every unit's.
    pub(crate) fn prelude(self) -> &'static str {
        if self.is_windows() { WINDOWS_PRELUDE } else { "" }
    }

    /// The flags for code that goes into a shared library.
    pub(crate) fn compiler_flags(self) -> &'static [&'static str] {
        if self.is_windows() { &[] } else { &["-fPIC"] }
    }

    /// The flags that make a shared library, which follow its source or its objects.
    pub(crate) fn linker_flags(self) -> &'static [&'static str] {
        match self {
            Self::Elf => &["-shared", "-lm"],
            // The loader would not find the compiler's own libraries, so those are linked in.
            Self::MinGw => &["-shared", "-static"],
            Self::Apple | Self::Msvc => &["-shared"],
        }
    }
}
