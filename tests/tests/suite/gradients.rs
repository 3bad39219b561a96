//! Tests gradients against finite differences in `f64`.

use std::cell::Cell;

use ndarray::array;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenweft::check_gradients;
use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu, random_array, report, setting};

fn reference() -> Device {
    Device::open("reference").unwrap()
}

/// Checks the gradient of the first output by the evaluator, and then the CPU's against the evaluator's.
fn check(problem: &Problem, on_cpu: bool) -> Result<()> {
    let y = &problem.graph.outputs()[0];
    let inputs = problem.graph.inputs();
    check_gradients(y, inputs.iter().zip(problem.inputs()), &reference())?.require(1e-6)?;
    let gradients = te::grad(y, inputs.iter().filter(|input| input.dtype().is_float()))?;
    let run = |device: &Device| compile(inputs, &gradients, device)?.run(problem.inputs());
    if on_cpu {
        let got = run(&cpu())?;
        let want = run(&reference())?;
        let fault = got.iter().zip(&want).find_map(|(got, want)| tenweft_tests::scaled_difference(got, want, 1e-9));
        return fault.map_or(Ok(()), |fault| Err(Error::invalid(fault)));
    }
    Ok(())
}

/// These indices range over the axes `I` and `K`, whose extents are 5 and 3.
const INDICES: [&str; 22] = [
    "I",
    "K",
    "I + K",
    "2 * I + K",
    "3 * I + K",
    "I + 2 * K",
    "2 * I + 2 * K",
    "3 * I - K",
    "I - K",
    "4 - I",
    "I + 2",
    "2",
    "I // 2",
    "I % 3",
    "(I + K) // 2",
    "(3 * I + K) % 4",
    "(3 * I + K) // 4",
    "I * K",
    "min(I + K, 4)",
    "abs(I - 2)",
    "n[I] % 4",
    "n[K] % 4 + I",
];

/// These are functions of two reads, `$a` and `$b`.
const FUNCTIONS: [&str; 20] = [
    "$a * $b",
    "$a - $b",
    "$a / ($b * $b + 1)",
    "tanh($a) * exp($b)",
    "sigmoid($a * $b)",
    "softplus($a) + gelu($b)",
    "sin($a) * cos($b)",
    "log($a * $a + 1) * log1p(abs($b))",
    "($a * $a + 1) ** $b",
    "$a ** 3",
    "max($a, $b + 0.001)",
    "relu($a + 0.001) * silu($b)",
    "sqrt($a).when($a > 0.01, $b)",
    "atan($a) + tan($b)",
    "asin($a * 0.5) * acos($b * 0.5)",
    "elu($a) * erf($b)",
    "rsqrt($a * $a + 1) + expm1($b)",
    "($a + 3.01) % ($b + 2.003)",
    "$a.when(I > K, $b * $b)",
    "clip($a, $b - 0.001, 0.5)",
];

/// A read of a matrix at two of the [`INDICES`].
#[derive(Debug)]
struct RandomRead {
    matrix: &'static str,
    row: &'static str,
    column: &'static str,
}

impl RandomRead {
    fn strategy() -> impl Strategy<Value = Self> {
        let index = select(INDICES.to_vec());
        (select(vec!["x", "z"]), [index.clone(), index]).prop_map(|(matrix, [row, column])| Self {
            matrix,
            row,
            column,
        })
    }

    /// The read, under a guard that keeps it inside a matrix of this shape.
    fn text(&self, rows: &str, columns: &str) -> String {
        let Self { matrix, row, column } = self;
        format!(
            "{matrix}[{row}, {column}].when([{row} >= 0, {row} < {rows}, {column} >= 0, {column} < {columns}], 0.3)"
        )
    }
}

/// A reduction over a function of two reads from `[m, n]` matrices.
#[derive(Debug)]
struct RandomReduction {
    a: RandomRead,
    b: RandomRead,
    function: &'static str,
    reducer: &'static str,
    m: usize,
    n: usize,
    has_fixed_sizes: bool,
    /// Whether the program holds a gradient, so that the check covers a second derivative.
    is_second_order: bool,
}

impl RandomReduction {
    fn strategy() -> impl Strategy<Value = Self> {
        let reads = [RandomRead::strategy(), RandomRead::strategy()];
        let reducer = select(vec!["+=", "+=", ">=", "*="]);
        let size = select(vec![1, 5, 8, 15]);
        (reads, select(FUNCTIONS.to_vec()), reducer, [size.clone(), size], any::<[bool; 2]>()).prop_map(
            |([a, b], function, reducer, [m, n], [has_fixed_sizes, is_second_order])| Self {
                a,
                b,
                function,
                reducer,
                m,
                n,
                has_fixed_sizes,
                is_second_order,
            },
        )
    }

