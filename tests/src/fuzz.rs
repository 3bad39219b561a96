//! What the fuzzers call. Any text may be refused, and none may panic or hang.

use tenweft::prelude::*;
use tenweft::schedule::Trace;

/// The graph that traces are replayed on.
pub const TRACED: &str = "input a: f16[N, 48], b: f16[48, 40]
    c = a @ b; d = softmax(c); e[I, J] = d[I, J - 1].when(J > 0, 0.0) where J in 40; f = argmax(c, 0); output e, f";

const TARGETS: [&str; 3] = ["cpu:avx2", "cuda:sm_90", "vulkan"];

/// Takes a program as far as the source for one of the targets.
pub fn program(text: &str) -> Result<String> {
    let (graph, target) = (Program::parse(text)?.graph()?, TARGETS[text.len() % TARGETS.len()].parse()?);
    Ok(lower(&schedule::auto(graph.outputs(), &target)?, graph.inputs(), &target)?.source())
}

/// Takes a trace as far as the source for the first target that accepts it.
pub fn trace(text: &str) -> Result<String> {
    let (trace, graph) = (text.parse::<Trace>()?, Program::parse(TRACED)?.graph()?);
    let schedule = Schedule::replay(graph.outputs(), &trace)?;
    let source = |target: &str| Ok(lower(&schedule, graph.inputs(), &target.parse()?)?.source());
    source(TARGETS[0]).or_else(|_: Error| source(TARGETS[1]))
}

/// Valid traces to start from.
pub fn traces() -> Result<Vec<String>> {
    let (graph, mut traces) = (Program::parse(TRACED)?.graph()?, Vec::new());
    for target in &TARGETS[..2] {
        for rule in [schedule::injective, schedule::reduce, schedule::gemm, schedule::auto] {
            let schedule: Schedule = rule(graph.outputs(), &target.parse()?)?;
            traces.push(schedule.trace().to_string());
        }
    }
    Ok(traces)
}
