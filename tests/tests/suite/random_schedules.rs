//! Applies random primitives to random programs. Each schedule must be either refused or right.
//!
//! A step is a primitive's name and four random numbers, which [`apply`] turns into stages, loops and factors. Most
//! steps are illegal, so the test also checks that each primitive was accepted often enough.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, Problem, present, report, setting};

/// Each statement makes a `[M, N]` tensor `$y` from two earlier tensors, `$a` and `$b`, and may use `w: [N, N]`.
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

/// The primitives that random steps apply, each with its relative frequency. Those for GPUs alone come last.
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

/// This many primitives at the end of [`PRIMITIVES`] are for GPUs alone.
const GPU_PRIMITIVE_COUNT: usize = 3;

/// A program's text, and the values of its sizes `M` and `N`.
#[derive(Debug)]
struct RandomProgram {
    text: String,
    m: usize,
    n: usize,
}

impl RandomProgram {
    fn strategy() -> impl Strategy<Value = Self> {
        let size = select(vec![0, 1, 2, 3, 5, 8, 16, 17, 35, 67]);
        let statements = prop::collection::vec((select(STATEMENTS.to_vec()), any::<u8>()), 1..4);
        (statements, [size.clone(), size], any::<[bool; 4]>()).prop_map(
            |(statements, [m, n], [is_m_fixed, is_n_fixed, is_w_param, has_two_outputs])| {
                let mut text = program_text(&statements, is_w_param, has_two_outputs);
                if is_m_fixed {
                    text = text.replace('M', &m.to_string());
                }
                if is_n_fixed {
                    text = text.replace('N', &n.to_string());
                }
                Self { text, m, n }
            },
        )
    }
}

/// Chains the statements. `$a` is the latest tensor, and the number beside a statement picks its `$b`.
fn program_text(statements: &[(&str, u8)], is_w_param: bool, has_two_outputs: bool) -> String {
    let keyword = if is_w_param { "param" } else { "input" };
    let mut text = format!("input x: f32[M, N], full_row: f32[1, N]; {keyword} w: f32[N, N]; t0 = x\n");
    for (number, &(statement, b_choice)) in (1..).zip(statements) {
        let a = format!("t{}", number - 1);
        let b = format!("t{}", usize::from(b_choice) % number);
        text += &statement.replace("$a", &a).replace("$b", &b).replace("$y", &format!("t{number}"));
        text += "\n";
    }
    text += &format!("output t{}", statements.len());
    if has_two_outputs && statements.len() > 1 {
        text += ", t1";
    }
    text
}

/// The option that a random number picks, or `None` if there are no options.
fn pick<T: Clone>(options: &[T], choice: usize) -> Option<T> {
    options.get(choice % options.len().max(1)).cloned()
}

fn pick_factor(choice: usize) -> Option<usize> {
    pick(&[1, 2, 3, 4, 7, 16, 32, 64], choice)
}

