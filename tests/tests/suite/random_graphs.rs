//! On random graphs of operators, the default schedule agrees with the evaluator.
//!
//! `GRAPHS` and `SEED` in the environment override the number of graphs and the seed.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{BACKENDS, Problem, filled, present, random_array, report, setting};

/// The expressions that a graph is made of. `$a` and `$b` are earlier tensors, and an expression that does not suit
/// those tensors is left out.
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

/// The expressions that a graph may end with.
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

/// An expression is left out unless its result has fewer elements than this.
const ELEMENT_LIMIT: usize = 200_000;

/// A run-time size never broadcasts, so a size is left open only if it is so large that it cannot shrink to 1.
const SMALLEST_OPEN_SIZE: usize = 33;

/// An expression, and the random numbers that pick its operands.
#[derive(Clone, Debug)]
struct Statement {
    expression: &'static str,
    a_choice: usize,
    b_choice: usize,
}

impl Statement {
    fn strategy(expressions: &[&'static str]) -> impl Strategy<Value = Self> + use<> {
        (select(expressions.to_vec()), any::<[u8; 2]>()).prop_map(|(expression, [a_choice, b_choice])| Self {
            expression,
            a_choice: a_choice.into(),
            b_choice: b_choice.into(),
        })
    }

    /// The line that defines `t{number}`. `$a` is one of the two latest tensors, and `$b` is any earlier tensor.
    fn line(&self, number: usize) -> String {
        let a = format!("t{}", number - 1 - self.a_choice % 2);
        let b = format!("t{}", self.b_choice % number);
        format!("t{number} = {}\n", self.expression.replace("$a", &a).replace("$b", &b))
    }
}

/// A random program over the inputs `t0` and `t1`, which both have the shape `[m, n]`.
#[derive(Debug)]
struct RandomGraph {
    statements: Vec<Statement>,
    m: usize,
    n: usize,
    dtypes: [DType; 2],
    /// Whether the program declares the size as a run-time size.
    is_m_open: bool,
    is_n_open: bool,
    /// Whether the inputs have a few NaNs and infinities.
    is_awkward: bool,
}

impl RandomGraph {
    fn strategy() -> impl Strategy<Value = Self> {
        let exact = prop::collection::vec(Statement::strategy(&EXACT), 1..9);
        let last = Statement::strategy(&LAST);
        let size = select(vec![0, 1, 2, 7, 16, 33, 70, 150]);
        let dtypes = [select(DType::ALL), select(DType::ALL)];
        (exact, last, [size.clone(), size], dtypes, any::<[bool; 3]>()).prop_map(
            |(mut statements, last, [m, n], dtypes, [is_m_fixed, is_n_fixed, is_awkward])| {
                statements.push(last);
                let is_m_open = !is_m_fixed && m >= SMALLEST_OPEN_SIZE;
                let is_n_open = !is_n_fixed && n >= SMALLEST_OPEN_SIZE;
                Self { statements, m, n, dtypes, is_m_open, is_n_open, is_awkward }
            },
        )
    }

    fn declaration(&self, rows: &str, columns: &str) -> String {
        let [first, second] = self.dtypes;
        format!("input t0: {first}[{rows}, {columns}], t1: {second}[{rows}, {columns}]\n")
    }

    /// The lines of the statements that suit their operands, and whose results are small enough.
    fn lines(&self) -> Vec<String> {
        let declaration = self.declaration(&self.m.to_string(), &self.n.to_string());
        let mut lines = Vec::new();
        for statement in &self.statements {
            let line = statement.line(lines.len() + self.dtypes.len());
            let program = Program::parse(&format!("{declaration}{}{line}", lines.concat())).unwrap();
            if program.graph().is_ok_and(|graph| is_small(&graph.outputs()[0])) {
                lines.push(line);
            }
        }
        lines
    }

    /// The program made of `lines`. Its outputs are the last tensor, and a tensor from the middle.
    fn text(&self, lines: &[String]) -> String {
        let rows = if self.is_m_open { "M".to_owned() } else { self.m.to_string() };
        let columns = if self.is_n_open { "N".to_owned() } else { self.n.to_string() };
        let last = lines.len() + self.dtypes.len() - 1;
        format!("{}{}output t{last}, t{}", self.declaration(&rows, &columns), lines.concat(), last / 2)
    }

