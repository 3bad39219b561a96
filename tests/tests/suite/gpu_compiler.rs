//! Tests what NVIDIA's own compiler makes of generated CUDA. The tests need NVRTC and `nvdisasm`, and no GPU.

use std::process::Command;

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_runtime::{Image, Nvrtc};
use tenweft_tests::gpu_workloads::{self, Workload};
use tenweft_tests::{conformance, is_required, models, report};

use crate::gpu_schedules::matmul;

const TARGETS: [&str; 2] = ["cuda:sm_80", "cuda:sm_90"];

fn has_nvrtc() -> bool {
    // The simulator's stand-in does not count.
    let is_present =
        std::env::var_os("GPU_SIM_FOLDER").is_none() && Nvrtc::find(&TARGETS[0].parse().unwrap(), Image::Cubin).is_ok();
    if !is_present {
        assert!(!is_required("nvrtc"), "NVRTC is required, and absent");
        report("NVIDIA's compiler: skipped, since NVRTC is absent");
    }
    is_present
}

/// Gives the cubin and the assembler's report.
fn assemble(schedule: &Schedule, inputs: &[Tensor], target: &Target) -> Result<(Vec<u8>, String)> {
    let mut unit = lower(schedule, inputs, target)?.unit();
    unit.flags.push("--ptxas-options=--verbose".to_owned());
    Nvrtc::find(target, Image::Cubin)?.compile(&unit)
}

fn assemble_auto(graph: &tenweft::Graph, target: &str) -> Result<(Vec<u8>, String)> {
    let target = target.parse()?;
    assemble(&schedule::auto(graph.outputs(), &target)?, graph.inputs(), &target)
}

#[test]
fn it_compiles_every_conformance_case() {
    if has_nvrtc() {
        let graphs = conformance::graphs(&crate::conformance::folder()).unwrap();
        // CI takes the targets in turns. `ALL_TARGETS` makes the test take both targets for each case.
        let is_due = |number: usize, turn: usize| number % 2 == turn || std::env::var_os("ALL_TARGETS").is_some();
        graphs.par_iter().enumerate().for_each(|(number, (name, graph))| {
            for (_, target) in TARGETS.into_iter().enumerate().filter(|(turn, _)| is_due(number, *turn)) {
                assemble_auto(graph, target).unwrap_or_else(|error| panic!("{name} for {target}: {error}"));
            }
        });
        assert!(graphs.len() > 250);
    }
}

#[test]
fn it_compiles_every_function_for_every_dtype() -> Result<()> {
    for dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::Bool && has_nvrtc()) {
        let text = crate::other_compilers::every_operation(*dtype);
        assemble_auto(&Program::parse(&text)?.graph()?, "cuda:sm_75")?;
    }
    Ok(())
}

#[test]
fn it_compiles_a_schedule_that_was_written_by_hand() -> Result<()> {
    if has_nvrtc() {
        let (problem, s) = matmul("f32", [1, 1, 1]);
        let ptx = lower(&s, problem.graph.inputs(), &TARGETS[0].parse()?)?.ptx()?;
        assert!(["bar.sync", "ld.shared", "fma.rn.f32"].iter().all(|instruction| ptx.contains(instruction)), "{ptx}");
    }
    Ok(())
}

fn disassemble(cubin: &[u8]) -> Option<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, cubin).unwrap();
    let output = Command::new("nvdisasm").arg(file.path()).output();
    assert!(output.is_ok() || !is_required("nvrtc"), "nvdisasm is required, and absent");
    output
        .inspect_err(|_| report("disassembly: skipped, since nvdisasm is absent"))
        .ok()
        .map(|output| String::from_utf8(output.stdout).unwrap())
}

/// Whether the assembler's report has kernels, none of which uses the stack, or has had its `wgmma` made to wait.
fn is_clean(log: &str) -> bool {
    let frames: Vec<&str> = log.lines().filter(|line| line.contains("spill")).collect();
    let has_no_stack = |line: &&str| line.contains(" 0 bytes stack frame, 0 bytes spill stores");
    !frames.is_empty() && frames.iter().all(has_no_stack) && !log.contains("Performance Loss")
}

