//! Random primitives on random programs: a schedule is either refused or right.

use std::cell::RefCell;
use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, Problem, present, report, setting};

/// Each makes a `[M, N]` tensor from two earlier ones, `$a` and `$b`, and may use `w: [N, N]`.
const STATEMENTS: [&str; 20] = [
    "$y = $a * 0.5 + $b",
    "$y = tanh($a) - flip($b, 1)",
    "$y = softmax($a) + $b",
    "$y = $a - mean($b, 0)",
    "$y = $a + sum($b) * 0.01",
    "$y = ($a @ w) * 0.1",
    "$y = dense($a, w) * 0.1 + $b",
    "$y[I, J] = $a[I, J - 1].when(J > 0, 1.0) + $a[I + 1, J].when(I + 1 < M, $b[I, J]) where I in M, J in N",
    "$y[I, J] += $a[I, J + K - 1].when([J + K >= 1, J + K <= N], 0.0) * 0.3 where J in N, K in 3",
    "$y[I, J] >= $a[I + K - 1, J].when([I + K >= 1, I + K <= M], 0.0) where I in M, K in 2",
    "$y[I, J] >= $a[I, K] + w[K, J]",
    "$y_c = concatenate([$a, $b], 1); $y[I, J] = $y_c[I, J + N // 2] - $y_c[I, J + N] where J in N",
    "$y = reshape(transpose($a), [M, N]) + $b",
    "$y = $a + cast(argmax(concatenate([x, full_row], 0), 0), f32)",
    "$y = cumsum($a, 1) * 0.1 + cumsum($b, 0) * 0.1",
    "$y[I, J] = $a[I, (x[I, J] * 99).cast(i32) % N] + $b[(x[I, 0 * J] * 99).cast(i32) % M, J]",
    "$y = $a * 1; $y[(x[I, 0 * J] * 9).cast(i32) % M, J] +=. $b[I, J] * 0.1",
    "$y = $a + sparse_matmul(x @ full([N], 0.1), arange(M) // 2, arange(M + 1) // 3 * 3, $b)",
    "$y = cast(cast($a, f64) * 0.5, f32) + $b",
    "$y_x = cast(x, bf16); $y_w = cast(w, bf16); $y[I, J] += $y_x[I, K].cast(f32) * $y_w[K, J].cast(f32)",
];

/// What the random steps do, and how often. The last three are for GPUs.
const PRIMITIVES: [(&str, usize); 18] = [
    ("split", 3),
    ("tile", 1),
    ("fuse", 1),
    ("reorder", 1),
    ("unroll", 1),
    ("vectorize", 2),
    ("parallel", 1),
    ("rfactor", 1),
    ("group", 3),
    ("compute_inline", 1),
    ("compute_at", 3),
    ("compute_root", 1),
    ("cache_read", 2),
    ("cache_write", 1),
    ("storage_align", 2),
    ("prefetch", 2),
    ("bind blocks", 1),
    ("bind threads", 5),
];

