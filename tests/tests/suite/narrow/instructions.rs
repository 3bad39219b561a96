//! Tests the source that has the real instructions. It is assembled on any machine, and NEON's runs under qemu.

use std::fs;
use std::path::Path;
use std::process::Command;

use tenweft::prelude::*;
use tenweft_tests::{Problem, in_own_process, is_required, report};

use super::{checked_source, with_extreme_integers};

/// Products that between them take every dot of a target.
fn products() -> Problem {
    let text = "input a: u8[20, 64], b: i8[64, 32], c: i16[20, 64], h: bf16[32, 32]; param q: u8[32, 64]
        p = matmul(a, b, out_dtype=i32); r = matmul(c, b, out_dtype=i32); s = dense(a, q & 15, out_dtype=i32); t = h @ h
        output p, r, s, t";
    with_extreme_integers(text, &[])
}

fn can_run(tool: &str) -> bool {
    let is_here = Command::new(tool).arg("--version").output().is_ok();
    if !is_here {
        assert!(!is_required(tool), "{tool} is required, and absent");
        report(&format!("narrow numbers: skipped what needs {tool}"));
    }
    is_here
}

#[track_caller]
fn succeed(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[test]
#[cfg(target_arch = "x86_64")]
fn both_compilers_assemble_the_instructions_of_x86() -> Result<()> {
    let problem = products();
    let folder = tempfile::tempdir().unwrap();
    for (name, instructions) in [
        ("cpu:avx2", &["vpmaddwd", "vpmaddubsw"][..]),
        ("cpu:avx-vnni", &["vex%} vpdpbusd", "vex%} vpdpwssd"]),
        ("cpu:amx", &["tdpbf16ps", "tdpbusd", "vdpbf16ps", "vpdpbusd", "vpdpwssd"]),
    ] {
        let target: Target = name.parse()?;
        let unit = lower(&schedule::auto(problem.graph.outputs(), &target)?, problem.graph.inputs(), &target)?.unit();
        assert!(instructions.iter().all(|instruction| unit.source.contains(instruction)), "{name}");
        fs::write(folder.path().join("kernels.c"), &unit.source).unwrap();
        for compiler in ["cc", "clang"].into_iter().filter(|compiler| can_run(compiler)) {
            succeed(Command::new(compiler).current_dir(&folder).args(&unit.flags).args(["-c", "kernels.c"]));
            let as_if_old = ["-DKNOWS_AMX_AND_AVX_VNNI=0", "-S", "-o-", "kernels.c"];
            let assembly = succeed(Command::new(compiler).current_dir(&folder).args(&unit.flags).args(as_if_old));
            let assembly = String::from_utf8(assembly).unwrap();
            assert!(["tmm", "tilecfg", "{vex}"].iter().all(|later| !assembly.contains(later)), "{name} by {compiler}");
        }
    }
    Ok(())
}

#[test]
fn a_kernel_that_is_refused_its_tiles_uses_vectors() -> Result<()> {
    // The twin traps if a tile is touched although tiles are refused.
    in_own_process(
        "narrow::instructions::a_kernel_that_is_refused_its_tiles_uses_vectors",
        &[("CC", "cc -DTILES_ARE_REFUSED")],
        || {
            assert!(checked_source(&products(), &Device::open("cpu:amx-plain")?, 1e-2).contains("by_tiles_u8i8"));
            Ok(())
        },
    )
}

#[test]
fn an_export_asks_only_for_the_instructions_that_it_needs() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let plain = Problem::new("input a: f32[32, 32]; y = a @ a", &[]);
    for (problem, needed) in
        [(plain, "cpu:avx512"), (products(), "cpu:avx512-bf16")].into_iter().filter(|_| cfg!(target_arch = "x86_64"))
    {
        let target: Target = "cpu:amx".parse()?;
        lower(&schedule::auto(problem.graph.outputs(), &target)?, problem.graph.inputs(), &target)?
            .export(folder.path().join("model"))?;
        let header = fs::read_to_string(folder.path().join("model.h")).unwrap();
        assert!(header.split([' ', ',', '.', '\n']).any(|word| word == needed), "{header}");
    }
    Ok(())
}

#[test]
fn neon_multiplies_bytes_under_qemu() -> Result<()> {
    const COMPILER: &str = "aarch64-linux-gnu-gcc";
    if !can_run(COMPILER) || !can_run("qemu-aarch64") {
        return Ok(());
    }
    in_own_process("narrow::instructions::neon_multiplies_bytes_under_qemu", &[("CC", COMPILER)], || {
        let graph = Program::parse("input a: u8[20, 70], b: i8[70, 33]; y = matmul(a, b, out_dtype=i32)")?.graph()?;
        let target: Target = "cpu:neon-dot".parse()?;
        let lowered = lower(&schedule::auto(graph.outputs(), &target)?, graph.inputs(), &target)?;
        assert!(lowered.source().contains("sdot"));
        let folder = tempfile::tempdir().unwrap();
        lowered.export(folder.path().join("product"))?;

        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/narrow/bytes.c");
        succeed(Command::new(COMPILER).current_dir(&folder).arg(source).args([
            "-I.",
            "-L.",
            "-lproduct",
            "-Wl,-rpath,$ORIGIN",
        ]));
        let printed_on = |cpu: &str| {
            let mut emulator = Command::new("qemu-aarch64");
            String::from_utf8(succeed(
                emulator.args(["-L", "/usr/aarch64-linux-gnu", "-cpu", cpu]).arg(folder.path().join("a.out")),
            ))
            .unwrap()
        };
        assert_eq!(printed_on("max"), "0 of 660 are wrong\n");
        assert!(printed_on("cortex-a53").contains("this CPU cannot run cpu:neon-dot"));
        Ok(())
    })
}