    /// Says how the default schedule of `text` differs from the evaluator, if it does.
    fn fault(&self, text: &str, device: &Device) -> Option<String> {
        let mut problem = Problem::new(text, &[("M", self.m), ("N", self.n)]);
        for (seed, (_, array)) in (0..).zip(&mut problem.arrays) {
            *array = whole_numbers(array, seed, self.is_awkward);
        }
        let tolerance = if problem.graph.outputs()[0].dtype().bytes() == 2 { 1e-2 } else { 1e-5 };
        problem.fault(&problem.auto(device), device, tolerance)
    }
}

fn is_small(tensor: &Tensor) -> bool {
    tensor.shape().iter().filter_map(Size::as_usize).product::<usize>() < ELEMENT_LIMIT
}

/// An array like `like` of whole numbers from -4 to 4, with a few NaNs and infinities if `is_awkward`.
fn whole_numbers(like: &NdArray, seed: u64, is_awkward: bool) -> NdArray {
    let noise = random_array(like.shape(), DType::F64, seed);
    let noise = noise.host().unwrap();
    filled(like.shape(), like.dtype(), |position| match noise.get(position).to_f64() {
        0.995.. if is_awkward && like.dtype().is_float() => {
            Scalar::Float([f64::NAN, f64::INFINITY, f64::NEG_INFINITY][position % 3])
        }
        value => Scalar::Int((value * 5.0) as i64),
    })
}

fn seeded_runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(setting("SEED", 1));
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 100, ..Config::default() })
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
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

fn check_auto(usual_cases: u32, devices: Vec<Device>) {
    let cases = setting("GRAPHS", usual_cases);
    let operator_count = Cell::new(0);
    let result = seeded_runner(cases).run(&(RandomGraph::strategy(), select(devices)), |(graph, device)| {
        let lines = graph.lines();
        operator_count.set(operator_count.get() + lines.len());
        let text = graph.text(&lines);
        let fault = graph.fault(&text, &device);
        prop_assert!(fault.is_none(), "{} on {device} with M = {}, N = {}\n{text}", fault.unwrap(), graph.m, graph.n);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    report(&format!("{cases} random graphs: {} operators", operator_count.get()));
    // The test would prove little if most statements were left out.
    assert!(operator_count.get() >= 3 * cases as usize);
}

/// Each expression keeps a matrix a matrix, and none broadcasts, which a run-time size does not do. `M` and `N` are the
/// input's sizes.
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

/// A program that applies each expression to the result of the expression before.
fn chain(expressions: &[&str]) -> String {
    let mut text = "input t0: i32[M, N]\n".to_owned();
    for (number, expression) in expressions.iter().enumerate() {
        text += &format!("t{} = {}\n", number + 1, expression.replace("$a", &format!("t{number}")));
    }
    text
}

/// Runs a program without a schedule, on a seeded `i32` input of this shape.
fn run_unscheduled(text: &str, shape: &[usize], device: &Device) -> Result<NdArray> {
    let graph = Program::parse(text)?.graph()?;
    let module = build(&Schedule::new(graph.outputs())?, graph.inputs(), device)?;
    Ok(module.run([random_array(shape, DType::I32, 0)])?.remove(0))
}

#[test]
fn run_time_sizes_give_what_fixed_ones_do() {
    let evaluator = Device::open("reference").unwrap();
    let strategy = (prop::collection::vec(select(RESIZING.to_vec()), 1..4), 0..7_usize, 0..7_usize);
    let result = seeded_runner(setting("GRAPHS", 200)).run(&strategy, |(expressions, m, n)| {
        let text = chain(&expressions);
        let fixed_text = text.replace('M', &m.to_string()).replace('N', &n.to_string());
        let open = run_unscheduled(&text, &[m, n], &evaluator);
        let fixed = run_unscheduled(&fixed_text, &[m, n], &evaluator);
        let fault = match (open, fixed) {
            (Ok(open), Ok(fixed)) => tenweft_tests::difference(&open, &fixed, 0.0, 0.0),
            (Err(_), Err(_)) => None,
            (open, fixed) => Some(format!("gives {open:?}, but with fixed sizes {fixed:?}")),
        };
        prop_assert!(fault.is_none(), "{} with M = {m}, N = {n}\n{text}", fault.unwrap());
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}
