//! Compiles and links kernels as they would be on macOS and on Windows. `tenweft/tests/command/other_systems/` does so for exports.

use std::fs;
use std::process::Command;

use object::{BinaryFormat, Object, ObjectSegment};
use tenweft::prelude::*;
use tenweft_runtime::{CCompiler, compile_all};
use tenweft_tests::{in_own_process, is_required, models, report};

use crate::other_compilers::{every_operation, lowered};

/// Checks the libraries that the command `compiler` makes for `target`, as they lie in the cache.
fn check_libraries(test: &str, compiler: &str, target: &str, format: BinaryFormat) -> Result<()> {
    let program = compiler.split(' ').next().unwrap();
    if Command::new(program).arg("--help").output().is_err() {
        assert!(!is_required(program), "{program} is required, and absent");
        report(&format!("{test}: skipped without {program}"));
        return Ok(());
    }
    in_own_process(test, &[("CC", compiler)], || {
        let bytes = "input a: i8[40, 64]; param b: i8[48, 64]; y = matmul(a, b, transpose_b=true, out_dtype=i32)";
        let mut programs = Vec::from([DType::F32, DType::F64, DType::F16, DType::I64].map(every_operation));
        programs.extend([models::attention(2, 40, 16), bytes.to_owned()]);
        let mut units = Vec::new();
        for text in &programs {
            units.push(lowered(&Program::parse(text)?.graph()?, &target.parse()?)?.unit());
        }
        for (unit, binary) in units.iter().zip(compile_all(&CCompiler::find_for_any_system()?, &units)?) {
            let cached = fs::read(binary.path.unwrap()).unwrap();
            let library = object::File::parse(&cached[..]).unwrap();
            assert_eq!(library.format(), format);
            let exports = library.exports().unwrap();
            let kernels = exports.iter().filter(|export| String::from_utf8_lossy(export.name()).contains("tenweft_"));
            assert_eq!(kernels.count(), unit.source.matches("\nvoid tenweft_").count());

            let imports = library.imports().unwrap();
            if format == BinaryFormat::Pe {
                assert!(imports.iter().all(|import| matches!(import.library(), b"KERNEL32.dll" | b"msvcrt.dll")));
            } else {
                // The signature is the end of the last segment, and macOS refuses a file that goes on after it.
                let ends = library.segments().map(|segment| segment.file_range()).map(|(start, bytes)| start + bytes);
                assert_eq!(ends.max(), Some(cached.len() as u64));
            }
        }
        Ok(())
    })
}

#[test]
fn kernels_link_for_macos() -> Result<()> {
    let compiler = "zig cc -target aarch64-macos";
    check_libraries("other_systems::kernels_link_for_macos", compiler, "cpu:apple", BinaryFormat::MachO)
}

#[test]
fn kernels_link_for_windows() -> Result<()> {
    check_libraries("other_systems::kernels_link_for_windows", "x86_64-w64-mingw32-gcc", "cpu:avx2", BinaryFormat::Pe)
}
