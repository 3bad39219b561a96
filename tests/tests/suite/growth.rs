//! A process that builds and calls for a long time keeps its size.

use std::fs;

use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu, in_own_process, setting, status_bytes};

/// Gives the KiB of resident data, and the numbers of mappings, open files and threads.
fn holdings() -> [usize; 4] {
    let [files, threads] = ["fd", "task"].map(|name| fs::read_dir(format!("/proc/self/{name}")).unwrap().count());
    [status_bytes("RssAnon") >> 10, fs::read_to_string("/proc/self/maps").unwrap().lines().count(), files, threads]
}

/// The first tenth of the rounds may fill the allocator's pools. After that, a leak of 16 bytes in
/// each of 10,000 rounds would show.
fn assert_keeps_its_size(rounds: usize, mut round: impl FnMut(usize) -> Result<()>) -> Result<()> {
    for number in 0..rounds / 10 {
        round(number)?;
    }
    let before = holdings();
    for number in rounds / 10..rounds {
        round(number)?;
    }
    let after = holdings();
    assert!((0..4).all(|at| after[at] <= before[at] + [128, 0, 0, 0][at]), "from {before:?} to {after:?}");
    Ok(())
}

/// Each module is loaded and dropped. With `DISTINCT=10000`, each module is compiled too.
#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn ten_thousand_builds() -> Result<()> {
    in_own_process("growth::ten_thousand_builds", &[], || {
        let distinct = setting("DISTINCT", 5);
        let cpu = cpu();
        let two = cpu.upload(&ndarray::arr1(&[2_i64]))?;
        assert_keeps_its_size(10_000, |round| {
            let number = (round % distinct) as i64;
            let graph =
                Program::parse(&format!("input x: i64[N{number}]; param w: i64[1]; y = x * w + {number}"))?.graph()?;
            let module = compile(graph.inputs(), graph.outputs(), &cpu)?.bind([("w", &two)])?;
            assert_eq!(module.run([&two])?[0].item::<i64>()?, 4 + number);
            Ok(())
        })
    })
}

/// The calls have sizes that change, temporary arrays, and tasks for several threads. Some of the calls fail.
#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_million_calls() -> Result<()> {
    in_own_process("growth::a_million_calls", &[], || {
        let text = "input x: f32[N, 8], picks: i32[1]; y = sum(take(cumsum(x, 1), picks, 0)) + sum(exp(x))";
        let problem = Problem::new(text, &[("N", 1)]);
        let cpu = cpu();
        let module = problem.module(&problem.auto(&cpu), &cpu);
        let picks = cpu.zeros(1, DType::I32)?;
        let [empty, short, long] = [0, 2, 20_000].map(|rows| cpu.zeros((rows, 8), DType::F32).unwrap());
        let mut outputs = module.run([&short, &picks])?;
        assert_keeps_its_size(1_000_000, |round| {
            match round % 1000 {
                0 => assert_eq!(module.run([&long, &picks])?[0].item::<f32>()?, 160_000.0),
                1..20 => assert!(module.run([&empty, &picks]).is_err()),
                20..100 => assert_eq!(module.run([&short, &picks])?[0].item::<f32>()?, 16.0),
                _ => module.run_into([&short, &picks], &mut outputs)?,
            }
            Ok(())
        })
    })
}