/// Applies a primitive to operands that four random numbers pick.
///
/// The first number picks a stage, and the second picks a loop of that stage. The other numbers pick whatever else the
/// primitive needs. Gives `None` if the primitive is refused, or if there is nothing to apply it to.
pub fn apply(s: &mut Schedule, primitive: &str, [first, second, third, fourth]: [usize; 4]) -> Option<()> {
    let stages: Vec<Tensor> = s.stages().into_iter().filter(|stage| s.whole(stage).is_ok()).collect();
    let stage = pick(&stages, first)?;
    let loops = s.all_loops(&stage).ok()?;
    let chosen_loop = pick(&loops, second);
    let next_loop = pick(&loops, second + 1);
    let producer = pick(&stage.stage().inputs, third);
    let scope = pick(&[Scope::Local, Scope::Shared, Scope::Global], fourth / 8)?;

    // A producer or a cache is placed in this stage's loops, or now and then in the loops of another stage.
    let host = if fourth % 4 == 0 { pick(&stages, fourth / 4)? } else { stage.clone() };
    let mut places = s.all_loops(&host).ok()?;
    places.push(s.whole(&host).ok()?);
    let place = pick(&places, second)?;

    let verdict = match primitive {
        "split" => s.split(chosen_loop?, pick_factor(third)?).map(drop),
        "tile" => s.tile(chosen_loop?, next_loop?, pick_factor(third)?, pick_factor(fourth)?).map(drop),
        "fuse" => s.fuse(chosen_loop?, next_loop?).map(drop),
        "reorder" => s.reorder([chosen_loop?, pick(&loops, third)?]),
        "unroll" => s.unroll(chosen_loop?),
        "vectorize" => s.vectorize(*loops.last()?),
        "parallel" => s.parallel(chosen_loop?),
        "rfactor" => return rfactor_some_loop(s, &stages, second),
        "group" => {
            let same_shaped: Vec<&Tensor> =
                stages.iter().filter(|other| **other != stage && other.shape() == stage.shape()).collect();
            s.group([&stage, pick(&same_shaped, second)?])
        }
        "compute_inline" => s.compute_inline(&stage),
        "compute_root" => s.compute_root(producer?),
        "compute_at" => s.compute_at(producer?, place),
        "cache_read" => s.cache_read(&stage, producer?, scope, place).map(drop),
        "cache_write" => s.cache_write(&stage, scope, place).map(drop),
        "storage_align" => {
            let factor = 1 + third % 8;
            return align_some_loop(s, &stages, second, factor, fourth % factor);
        }
        "prefetch" => {
            let cache = s.cache_read(&stage, producer?, Scope::Shared, chosen_loop?).ok()?;
            s.multi_buffer(cache, 2 + fourth % 3)
        }
        "bind blocks" => s.bind(chosen_loop?, pick(&[Binding::BlockX, Binding::BlockY, Binding::BlockZ], third)?),
        "bind threads" => {
            let (_, threads) = s.split(chosen_loop?, pick(&[2, 3, 8, 64], fourth)?).ok()?;
            s.bind(threads, pick(&[Binding::ThreadX, Binding::ThreadY, Binding::ThreadZ], third)?)
        }
        _ => panic!("there is no random step called `{primitive}`"),
    };
    verdict.ok()
}

/// Few loops can be factored, so this tries four loops of any stages in turn, from the loop that `choice` picks.
fn rfactor_some_loop(s: &mut Schedule, stages: &[Tensor], choice: usize) -> Option<()> {
    let mut candidates: Vec<_> = stages.iter().flat_map(|stage| s.all_loops(stage).unwrap()).collect();
    let start = choice % candidates.len().max(1);
    candidates.rotate_left(start);
    for candidate in candidates.into_iter().take(4) {
        if s.rfactor(candidate).is_ok() {
            return Some(());
        }
    }
    None
}

/// Few loops can be aligned, so this tries every loop in turn, from a loop of the last stages that `choice` picks.
fn align_some_loop(s: &mut Schedule, stages: &[Tensor], choice: usize, factor: usize, offset: usize) -> Option<()> {
    let mut candidates: Vec<_> = stages.iter().rev().flat_map(|stage| s.all_loops(stage).unwrap()).collect();
    let start = choice % candidates.len().clamp(1, 8);
    candidates.rotate_left(start);
    for candidate in candidates {
        if s.storage_align(candidate, factor, offset).is_ok() {
            return Some(());
        }
    }
    None
}

/// Gives random schedules for `targets` to `check`, which says what is wrong with a schedule, if anything.
///
/// Each schedule's trace must also replay to the same schedule. `SCHEDULES` and `SEED` in the environment override
/// `usual_cases` and the seed.
pub fn check_random_schedules(
    usual_cases: u32,
    targets: &[Target],
    check: impl Fn(&Problem, &Schedule, &Target) -> Option<String>,
) {
    let cases = setting("SCHEDULES", usual_cases);
    let rng_seed = RngSeed::Fixed(setting("SEED", 1));
    let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 200, ..Config::default() };

    let is_gpu = targets[0].is_gpu();
    let primitives = if is_gpu { &PRIMITIVES[..] } else { &PRIMITIVES[..PRIMITIVES.len() - GPU_PRIMITIVE_COUNT] };
    let weighted_names: Vec<&str> = primitives.iter().flat_map(|&(name, weight)| vec![name; weight]).collect();
    let steps = prop::collection::vec((select(weighted_names), any::<[u16; 4]>()), 0..40);
    let starts_from_auto = prop::bool::weighted(if is_gpu { 0.4 } else { 0.2 });
    let strategy = (RandomProgram::strategy(), steps, select(targets.to_vec()), starts_from_auto);

    let accepted = RefCell::new(BTreeMap::<&str, u32>::new());
    let result = TestRunner::new(config).run(&strategy, |(program, steps, target, starts_from_auto)| {
        let problem = Problem::new(&program.text, &[("M", program.m), ("N", program.n)]);
        let outputs = problem.graph.outputs();
        let start = if starts_from_auto { schedule::auto(outputs, &target) } else { Schedule::new(outputs) };
        let mut s = start.unwrap();
        for (primitive, choices) in steps {
            if apply(&mut s, primitive, choices.map(usize::from)).is_some() {
                *accepted.borrow_mut().entry(primitive).or_default() += 1;
            }
        }
        let replayed = Schedule::replay(outputs, &s.trace().to_string().parse().unwrap()).unwrap();
        prop_assert_eq!(replayed.to_string(), s.to_string());
        let fault = check(&problem, &s, &target);
        prop_assert!(fault.is_none(), "{} on {target}\n{}\n{}", fault.unwrap(), program.text, s.trace());
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));

    let accepted = accepted.into_inner();
    report(&format!("{cases} random schedules for {}: accepted {accepted:?}", targets[0]));
    assert!(primitives.iter().all(|(name, _)| accepted.get(name).is_some_and(|&count| count >= cases / 20)));
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn on_the_cpu() {
    let targets: Vec<Target> =
        present("vector widths", &BACKENDS[..3]).iter().map(|device| device.target().clone()).collect();
    check_random_schedules(100, &targets, |problem, s, target| {
        problem.fault(s, &Device::open(&target.to_string()).unwrap(), 1e-4)
    });
}

