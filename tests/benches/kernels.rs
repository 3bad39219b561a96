//! Times generated kernels on every device that is present: `cargo bench -p tenweft-tests`.

use criterion::{Bencher, BenchmarkId, Criterion};
use tenweft::prelude::*;
use tenweft_tests::{Problem, models};

/// The name and the text of each program to time.
fn programs() -> Vec<(&'static str, String)> {
    let square = |statement: &str| format!("input x: f32[1024, 1024]\n{statement}");
    let matmul = |dtype: &str| format!("input a: {dtype}[1024, 1024], b: {dtype}[1024, 1024]; y = a @ b");
    vec![
        ("matmul-1024", matmul("f32")),
        ("matmul-odd", "input a: f32[511, 383], b: f32[383, 257]; y = a @ b".to_owned()),
        ("matmul-f16", matmul("f16")),
        ("matmul-bf16", matmul("bf16")),
        ("matmul-f64", matmul("f64")),
        ("matmul-i32", matmul("i32")),
        ("matmul-run-time-sizes", "input a: f32[N, K], b: f32[K, M]; y = a @ b".to_owned()),
        ("sigmoid", square("y = sigmoid(x)")),
        ("softmax", square("y = softmax(x)")),
        ("split", square("a, b = split(x, 2, axis=1)")),
        ("lltm", models::lltm("64", 784, 128)),
        ("lstm", models::lstm(64, 28, 28, 128)),
        ("attention", models::attention(8, 512, 64)),
    ]
}

fn time_calls(bencher: &mut Bencher<'_>, problem: &Problem, inputs: &[NdArray], device: &Device) {
    let module = problem.module(&problem.auto(device), device);
    let mut outputs = module.run(inputs).unwrap();
    bencher.iter_custom(|calls| {
        let time = device.time(|| {
            for _ in 0..calls {
                module.run_into(inputs, &mut outputs)?;
            }
            Ok(())
        });
        time.unwrap()
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for (name, text) in programs() {
        let problem = Problem::new(&text, &[("N", 1024), ("K", 1024), ("M", 1024)]);
        for device in Device::all() {
            let id = BenchmarkId::new(name, &device);
            let inputs = problem.inputs_on(&device);
            criterion.bench_with_input(id, &inputs, |bencher, inputs| time_calls(bencher, &problem, inputs, &device));
        }
    }
    criterion.final_summary();
}
