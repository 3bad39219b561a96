//! Random primitives on random programs: a schedule is either refused or right.

use std::collections::BTreeMap;
use std::sync::Mutex;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, Problem, present, report};

/// Each makes a `[M, N]` tensor from two earlier ones, `$a` and `$b`, and may use `w: [N, N]`.
const STATEMENTS: [&str; 13] = [
    "$y = $a * 0.5 + $b",
    "$y = tanh($a) - flip($b, 1)",
    "$y = softmax($a) + $b",
    "$y = $a - mean($b, 0)",
    "$y = ($a @ w) * 0.1",
    "$y = dense($a, w) * 0.1 + $b",
    "$y[I, J] = $a[I, J - 1].when(J > 0, 1.0) + $a[I + 1, J].when(I + 1 < M, $b[I, J]) where I in M, J in N",
    "$y[I, J] += $a[I, J + K - 1].when([J + K >= 1, J + K <= N], 0.0) * 0.3 where J in N, K in 3",
    "$y[I, J] >= $a[I, K] + w[K, J]",
    "$y_c = concatenate([$a, $b], 1); $y[I, J] = $y_c[I, J + N // 2] - $y_c[I, J + N] where J in N",
    "$y = reshape(transpose($a), [M, N]) + $b",
    "$y = $a + cast(argmax(concatenate([x, full_row], 0), 0), f32)",
    "$y = cast(cast($a, f64) * 0.5, f32) + $b",
];

#[derive(Clone, Debug)]
struct Step {
    primitive: &'static str,
    /// Choices, each taken modulo the number of options.
    picks: [usize; 4],
}

const PRIMITIVES: [&str; 18] = [
    "split",
    "split",
    "split",
    "fuse",
    "reorder",
    "unroll",
    "vectorize",
    "parallel",
    "group",
    "group",
    "group",
    "compute_inline",
    "compute_at",
    "compute_at",
    "compute_at",
    "compute_root",
    "cache_read",
    "cache_write",
];

fn program() -> impl Strategy<Value = (String, [usize; 2])> {
    let size = || select(vec![0, 1, 2, 3, 5, 8, 16, 17, 35, 67]);
    let statements = prop::collection::vec((select(STATEMENTS.to_vec()), any::<[u8; 2]>()), 1..4);
    (statements, [size(), size()], any::<[bool; 4]>()).prop_map(
        |(statements, sizes, [fix_m, fix_n, is_param, two_outputs])| {
            let mut text = format!(
                "input x: f32[M, N], full_row: f32[1, N]; {} w: f32[N, N]; t0 = x\n",
                if is_param { "param" } else { "input" }
            );
            for (number, (statement, picks)) in (1..).zip(&statements) {
                let [a, b] = [number - 1, usize::from(picks[0]) % number].map(|earlier| format!("t{earlier}"));
                text += &(statement.replace("$a", &a).replace("$b", &b).replace("$y", &format!("t{number}")) + "\n");
            }
            text += &format!(
                "output t{}{}",
                statements.len(),
                if two_outputs && statements.len() > 1 { ", t1" } else { "" }
            );
            for (name, size, is_fixed) in [('M', sizes[0], fix_m), ('N', sizes[1], fix_n)] {
                text = if is_fixed { text.replace(name, &size.to_string()) } else { text };
            }
            (text, sizes)
        },
    )
}

fn stages(outputs: &[Tensor]) -> Vec<Tensor> {
    let mut all = outputs.to_vec();
    let mut next = 0;
    while let Some(tensor) = all.get(next).cloned() {
        let new: Vec<Tensor> =
            tensor.stage().inputs.iter().filter(|it| !it.stage().is_given() && !all.contains(it)).cloned().collect();
        all.extend(new);
        next += 1;
    }
    all
}

fn apply(s: &mut Schedule, stages: &mut Vec<Tensor>, step: &Step) -> Option<()> {
    fn pick<T: Clone>(options: &[T], choice: usize) -> Option<T> {
        options.get(choice % options.len().max(1)).cloned()
    }
    let [first, second, third, fourth] = step.picks;
    let stage = pick(stages, first)?;
    let producer = pick(&stage.stage().inputs, third);
    let loops = s.all_loops(&stage).ok()?;
    let own = pick(&loops, second);
    // A place in this stage's loops, or now and then in another's.
    let host = if fourth % 4 == 0 { pick(stages, fourth / 4)? } else { stage.clone() };
    let place = pick(&[s.all_loops(&host).ok()?, vec![s.whole(&host).ok()?]].concat(), second)?;
    match step.primitive {
        "split" => s.split(own?, pick(&[1, 2, 3, 4, 7, 16, 32, 64], third)?).map(drop),
        "fuse" => s.fuse(own?, pick(&loops, second + 1)?).map(drop),
        "reorder" => s.reorder([own?, pick(&loops, third)?]),
        "unroll" => s.unroll(own?),
        "vectorize" => s.vectorize(*loops.last()?),
        "parallel" => s.parallel(own?),
        "group" => {
            let alike: Vec<&Tensor> =
                stages.iter().filter(|other| **other != stage && other.shape() == stage.shape()).collect();
            s.group([&stage, pick(&alike, second)?])
        }
        "compute_inline" => s.compute_inline(&stage),
        "compute_root" => s.compute_root(producer?),
        "compute_at" => s.compute_at(producer?, place),
        "cache_read" => s
            .cache_read(&stage, producer?, pick(&[Scope::Local, Scope::Global], fourth / 8)?, place)
            .map(|cache| stages.push(cache)),
        _ => s.cache_write(&stage, Scope::Local, place),
    }
    .ok()
}

#[test]
fn random_schedules_match_the_evaluator() {
    let setting = |name: &str, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (cases, seed) = (setting("SCHEDULES", 100), setting("SEED", 1));
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed.into()),
        failure_persistence: None,
        max_shrink_iters: 300,
        ..Config::default()
    };
    let step = (select(PRIMITIVES.to_vec()), any::<[u16; 4]>())
        .prop_map(|(primitive, picks)| Step { primitive, picks: picks.map(usize::from) });
    let devices = present("vector widths", &BACKENDS[..3]);
    let accepted = Mutex::new(BTreeMap::<&str, usize>::new());
    let cases = (program(), prop::collection::vec(step, 0..40), select(devices), prop::bool::weighted(0.2));
    let result = TestRunner::new(config).run(&cases, |((text, [m, n]), steps, device, starts_from_auto)| {
        let problem = Problem::new(&text, &[("M", m), ("N", n)]);
        let mut s =
            if starts_from_auto { problem.auto(&device) } else { Schedule::new(problem.graph.outputs()).unwrap() };
        let mut stages = stages(s.outputs());
        for step in &steps {
            if apply(&mut s, &mut stages, step).is_some() {
                *accepted.lock().unwrap().entry(step.primitive).or_default() += 1;
            }
        }
        let fault = problem.fault(&s, &device, 1e-4);
        prop_assert!(fault.is_none(), "{fault:?} on {device}\n{text}\n{}", s.trace());
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    let accepted = accepted.into_inner().unwrap();
    report(&format!("random schedules: accepted {accepted:?}"));
    assert!(PRIMITIVES.iter().all(|primitive| accepted.get(primitive).is_some_and(|&count| count >= 10)));
}
