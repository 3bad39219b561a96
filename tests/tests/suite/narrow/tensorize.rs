//! A user's schedule reaches a CPU's dots through `tensorize`.

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_tests::Problem;

use super::{devices, with_extreme_integers};

fn product(a: &str, b: &str, depth: usize) -> Problem {
    let sum = if a == "bf16" { "f32" } else { "i32" };
    let text = format!(
        "input a: {a}[37, {depth}], b: {b}[{depth}, 45]; y[I, J] += cast(a[I, K], {sum}) * cast(b[K, J], {sum})"
    );
    with_extreme_integers(&text, &[])
}

/// Tiles of `y`, with a cache that puts `b` into words of so many `parts`.
fn tensorized(problem: &Problem, [rows, columns, depth]: [usize; 3], parts: usize) -> Result<Schedule> {
    let (b, y) = (&problem.graph.inputs()[1], &problem.graph.outputs()[0]);
    let mut schedule = Schedule::new([y])?;
    let [i, j, k] = schedule.loops(y)?;
    let (io, ii) = schedule.split(i, rows)?;
    let (jo, ji) = schedule.split(j, columns)?;
    let (ko, ki) = schedule.split(k, depth)?;
    schedule.reorder([jo, io, ko, ii, ji, ki])?;
    let words = schedule.cache_read(y, b, Scope::Local, jo)?;
    let [line, column] = schedule.loops(&words)?;
    let (word, part) = schedule.split(line, parts)?;
    schedule.reorder([word, column, part])?;
    if rows > 1 {
        schedule.cache_write(y, Scope::Local, io)?;
    }
    schedule.tensorize(ii)?;
    Ok(schedule)
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn every_pair_of_dtypes_runs_on_every_cpu() {
    let mut devices = devices(&super::SETS);
    devices.push(Device::open("cpu:portable").unwrap());
    let cases = [
        ("bf16", "bf16", [32, 32, 64], 2),
        ("u8", "i8", [20, 41, 128], 4),
        ("i8", "u8", [16, 16, 64], 4),
        ("i8", "i8", [1, 8, 4], 4),
        ("i16", "i16", [6, 16, 32], 2),
    ];
    cases.par_iter().for_each(|&(a, b, tile, parts)| {
        let problem = product(a, b, 148);
        let schedule = tensorized(&problem, tile, parts).unwrap();
        for device in &devices {
            assert_eq!(problem.fault(&schedule, device, 1e-5), None, "{a} by {b} on {device}");
        }
    });
}

#[test]
fn what_does_not_lie_in_words_is_refused() -> Result<()> {
    let target: Target = "cpu:amx".parse()?;
    let refusal = |problem: &Problem, tile: [usize; 3], parts: usize| {
        let lowered =
            tensorized(problem, tile, parts).and_then(|schedule| lower(&schedule, problem.graph.inputs(), &target));
        lowered.unwrap_err().to_string()
    };
    assert!(refusal(&product("u8", "i8", 148), [16, 16, 64], 2).contains("do not suit a CPU's instructions"));
    assert!(refusal(&product("u8", "i8", 150), [16, 16, 64], 4).contains("do not suit a CPU's instructions"));
    assert!(refusal(&product("u8", "u8", 148), [16, 16, 64], 4).contains("do not suit a CPU's instructions"));
    assert!(refusal(&product("u8", "i8", 8192), [16, 16, 8192], 4).contains("more than 4096 iterations"));
    Ok(())
}
