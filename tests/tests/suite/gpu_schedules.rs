//! GPU schedules: printed as CUDA, compiled by NVRTC if it is here, and run if a GPU is.

use tenweft::prelude::*;
use tenweft_tests::{Problem, report};

use crate::random_schedules::check_random_schedules;

fn target() -> Target {
    "cuda:sm_80".parse().unwrap()
}

fn matmul(dtype: &str, [m, k, n]: [usize; 3]) -> (Problem, Schedule) {
    let text = format!("input a: {dtype}[M, K], b: {dtype}[K, N]; c = cast(a, f32) @ cast(b, f32)");
    let problem = Problem::new(&text, &[("M", m), ("K", k), ("N", n)]);
    let schedule = tiled(&problem.graph.outputs()[0]).unwrap();
    (problem, schedule)
}

/// 64 x 64 tiles for blocks of 16 x 16 threads, through shared tiles of both operands.
fn tiled(c: &Tensor) -> Result<Schedule> {
    let mut s = Schedule::new([c])?;
    let [i, j, k] = s.loops(c)?;
    let (block_y, block_x, i, j) = s.tile(i, j, 64, 64)?;
    let (row, column, thread_y, thread_x) = s.tile(i, j, 16, 16)?;
    let (ko, ki) = s.split(k, 16)?;
    s.reorder([block_y, block_x, thread_y, thread_x, ko, ki, row, column])?;
    for (own, binding) in [
        (block_y, Binding::BlockY),
        (block_x, Binding::BlockX),
        (thread_y, Binding::ThreadY),
        (thread_x, Binding::ThreadX),
    ] {
        s.bind(own, binding)?;
    }
    s.cache_write(c, Scope::Local, thread_x)?;
    s.unroll(row)?;
    s.unroll(column)?;
    for operand in c.stage().inputs.clone() {
        let shared = s.cache_read(c, &operand, Scope::Shared, ko)?;
        let [y, x] = s.loops(&shared)?;
        s.bind(y, Binding::ThreadY)?;
        s.bind(x, Binding::ThreadX)?;
        if !operand.stage().is_given() {
            s.compute_inline(&operand)?;
        }
    }
    Ok(s)
}

#[test]
fn lower_places_two_barriers_around_both_shared_tiles() -> Result<()> {
    let (problem, s) = matmul("f32", [1, 1, 1]);
    let source = lower(&s, problem.graph.inputs(), &target())?.source();
    assert_eq!([source.matches("__shared__").count(), source.matches("__syncthreads()").count()], [2, 2]);
    // Every thread reaches them: nothing around them tests `iii` or `jii`, the loops that are bound to threads.
    let mut around = Vec::new();
    for line in source[source.find("extern").unwrap()..].lines() {
        around.truncate((line.len() - line.trim_start().len()) / 4);
        let diverges = around.iter().any(|heading: &&str| heading.contains("ii_") || heading.contains("else"));
        assert!(!(line.contains("__syncthreads") && diverges), "{around:?}");
        around.push(line);
    }
    Ok(())
}

#[test]
fn a_target_refuses_what_it_lacks() -> Result<()> {
    let x = te::placeholder("x", (te::var("n"), 20_000), DType::F32)?;
    let y = te::compute("y", x.shape(), |[i, j]| x.at((i, j)).exp())?;
    let refusal = |trace: &str, target: &str| -> Result<String> {
        Ok(lower(&Schedule::replay([&y], &trace.parse()?)?, [&x], &target.parse()?).unwrap_err().to_string())
    };
    let refusals = [
        refusal("bind y.i block.x", "cpu:portable")?,
        refusal("bind y.i thread.x", "cuda:sm_80")?,
        refusal("bind y.j thread.x", "cuda:sm_80")?,
        refusal("cache_read y x shared y.i", "cuda:sm_80")?,
        refusal("cache_read y x local y.whole", "cuda:sm_80")?,
    ];
    insta::assert_snapshot!(refusals.join("\n"));
    Ok(())
}
