//! The source of all of a library but its interface and a CPU's kernels.
//!
//! The files of `support/` are joined here, in an order in which each uses only those before it. The first is the system's, and
//! includes the C library's headers.

use std::path::Path;

use tenweft_abi::Target;
use tenweft_runtime::Platform;
use tenweft_runtime::package::{self, Package, Span};

use crate::c_text::literal;
use crate::tables;

/// The part of an ELF file that holds the package.
pub(crate) const PACKAGE_SECTION: &str = ".tenweft";

/// `embedding` is what [`embed`] gives, and `values` the part of the package that holds values.
pub(crate) fn print(
    package: &Package<'_>,
    embedding: &str,
    values: &Span,
    target: &Target,
    platform: Platform,
) -> String {
    let tables = tables::print(package, values, target);
    let mut parts = vec![
        if platform.is_windows() { include_str!("support/windows.h") } else { include_str!("support/unix.h") },
        embedding,
        include_str!("support/dlpack.h"),
        include_str!("support/entry.h"),
        include_str!("support/errors.h"),
        include_str!("support/plan.h"),
        &tables,
    ];
    if target.is_gpu() {
        parts.push(include_str!("support/cuda.h"));
    } else {
        parts.extend([
            include_str!("support/cores.h"),
            include_str!("support/threads.h"),
            include_str!("support/cpu.h"),
        ]);
    }
    parts.extend([
        include_str!("support/arguments.h"),
        include_str!("support/walker.h"),
        include_str!("support/module.h"),
    ]);
    parts.join("\n")
}

/// Has the assembler copy the package's file into the library `name`, and declares the result as the array `package`.
pub(crate) fn embed(name: &str, package_path: &Path, platform: Platform) -> String {
    let symbol = format!("tenweft_package_of_{name}");
    let (opening, closing) = match platform {
        Platform::Elf => (format!(".pushsection {PACKAGE_SECTION}, \"a\"\n.hidden {symbol}"), ".popsection"),
        Platform::Apple => (format!(".section __TEXT,__const\n.private_extern {symbol}"), ".text"),
        Platform::MinGw | Platform::Msvc => (".section .rdata, \"dr\"".to_owned(), ".text"),
    };
    // An assembler on Windows does not read a path as UTF-8, so it is told the folder by a flag.
    let path =
        if platform.is_windows() { package_path.file_name().unwrap_or_default() } else { package_path.as_os_str() };
    // The path is a string for the assembler, inside a string for C.
    let path = literal(path.as_encoded_bytes());
    let alignment = package::ALIGNMENT;
    let assembly =
        literal(format!("{opening}\n.balign {alignment}\n.globl {symbol}\n{symbol}: .incbin {path}\n{closing}"));
    format!(
        "__asm__({assembly});\n__attribute__((visibility(\"hidden\"))) extern const char package[] __asm__(\"{symbol}\");"
    )
}