/// Whether some kernel needs its own result, directly or through other kernels.
///
/// Stage 0 is the input, and `reads` has the two earlier stages that each other stage reads. `leaders` has the stage
/// that names each stage's kernel, or `None` for a stage that is inlined. A set of kernels has a bit for each leader.
fn has_cycle(reads: &[[usize; 2]], leaders: &[Option<usize>]) -> bool {
    // For each stage, these are the kernels whose results the stage reads, also through inlined stages.
    let mut kernels_read = vec![0_u64; reads.len()];
    // For each kernel, these are the other kernels that must run first.
    let mut needs = vec![0_u64; reads.len()];
    for stage in 1..reads.len() {
        for producer in reads[stage] {
            kernels_read[stage] |= match leaders[producer] {
                Some(leader) => 1 << leader,
                None => kernels_read[producer],
            };
        }
        if let Some(leader) = leaders[stage] {
            needs[leader] |= kernels_read[stage] & !(1 << leader);
        }
    }
    // Warshall's algorithm adds what each kernel needs indirectly.
    for via in 0..needs.len() {
        let needed_by_via = needs[via];
        for needed in &mut needs {
            if has_bit(*needed, via) {
                *needed |= needed_by_via;
            }
        }
    }
    needs.iter().enumerate().any(|(kernel, &needed)| has_bit(needed, kernel))
}

fn has_bit(set: u64, position: usize) -> bool {
    set & (1 << position) != 0
}

#[test]
fn exactly_the_groups_with_a_cycle_are_refused() {
    const STAGES: usize = 14;
    let config = Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let steps = prop::collection::vec((0..4, 1..STAGES, 1..STAGES), 30);
    let refused_cycles = Cell::new(0);
    let result = TestRunner::new(config).run(&(any::<[[usize; 2]; STAGES]>(), steps), |(mut reads, steps)| {
        let mut tensors = vec![te::placeholder("x", 3, DType::F32).unwrap()];
        for (stage, producers) in reads.iter_mut().enumerate().skip(1) {
            *producers = producers.map(|choice| choice % stage);
            tensors.push(topi::add(&tensors[producers[0]], &tensors[producers[1]]).unwrap());
        }
        let mut s = Schedule::new([topi::stack(&tensors, 0).unwrap()]).unwrap();
        let mut leaders: Vec<_> = (0..STAGES).map(Some).collect();
        for (kind, a, b) in steps {
            let mut proposed = leaders.clone();
            let verdict = match kind {
                0 => {
                    proposed[a] = None;
                    s.compute_inline(&tensors[a])
                }
                1 => {
                    proposed[a] = Some(a);
                    s.compute_root(&tensors[a])
                }
                _ => {
                    proposed[b] = leaders[a];
                    s.group([&tensors[a], &tensors[b]])
                }
            };
            match verdict {
                Ok(()) => leaders = proposed.clone(),
                Err(error) if error.to_string().contains("is needed by another") => {
                    refused_cycles.set(refused_cycles.get() + 1);
                }
                Err(_) => continue,
            }
            let is_refused = leaders != proposed;
            prop_assert_eq!(has_cycle(&reads, &proposed), is_refused, "{}", s.trace());
        }
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(refused_cycles.get() > 400);
}
