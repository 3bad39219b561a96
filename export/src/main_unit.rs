//! The source of all of a library but its interface and a CPU's kernels.
//!
//! The files of `support/` include nothing. They are joined here, in an order in which each uses only those before it.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tenweft_abi::Target;
use tenweft_runtime::package::{self, Package, Span};

use crate::c_text::literal;
use crate::tables;

/// The part of the library's file that holds the package.
pub(crate) const PACKAGE_SECTION: &str = ".tenweft";

const SYSTEM_HEADERS: &str =
    "dlfcn pthread sched signal stdarg stdatomic stdbool stddef stdint stdio stdlib string time";

/// `package_path` is the package's file, and `values` the part of the package that holds values.
pub(crate) fn print(package: &Package<'_>, package_path: &Path, values: &Span, target: &Target) -> String {
    let includes: String = SYSTEM_HEADERS.split(' ').map(|header| format!("#include <{header}.h>\n")).collect();
    let opening = format!("#define _GNU_SOURCE\n{includes}{}", embed(package_path));
    let tables = tables::print(package, values, target);
    let mut parts = vec![
        &opening,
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

/// A statement that has the assembler copy the package's file into the library, as the symbol `tenweft_package`.
fn embed(package_path: &Path) -> String {
    // The path is a string for the assembler, inside a string for C.
    let path = literal(package_path.as_os_str().as_bytes());
    let assembly = [
        &format!(".pushsection {PACKAGE_SECTION}, \"a\""),
        &format!(".balign {}", package::ALIGNMENT),
        ".hidden tenweft_package",
        ".globl tenweft_package",
        &format!("tenweft_package: .incbin {path}"),
        ".popsection",
    ];
    format!("__asm__({});", literal(assembly.join("\n")))
}