fn program() -> impl Strategy<Value = (String, [usize; 2])> {
    let size = || select(vec![0, 1, 2, 3, 5, 8, 16, 17, 35, 67]);
    let statements = prop::collection::vec((select(STATEMENTS.to_vec()), any::<u8>()), 1..4);
    (statements, [size(), size()], any::<[bool; 4]>()).prop_map(
        |(statements, sizes, [fix_m, fix_n, is_param, two_outputs])| {
            let keyword = if is_param { "param" } else { "input" };
            let mut text = format!("input x: f32[M, N], full_row: f32[1, N]; {keyword} w: f32[N, N]; t0 = x\n");
            for (number, &(statement, pick)) in (1..).zip(&statements) {
                let [a, b] = [number - 1, usize::from(pick) % number].map(|earlier| format!("t{earlier}"));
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

fn pick<T: Clone>(options: &[T], choice: usize) -> Option<T> {
    options.get(choice % options.len().max(1)).cloned()
}

/// `None` if the primitive is refused, or there is nothing to apply it to.
pub fn apply(s: &mut Schedule, primitive: &str, [first, second, third, fourth]: [usize; 4]) -> Option<()> {
    let stages: Vec<Tensor> = s.stages().into_iter().filter(|stage| s.whole(stage).is_ok()).collect();
    let stage = pick(&stages, first)?;
    let (loops, producer) = (s.all_loops(&stage).ok()?, pick(&stage.stage().inputs, third));
    let own = pick(&loops, second);
    // A place in this stage's loops, or now and then in another's.
    let host = if fourth % 4 == 0 { pick(&stages, fourth / 4)? } else { stage.clone() };
    let place = pick(&[s.all_loops(&host).ok()?, vec![s.whole(&host).ok()?]].concat(), second)?;
    let factor = |choice| pick(&[1, 2, 3, 4, 7, 16, 32, 64], choice);
    let scope = pick(&[Scope::Local, Scope::Shared, Scope::Global], fourth / 8)?;
    match primitive {
        "split" => s.split(own?, factor(third)?).map(drop),
        "tile" => s.tile(own?, pick(&loops, second + 1)?, factor(third)?, factor(fourth)?).map(drop),
        "fuse" => s.fuse(own?, pick(&loops, second + 1)?).map(drop),
        "reorder" => s.reorder([own?, pick(&loops, third)?]),
        "unroll" => s.unroll(own?),
        "vectorize" => s.vectorize(*loops.last()?),
        "parallel" => s.parallel(own?),
        "rfactor" => {
            let mut all: Vec<_> = stages.iter().flat_map(|stage| s.all_loops(stage).unwrap()).collect();
            let start = second % all.len().max(1);
            all.rotate_left(start);
            return all.into_iter().take(4).find_map(|own| s.rfactor(own).ok()).map(drop);
        }
        "group" => {
            let alike: Vec<&Tensor> =
                stages.iter().filter(|other| **other != stage && other.shape() == stage.shape()).collect();
            s.group([&stage, pick(&alike, second)?])
        }
        "compute_inline" => s.compute_inline(&stage),
        "compute_root" => s.compute_root(producer?),
        "compute_at" => s.compute_at(producer?, place),
        "cache_read" => s.cache_read(&stage, producer?, scope, place).map(drop),
        "cache_write" => s.cache_write(&stage, scope, place).map(drop),
        "storage_align" => {
            let mut all: Vec<_> = stages.iter().rev().flat_map(|stage| s.all_loops(stage).unwrap()).collect();
            let start = second % all.len().clamp(1, 8);
            all.rotate_left(start);
            return all.into_iter().find_map(|own| s.storage_align(own, 1 + third % 8, fourth % (1 + third % 8)).ok());
        }
        "prefetch" => {
            s.cache_read(&stage, producer?, Scope::Shared, own?).and_then(|cache| s.multi_buffer(cache, 2 + fourth % 3))
        }
        "bind blocks" => s.bind(own?, pick(&[Binding::BlockX, Binding::BlockY, Binding::BlockZ], third)?),
        _ => {
            let (_, threads) = s.split(own?, pick(&[2, 3, 8, 64], fourth)?).ok()?;
            s.bind(threads, pick(&[Binding::ThreadX, Binding::ThreadY, Binding::ThreadZ], third)?)
        }
    }
    .ok()
}

/// Gives `check` random schedules for `targets`; it says what is wrong with one, if anything. Each trace is replayed too.
///
/// `SCHEDULES` and `SEED` in the environment override `cases` and the seed.
pub fn check_random_schedules(
    cases: u32,
    targets: &[Target],
    check: impl Fn(&Problem, &Schedule, &Target) -> Option<String>,
) {
    let (cases, rng_seed) = (setting("SCHEDULES", cases), RngSeed::Fixed(setting("SEED", 1)));
    let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 200, ..Config::default() };
    let is_gpu = targets[0].is_gpu();
    let primitives = &PRIMITIVES[..PRIMITIVES.len() - if is_gpu { 0 } else { 3 }];
    let weighted: Vec<&str> = primitives.iter().flat_map(|&(name, weight)| vec![name; weight]).collect();
    let steps = prop::collection::vec((select(weighted), any::<[u16; 4]>()), 0..40);
    let accepted = RefCell::new(BTreeMap::<&str, u32>::new());
    let strategy = (program(), steps, select(targets.to_vec()), prop::bool::weighted(if is_gpu { 0.4 } else { 0.2 }));
    let result = TestRunner::new(config).run(&strategy, |((text, [m, n]), steps, target, starts_from_auto)| {
        let problem = Problem::new(&text, &[("M", m), ("N", n)]);
        let outputs = problem.graph.outputs();
        let mut s = if starts_from_auto { schedule::auto(outputs, &target) } else { Schedule::new(outputs) }.unwrap();
        for (primitive, picks) in steps {
            if apply(&mut s, primitive, picks.map(usize::from)).is_some() {
                *accepted.borrow_mut().entry(primitive).or_default() += 1;
            }
        }
        let replayed = Schedule::replay(outputs, &s.trace().to_string().parse().unwrap()).unwrap();
        prop_assert_eq!(replayed.to_string(), s.to_string());
        let fault = check(&problem, &s, &target);
        prop_assert!(fault.is_none(), "{} on {target}\n{text}\n{}", fault.unwrap(), s.trace());
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    let accepted = accepted.into_inner();
    report(&format!("{cases} random schedules for {}: accepted {accepted:?}", targets[0]));
    assert!(primitives.iter().all(|(name, _)| accepted.get(name).is_some_and(|&count| count >= cases / 20)));
}

#[test]
fn on_the_cpu() {
    let targets: Vec<Target> =
        present("vector widths", &BACKENDS[..3]).iter().map(|device| device.target().clone()).collect();
    check_random_schedules(100, &targets, |problem, s, target| {
        problem.fault(s, &Device::open(&target.to_string()).unwrap(), 1e-4)
    });
}

/// Whether some kernel needs itself. `leaders` has each stage's group, and `None` for one that is inlined.
fn has_cycle(reads: &[[usize; 2]], leaders: &[Option<usize>]) -> bool {
    let mut stored_reads: Vec<u64> = vec![0];
    let mut needs = vec![0_u64; reads.len()];
    for stage in 1..reads.len() {
        let bit = |read: usize| leaders[read].map_or(stored_reads[read], |leader| 1 << leader);
        stored_reads.push(bit(reads[stage][0]) | bit(reads[stage][1]));
        leaders[stage].into_iter().for_each(|leader| needs[leader] |= stored_reads[stage] & !(1 << leader));
    }
    for via in 0..needs.len() {
        let further = needs[via];
        needs.iter_mut().filter(|own| **own >> via & 1 == 1).for_each(|own| *own |= further);
    }
    needs.iter().enumerate().any(|(stage, own)| own >> stage & 1 == 1)
}

#[test]
fn exactly_the_groups_with_a_cycle_are_refused() {
    const STAGES: usize = 14;
    let config = Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let steps = prop::collection::vec((0..4, 1..STAGES, 1..STAGES), 30);
    let cycles = RefCell::new(0);
    let result = TestRunner::new(config).run(&(any::<[[usize; 2]; STAGES]>(), steps), |(mut reads, steps)| {
        let mut tensors = vec![te::placeholder("x", 3, DType::F32).unwrap()];
        for (stage, own) in reads.iter_mut().enumerate().skip(1) {
            *own = own.map(|read| read % stage);
            tensors.push(topi::add(&tensors[own[0]], &tensors[own[1]]).unwrap());
        }
        let mut s = Schedule::new([topi::stack(&tensors, 0).unwrap()]).unwrap();
        let mut leaders: Vec<_> = (0..STAGES).map(Some).collect();
        for (kind, a, b) in steps {
            let mut next = leaders.clone();
            let (verdict, stage, leader) = match kind {
                0 => (s.compute_inline(&tensors[a]), a, None),
                1 => (s.compute_root(&tensors[a]), a, Some(a)),
                _ => (s.group([&tensors[a], &tensors[b]]), b, leaders[a]),
            };
            next[stage] = leader;
            match verdict {
                Ok(()) => leaders = next.clone(),
                Err(error) if error.to_string().contains("is needed by another") => *cycles.borrow_mut() += 1,
                Err(_) => continue,
            }
            prop_assert_eq!(has_cycle(&reads, &next), leaders != next, "{}", s.trace());
        }
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(cycles.into_inner() > 400);
}
