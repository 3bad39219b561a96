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

/// Times appending one row to a cache of `capacity` rows, at a position that changes with each call.
fn time_appends(bencher: &mut Bencher<'_>, capacity: usize, device: &Device) -> Result<()> {
    let text = "input n: size, row: f32[1, 1024], cache: f32[CAPACITY, 1024]
        kept = assign(cache, slice_scatter(cache, row, 0, n))";
    let graph = Program::parse(text)?.graph()?;
    let module = compile(graph.inputs(), graph.outputs(), device)?;
    let row = device.zeros((1, 1024), DType::F32)?;
    let mut cache = [device.zeros((capacity, 1024), DType::F32)?];
    // The last 64 rows take turns, so that the rows written stay in the processor's cache at either capacity.
    let mut positions = (capacity - 64..capacity).cycle();
    bencher.iter_custom(|calls| {
        let time = device.time(|| {
            for position in positions.by_ref().take(calls as usize) {
                module.run_in_place([&NdArray::size(position)?, &row], &mut cache)?;
            }
            Ok(())
        });
        time.unwrap()
    });
    Ok(())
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
    for device in Device::all() {
        for capacity in [64, 4096] {
            let id = BenchmarkId::new(format!("append-{capacity}"), &device);
            criterion.bench_with_input(id, &capacity, |bencher, &rows| time_appends(bencher, rows, &device).unwrap());
        }
    }
    criterion.final_summary();
}
