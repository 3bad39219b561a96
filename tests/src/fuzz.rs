//! The functions that the fuzzers call. They may refuse any text, but must never panic or hang.

use tenweft::prelude::*;
use tenweft::schedule::Trace;

/// The graph that traces are replayed on.
pub const TRACED: &str = "input a: f16[N, 48], b: f16[48, 40]
    c = a @ b; d = softmax(c); e[I, J] = d[I, J - 1].when(J > 0, 0.0) where J in 40; f = argmax(c, 0); output e, f";

const TARGETS: [&str; 3] = ["cpu:avx2", "cuda:sm_90", "vulkan"];

/// Takes a program as far as its source. The text's length picks the target, so that a fuzzer reaches every target.
pub fn program(text: &str) -> Result<String> {
    let graph = Program::parse(text)?.graph()?;
    let target = TARGETS[text.len() % TARGETS.len()].parse()?;
    let schedule = schedule::auto(graph.outputs(), &target)?;
    Ok(lower(&schedule, graph.inputs(), &target)?.source())
}

/// Takes a trace as far as its source for the CPU, or for CUDA if the CPU refuses the trace.
pub fn trace(text: &str) -> Result<String> {
    let trace: Trace = text.parse()?;
    let graph = Program::parse(TRACED)?.graph()?;
    let schedule = Schedule::replay(graph.outputs(), &trace)?;
    let source_for = |target: &str| Ok(lower(&schedule, graph.inputs(), &target.parse()?)?.source());
    source_for(TARGETS[0]).or_else(|_: Error| source_for(TARGETS[1]))
}

/// Valid traces for a fuzzer to start from: what each default rule does for the CPU and for CUDA.
pub fn traces() -> Result<Vec<String>> {
    let graph = Program::parse(TRACED)?.graph()?;
    let mut traces = Vec::new();
    for target in &TARGETS[..2] {
        for rule in [schedule::injective, schedule::reduce, schedule::gemm, schedule::auto] {
            let schedule: Schedule = rule(graph.outputs(), &target.parse()?)?;
            traces.push(schedule.trace().to_string());
        }
    }
    Ok(traces)
}
