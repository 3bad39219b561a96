//! Tests the wording of errors.

use tenweft::prelude::*;

fn message(text: &str) -> String {
    Program::parse(&format!("input x: f32[13], m: f32[2, 3]\n{text}"))
        .and_then(|program| program.graph())
        .unwrap_err()
        .to_string()
}

#[test]
fn in_programs() {
    let programs = [
        "y[N] = x[N + 1] where N in 13",
        "y[N] = x[N - 1].when(N < 12, 0.0) where N in 13",
        "y = x + m",
        "y = m @ m",
        "y = sofmax(x)",
        "y = sum(x, keepdim=true)",
        "y[N] = m[N, K]",
        "y[N] = x[N + 1]",
        "y[N] = x[N] * m",
        "y = xx",
        "y = 0 < x < 1",
        "y = relu(x",
        "y[I] = x[I * I - I] where I in 5",
        "y[N] = x[N].when(N > 0, otherwise=0.0)",
        "y[N] = x[N].call(`clip`, mux=1)",
        "y = einsum('ii->i', expand_dims(x, 0))",
        "y = gather(m, 1, full([3, 1], 0, i64))",
        "y = stack([m, transpose(m)])",
        "y = max(x, x)",
        "y = pow(x, 2)",
        "y = cat([x, x])",
        "y = x > 0 and x < 1",
        "y = x if x > 0 else 0",
        "input n: f32[N]; y = reshape(n, [N / 2, 2])",
        "y = x; ouput y",
        "y = m.sum(1)",
        "y[N] -= m[N, K]",
    ];
    insta::assert_snapshot!(programs.map(message).join("\n\n"));
}

#[test]
fn a_bad_read_names_the_callers_line() {
    let x = te::placeholder("x", 4, DType::F32).unwrap();
    let line = line!() + 1;
    let result = te::compute("y", 4, |[i]| x.at(i * 2));
    let message = result.unwrap_err().to_string();
    assert!(message.contains("reaches 6") && message.contains(&format!("errors.rs:{line}:")), "{message}");
}

#[test]
fn misuse_of_compute_is_an_error() {
    let x = te::placeholder("x", (4, 4), DType::F32).unwrap();
    let mut escaped = None;
    te::compute("first", 4, |[i]| *escaped.insert(i)).unwrap();
    let cases = [
        (te::compute("y", 4, |[i]| x.at((i, escaped.unwrap()))), "another `compute`"),
        (te::compute("y", (4, 4), |[i]| x.at((i, i))), "rank 2"),
        (te::compute("y", 4, |[i]| x.at((i, i)) & 1), "not f32"),
        (te::compute("y", -1, |[i]| i), "negative"),
        (te::compute("y", 4, |[i]| te::sum(5, |[k]| x.at((i, k)))), "out of bounds"),
    ];
    for (result, words) in cases {
        assert!(result.as_ref().is_err_and(|error| error.to_string().contains(words)), "{result:?}");
    }
}

#[test]
fn a_read_that_depends_on_sizes_is_checked_on_each_call() -> Result<()> {
    let graph = Program::parse("input a: f32[M], b: f32[N]; y[I] = a[I].when(I < 3, b[I]) where I in M")?.graph()?;
    let cpu = Device::open("cpu")?;
    let module = compile(graph.inputs(), graph.outputs(), &cpu)?;
    let run = |m: usize, n: usize| module.run([cpu.zeros(m, DType::F32)?, cpu.zeros(n, DType::F32)?]);
    assert!(run(5, 5).is_ok() && run(3, 0).is_ok());
    assert_eq!(run(5, 4).unwrap_err().to_string(), "`b` (f32[N]) is read out of bounds (with M = 5, N = 4)");
    Ok(())
}

#[test]
fn an_index_that_may_overflow_is_refused() -> Result<()> {
    assert!(message("y[] += x[I * 1099511627773 % 11] where I in 9000000").contains("overflow"));
    let graph = Program::parse("input x: u8[N, 0]; y[] = N * 1099511627773 % 1000003")?.graph()?;
    let cpu = Device::open("cpu")?;
    let module = compile(graph.inputs(), graph.outputs(), &cpu)?;
    assert_eq!(module.run([cpu.zeros((1000, 0), DType::U8)?])?[0].item::<i64>()?, 1000 * 1099511627773 % 1000003);
    assert!(module.run([cpu.zeros((9_000_000, 0), DType::U8)?]).unwrap_err().to_string().contains("overflow"));
    Ok(())
}

#[test]
fn class_numbers_are_not_taken_for_probabilities() {
    assert!(message("input t: i64[3]; y = softmax_cross_entropy(m, t)").contains("one-hot"));
}