    fn text(&self) -> String {
        let rows = if self.has_fixed_sizes { self.m.to_string() } else { "M".to_owned() };
        let columns = if self.has_fixed_sizes { self.n.to_string() } else { "N".to_owned() };
        let a = self.a.text(&rows, &columns);
        let b = self.b.text(&rows, &columns);
        let value = self.function.replace("$a", &a).replace("$b", &b);
        let reducer = self.reducer;
        let mut text = format!(
            "input x: f64[{rows}, {columns}], z: f64[{rows}, {columns}], n: i32[5]
            s[I] {reducer} {value} + K * 0.01 where I in 5, K in 3
            y = sin(s + arange(5))"
        );
        if self.is_second_order {
            text += "\nd = grad(y, [x]); e = sin(d)";
        }
        text
    }
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn random_index_expressions() {
    let cases = setting("GRAPHS", 80);
    let rng_seed = RngSeed::Fixed(setting("SEED", 1));
    let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 200, ..Config::default() };
    let number = Cell::new(0);
    let result = TestRunner::new(config).run(&RandomReduction::strategy(), |reduction| {
        let RandomReduction { m, n, .. } = reduction;
        let text = reduction.text();
        number.set(number.get() + 1);
        let outcome = check(&Problem::new(&text, &[("M", m), ("N", n)]), number.get() % 10 == 0);
        prop_assert!(outcome.is_ok(), "{}\nM = {m}, N = {n}\n{text}", outcome.unwrap_err());
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    report(&format!("{cases} random gradients"));
}

#[test]
fn operators_with_fixed_and_run_time_sizes_twice_over() {
    let expressions = [
        "reshape(transpose(x), [M, N]) * x",
        "reshape(x, [-1]) * arange(M * N)",
        "concatenate(split(x, [1, 3], 1), 1) * x",
        "repeat(x, 2, 1) * tile(x, [1, 2])",
        "cumsum(x * x, 0) * flip(cumsum(x, 1), 1)",
        "layer_norm(x, w, w) + rms_norm(x, w) + l2_normalize(x, 0)",
        "softmax(x, 0) * log_softmax(x) + prod(x, 0) + max(x, 1, true)",
        "take(x, i % 3, 1) * gather(x, 1, broadcast_to(i % 2, [M, 4]))",
        "conv2d(reshape(x, [1, 1, M, N]), reshape(v, [2, 1, 3, 2]), stride=[2, 3], padding=2)",
        "conv2d(reshape(stack([x, x * x]), [1, 2, M, N]), reshape(v, [2, 1, 2, 3]), dilation=2, groups=2, stride=2, padding=1)",
        "max_pool2d(x, 2, 1) * avg_pool2d(x, 2, 1)",
        "sparse_matmul(v, arange(12) % M, arange(4) * 3 + 1, x)",
        "einsum('ij,kj,k->i', x, x, sum(x, 1))",
    ];
    for expression in expressions {
        for [m, n] in [["5", "6"], ["M", "N"]] {
            let text = format!("input x: f64[M, N], w: f64[N], v: f64[12], i: i32[4]; y = sin({expression})")
                .replace('M', m)
                .replace('N', n);
            for (text, on_cpu) in [(text.clone(), m == "5"), (text + "; d = grad(y, [x]); e = d * d", false)] {
                check(&Problem::new(&text, &[("M", 5), ("N", 6)]), on_cpu)
                    .unwrap_or_else(|error| panic!("{error}\n{text}"));
            }
        }
    }
}

#[test]
fn a_weight_that_every_step_uses_gets_one_product() -> Result<()> {
    let steps: String = (0..9).map(|t| format!("h{} = tanh(dense(h{t}, w, b))\n", t + 1)).collect();
    let text = format!("input h0: f64[B, 3], w: f64[3, 3], b: f64[3]\n{steps}");
    let problem = Problem::new(&text, &[("B", 2)]);
    let stages = Schedule::new(te::grad(&problem.graph.outputs()[0], problem.graph.inputs())?)?.stages();
    assert_eq!(stages.iter().filter(|stage| stage.name() == "d_w" && stage.stage().extents().len() == 4).count(), 1);
    check(&problem, true)?;
    check(&Problem::new(&(text + "d = grad(h9, [w]); e = d * d"), &[("B", 2)]), false)
}

#[test]
fn scatters_give_the_gradient_to_what_they_keep() -> Result<()> {
    for operator in ["=.", "+=."] {
        let text = format!(
            "input t: f64[4, 3], x: f64[7, 3], i: i32[7]; t[i[I] % 3, J] {operator} x[I, J] * x[I, 0]; y = sin(t)"
        );
        check(&Problem::new(&text, &[]), true)?;
        check(&Problem::new(&(text + "; d = grad(y, [x]); e = d * d"), &[]), false)?;
    }
    Ok(())
}

#[test]
fn combiners_of_ones_own() -> Result<()> {
    for (length, size) in [(1, Size::from(1)), (7, Size::from(7)), (5, te::var("n")), (0, te::var("n"))] {
        let x = te::placeholder("x", (2, &size), DType::F64)?;
        let y = te::compute("y", 2, |[i]| {
            let identity = [Expr::from(-1e30), 0.0.into()];
            let [peak, total] = te::reduce(
                &size,
                |[k]| [x.at((i, k)), Expr::from(1.0).cast(DType::F64)],
                identity,
                |[a, s], [b, t]| {
                    let peak = a.max(&b);
                    [peak.clone(), s * (a - &peak).exp() + t * (b - &peak).exp()]
                },
            );
            peak + total.log()
        })?;
        let running = te::scan("running", &x, 1, |before, element| (before * 0.5 + element).tanh())?;
        let twice = topi::sin(te::grad(topi::sin(&running)?, [&x])?.remove(0))?;
        for y in [y, running, twice] {
            check_gradients(y, [(&x, random_array(&[2, length], DType::F64, 1))], &reference())?.require(1e-6)?;
        }
    }
    Ok(())
}

fn values(text: &str, x: ndarray::Array1<f32>) -> Result<Vec<f32>> {
    let graph = Program::parse(&format!("input x: f32[{}]; {text}", x.len()))?.graph()?;
    let results = compile(graph.inputs(), graph.outputs(), &cpu())?.run([cpu().upload(&x)?])?;
    Ok(results[0].to_ndarray::<f32>()?.into_iter().collect())
}

#[test]
fn kinks_and_sides_that_are_not_taken() -> Result<()> {
    assert_eq!(
        values("s = sqrt(x); d = grad(where(x > 0, s * s * s, 0), [x])", array![4.0, 0.0, -1.0])?,
        [3.0, 0.0, 0.0]
    );
    assert_eq!(values("d = grad(clip(x, 0, 1) + sign(x), [x])", array![0.0, 1.0, 2.0])?, [1.0, 1.0, 0.0]);
    assert_eq!(values("g = grad(softplus(x), [x]); d = grad(g, [x])", array![0.0, -1000.0, 1000.0])?, [0.25, 0.0, 0.0]);
    assert_eq!(values("g = grad(prod(x), [x]); d = grad(g, [x])", array![0.0, 0.0, 3.0])?, [3.0, 3.0, 0.0]);
    assert_eq!(values("d = grad(cast(x, f16) * 3, [x])", array![1.0])?, [3.0]);
    let bad = values("d = grad(take(x, arange(3)), [x])", array![1.0, 2.0]).unwrap_err();
    assert!(bad.to_string().contains("out of range"), "{bad}");
    Ok(())
}

#[test]
fn a_wrong_gradient_is_reported() -> Result<()> {
    let x = te::placeholder("x", 2, DType::F64)?;
    let y = te::compute("y", 2, |[i]| x.at(i).with_slopes([]) * x.at(i))?;
    let check = check_gradients(y, [(&x, cpu().upload(&array![0.0, 3.0])?)], &cpu())?;
    assert!(
        check
            .require(1e-6)
            .unwrap_err()
            .to_string()
            .starts_with("the gradient of `x` at [1] is 3, and differences give")
    );
    Ok(())
}

#[test]
fn a_gradient_has_about_the_work_of_its_forward_pass() -> Result<()> {
    let work = |outputs: &[Tensor]| -> i128 {
        let stages = Schedule::new(outputs).unwrap().stages().into_iter().filter(|stage| !stage.stage().is_given());
        stages.map(|stage| stage.stage().extents().iter().map(|extent| extent.constant()).product::<i128>()).sum()
    };
    let parts: Vec<String> = (0..64).map(|n| format!("p{n}")).collect();
    let programs = [
        "y = conv2d(x, w, stride=2, padding=1)".to_owned(),
        "y = conv2d(x, reshape(w, [16, 8, 3, 3]), dilation=2, groups=2)".to_owned(),
        "y = reshape(x, [64, -1]) * 2".to_owned(),
        "y = repeat(x, 4, 1)".to_owned(),
        "y = take(x, arange(100) % 64, 3)".to_owned(),
        format!("{} = split(x, 64, 3); y = {}", parts.join(", "), parts.join(" * ")),
    ];
    for text in programs {
        let graph = Program::parse(&format!("input x: f32[2, 16, 64, 64], w: f32[8, 16, 3, 3]; {text}"))?.graph()?;
        let forward = work(graph.outputs());
        let backward = work(&te::grad(&graph.outputs()[0], &graph.inputs()[..1])?);
        assert!(backward <= 4 * forward, "{backward} against {forward}: {text}");
    }
    Ok(())
}

#[test]
fn a_window_of_a_run_time_size_is_summed_over_its_taps() -> Result<()> {
    let text = "input x: f64[N], w: f64[K]; y[I] += x[I + J] * w[J] where I in N - K + 1";
    let problem = Problem::new(text, &[("N", 9), ("K", 3)]);
    let x = &problem.graph.inputs()[0];
    let w = &problem.graph.inputs()[1];
    let stages = Schedule::new(te::grad(&problem.graph.outputs()[0], [x])?)?.stages();
    assert!(stages.iter().any(|stage| stage.stage().extents() == [x.extents(), w.extents()].concat()));
    check(&problem, true)
}
