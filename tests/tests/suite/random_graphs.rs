//! Random graphs of operators: the default schedule agrees with the evaluator.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{BACKENDS, Problem, filled, present, random_array, report, setting};

/// `$a` and `$b` are earlier tensors. A statement that does not suit them is left out.
///
/// Rounding must not decide anything here, or the two sides could rightly differ. The inputs are small
/// whole numbers, and whatever gives fractions is in [`LAST`].
const EXACT: [&str; 33] = [
    "$a + $b",
    "$a - transpose($b)",
    "clip($a, -3, 3) * clip($b, -2, 2)",
    "maximum($a, $b)",
    "where($a > $b, $a, -$b)",
    "($a // 3) + ($b % 5)",
    "($a << 1) ^ ($b >> $a)",
    "relu($a) + sign($b)",
    "cast($a, i16)",
    "cast($a, f32)",
    "cast($a, bf16)",
    "isnan($a) | ($b == 0)",
    "clip(sum($a, -1, true), -9, 9) + $b",
    "max($a, 0)",
    "argmin($a, -1, true)",
    "any($a, 0, true)",
    "clip(cumsum($a, -1), -9, 9)",
    "transpose($a)",
    "flip($a, -1)",
    "concatenate([$a, $b, $a], -1)",
    "stack([$a, $b], 1)",
    "reshape($a, [1, -1])",
    "strided_slice($a, [-2], [-999], [-3], [-1])",
    "pad($a, [1, 2], [0, -1], 1)",
    "repeat($a, 3, -1)",
    "tile($a, [2, 1])",
    "take(pad($a, [0, 1], [0, 0], 1), arange(-1, 1), -1)",
    "gather($a, 0, argmax(flip($a, 0), 0, true))",
    "clip($a @ transpose($b), -9, 9)",
    "clip(einsum('ij,ik->kj', $a, $b), -9, 9)",
    "max_pool2d($a, 3, 2, 1, true)",
    "clip(conv2d(expand_dims(stack([$a, $b]), 0), full([3, 2, 3, 2], 1, i8), padding='same', stride=[1, 2]), -9, 9)",
    "one_hot($a, 3)",
];

const LAST: [&str; 8] = [
    "$a",
    "$a",
    "softmax($a)",
    "log_softmax($a, 0)",
    "gelu($a) + softplus($b)",
    "mean($a, 0)",
    "l2_normalize($a)",
    "avg_pool2d($a, 2, 1, 1, count_include_pad=false)",
];

/// Whole numbers from -4 to 4, and if `is_awkward` a few NaNs and infinities.
fn values(like: &NdArray, seed: u64, is_awkward: bool) -> NdArray {
    let noise = random_array(like.shape(), DType::F64, seed);
    let noise = noise.host().unwrap();
    filled(like.shape(), like.dtype(), |position| match noise.get(position).to_f64() {
        0.995.. if is_awkward && like.dtype().is_float() => {
            Scalar::Float([f64::NAN, f64::INFINITY, f64::NEG_INFINITY][position % 3])
        }
        value => Scalar::Int((value * 5.0) as i64),
    })
}

#[test]
fn auto_matches_the_evaluator_on_the_cpu() {
    check_auto(80, present("vector widths", &BACKENDS[..3]));
}

#[test]
fn auto_matches_the_evaluator_on_a_gpu() {
    let devices = tenweft_tests::gpus("random graphs", &["cuda", "vulkan"]);
    if !devices.is_empty() {
        check_auto(30, devices.into_iter().chain(Device::open("cuda:sm_80")).collect());
    }
}