#[test]
fn no_benchmark_spills_on_any_architecture() {
    if !has_nvrtc() {
        return;
    }
    let architectures = ["cuda:sm_80", "cuda:sm_86", "cuda:sm_90", "cuda:sm_120"];
    let mut cases = Vec::new();
    let workloads = gpu_workloads::all();
    for (number, workload) in workloads.iter().enumerate() {
        for (turn, target) in architectures.into_iter().enumerate() {
            // CI takes the architectures in turns, which shift from shape to shape. `ALL_TARGETS` makes it take all four.
            let is_due =
                (number + number / 8) % architectures.len() == turn || std::env::var_os("ALL_TARGETS").is_some();
            let is_wanted = if workload.choice.is_some() { target == "cuda:sm_90" } else { is_due };
            if is_wanted {
                cases.push((workload, target));
            }
        }
    }
    let fault = |&(workload, target): &(&Workload, &str)| {
        let graph = Program::parse(&workload.program).unwrap().graph().unwrap();
        let target = target.parse().unwrap();
        let schedule = match workload.schedule(graph.outputs(), &target) {
            // A product whose depth is split is offered no pipeline.
            Err(error) if error.is_unavailable() && workload.name.starts_with("gemm") => return None,
            schedule => schedule.unwrap(),
        };
        let (_, log) =
            assemble(&schedule, graph.inputs(), &target).unwrap_or_else(|error| panic!("{}: {error}", workload.name));
        (!is_clean(&log)).then(|| format!("{} for {target}:\n{log}", workload.name))
    };
    let faults: Vec<String> = cases.par_iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn kernels_spill_nothing_and_have_the_instructions_that_they_should() {
    let product =
        |dtype: &str, [m, k, n]: [&str; 3]| format!("input a: {dtype}[{m}, {k}], b: {dtype}[{k}, {n}]; y = a @ b");
    // Beside each program is the instruction that its kernel must have on each target.
    let programs = [
        (product("f32", ["4096"; 3]), ["LDGSTS.E.BYPASS.128"; 2]),
        (product("f32", ["1024"; 3]), ["LDS.128"; 2]),
        (product("f32", ["511", "383", "257"]), ["FFMA"; 2]),
        (product("f32", ["M", "K", "N"]), ["FFMA"; 2]),
        (product("bf16", ["4096"; 3]), ["HMMA.16816.F32.BF16", "HGMMA.64x256x16.F32.BF16"]),
        (product("f16", ["M", "K", "N"]), ["HMMA.16816.F32", "HGMMA"]),
        (
            "input a: i8[512, 512]; y = matmul(a, a, transpose_b=true, out_dtype=i32)".to_owned(),
            ["IMMA.16832.S8.S8"; 2],
        ),
        ("input q: bf16[8, 512, 64]; y = attention(q, q, q)".to_owned(), ["LDSM.16.MT88.4"; 2]),
        (models::lltm("64", 784, 128), ["FFMA"; 2]),
        ("input x: f32[1024, 1024]; y = sigmoid(x)".to_owned(), ["STG.E.128"; 2]),
        ("input x: f32[1024, 1024]; y = softmax(x)".to_owned(), ["SHFL.BFLY"; 2]),
    ];
    if !has_nvrtc() {
        return;
    }
    programs.par_iter().for_each(|(text, instructions)| {
        for (target, instruction) in TARGETS.into_iter().zip(instructions) {
            let (cubin, log) = assemble_auto(&Program::parse(text).unwrap().graph().unwrap(), target).unwrap();
            assert!(is_clean(&log), "{target}: {text}\n{log}");
            assert!(
                disassemble(&cubin).is_none_or(|code| code.contains(instruction)),
                "no {instruction} for {target}: {text}"
            );
        }
    });
}