fn check_auto(cases: u32, devices: Vec<Device>) {
    let (cases, rng_seed) = (setting("GRAPHS", cases), RngSeed::Fixed(setting("SEED", 1)));
    let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 100, ..Config::default() };
    let size = || select(vec![0, 1, 2, 7, 16, 33, 70, 150]);
    let statement = |options: &[&'static str]| (select(options.to_vec()), any::<[u8; 2]>());
    let statements = (prop::collection::vec(statement(&EXACT), 1..9), statement(&LAST));
    let dtypes = [select(DType::ALL), select(DType::ALL)];
    let strategy = (statements, [size(), size()], dtypes, any::<[bool; 3]>(), select(devices));
    let applied = Cell::new(0);
    let result = TestRunner::new(config).run(
        &strategy,
        |((exact, last), [m, n], [first, second], [fix_m, fix_n, is_awkward], device)| {
            let declared = |rows: &str, columns: &str| {
                format!("input t0: {first}[{rows}, {columns}], t1: {second}[{rows}, {columns}]\n")
            };
            let (mut body, mut count) = (String::new(), 2);
            for (statement, [a, b]) in exact.into_iter().chain([last]) {
                let [a, b] =
                    [count - 1 - usize::from(a) % 2, usize::from(b) % count].map(|earlier| format!("t{earlier}"));
                let longer = format!("{body}t{count} = {}\n", statement.replace("$a", &a).replace("$b", &b));
                let graph = Program::parse(&(declared(&m.to_string(), &n.to_string()) + &longer)).unwrap().graph();
                let is_small =
                    |output: &Tensor| output.shape().iter().filter_map(Size::as_usize).product::<usize>() < 200_000;
                if graph.is_ok_and(|graph| is_small(&graph.outputs()[0])) {
                    (body, count) = (longer, count + 1);
                }
            }
            applied.set(applied.get() + count - 2);
            // A run-time size never broadcasts, so only one that cannot shrink to 1 is left open.
            let size = |name: &str, size: usize, is_fixed| {
                if is_fixed || size < 33 { size.to_string() } else { name.to_owned() }
            };
            let text = format!(
                "{}{body}output t{}, t{}",
                declared(&size("M", m, fix_m), &size("N", n, fix_n)),
                count - 1,
                (count - 1) / 2
            );
            let mut problem = Problem::new(&text, &[("M", m), ("N", n)]);
            (0..).zip(&mut problem.arrays).for_each(|(seed, (_, array))| *array = values(array, seed, is_awkward));
            let tolerance = if problem.graph.outputs()[0].dtype().bytes() == 2 { 1e-2 } else { 1e-5 };
            let fault = problem.fault(&problem.auto(&device), &device, tolerance);
            prop_assert!(fault.is_none(), "{} on {device} with M = {m}, N = {n}\n{text}", fault.unwrap());
            Ok(())
        },
    );
    result.unwrap_or_else(|failure| panic!("{failure}"));
    report(&format!("{cases} random graphs: {} operators", applied.get()));
    assert!(applied.get() >= 3 * cases as usize);
}

/// Each keeps a matrix a matrix, and none broadcasts, which a run-time size does not do. `M` and `N` are the input's sizes.
const RESIZING: [&str; 18] = [
    "transpose($a)",
    "flip($a, 0)",
    "cumsum($a, 1)",
    "argmax($a, keepdims=true)",
    "reshape($a, [1, -1])",
    "reshape($a, [-1, 2])",
    "flatten(stack([$a, -$a], 1))",
    "concatenate([$a, $a], 1)",
    "concatenate(split($a, [-N], 0), 0)",
    "strided_slice($a, [-N], [M - 3])",
    "strided_slice($a, [N - 4], [-99], [-2], [1])",
    "pad($a, [-1, 1], [0, -2], 7)",
    "repeat($a, N - 1, 0)",
    "tile($a, [2, 2])",
    "$a @ transpose($a)",
    "max_pool2d($a, 2, ceil_mode=true)",
    "max_pool2d($a, 3, 2, 'same')",
    "sum(conv2d(expand_dims(expand_dims($a, 0), 0), full([2, 1, 2, 3], 1, i32)), [0, 1])",
];

#[test]
fn run_time_sizes_give_what_fixed_ones_do() {
    let (cases, rng_seed) = (setting("GRAPHS", 200), RngSeed::Fixed(setting("SEED", 1)));
    let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 100, ..Config::default() };
    let device = Device::open("reference").unwrap();
    let strategy = (prop::collection::vec(select(RESIZING.to_vec()), 1..4), 0..7_usize, 0..7_usize);
    let result = TestRunner::new(config).run(&strategy, |(statements, m, n)| {
        let line =
            |(at, statement): (usize, &&str)| format!("t{} = {}\n", at + 1, statement.replace("$a", &format!("t{at}")));
        let text = format!("input t0: i32[M, N]\n{}", statements.iter().enumerate().map(line).collect::<String>());
        let run = |text: &str| -> Result<NdArray> {
            let graph = Program::parse(text)?.graph()?;
            let module = build(&Schedule::new(graph.outputs())?, graph.inputs(), &device)?;
            Ok(module.run([random_array(&[m, n], DType::I32, 0)])?.remove(0))
        };
        let fault = match (run(&text), run(&text.replace('M', &m.to_string()).replace('N', &n.to_string()))) {
            (Ok(open), Ok(fixed)) => tenweft_tests::difference(&open, &fixed, 0.0, 0.0),
            (Err(_), Err(_)) => None,
            (open, fixed) => Some(format!("gives {open:?}, but with fixed sizes {fixed:?}")),
        };
        prop_assert!(fault.is_none(), "{} with M = {m}, N = {n}\n{text}", fault.unwrap());
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}
