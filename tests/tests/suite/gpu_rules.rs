//! Tests the default schedules for GPUs.

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_abi::{Backend, Limits};
use tenweft_tests::{Problem, gpus, models};

fn problem(text: &str) -> Problem {
    Problem::new(text, &[("M", 70), ("K", 75), ("N", 140)])
}

/// Gives `auto` for a GPU so small that the rules take large tiles, and then for the target itself if that differs.
fn schedules(problem: &Problem, target: &Target) -> Vec<Schedule> {
    let targets = [target.clone().with_threads(1), target.clone()];
    let mut schedules = Vec::from(targets.map(|target| schedule::auto(problem.graph.outputs(), &target).unwrap()));
    schedules.dedup_by(|a, b| a.trace() == b.trace());
    schedules
}

/// Checks that each program's source for `sm_90` has the text beside it, which needs no GPU, and then its results on
/// each architecture that a GPU here runs.
fn check(programs: &[(&str, &str)]) {
    let latest: Target = "cuda:sm_90".parse().unwrap();
    for &(text, expected) in programs {
        let problem = problem(text);
        let source = |schedule| lower(schedule, problem.graph.inputs(), &latest).unwrap().source();
        let schedules = schedules(&problem, &latest);
        assert!(schedules.iter().any(|schedule| source(schedule).contains(expected)), "no `{expected}` for {text}");
    }
    let devices = gpus("GPU rules", &["cuda"]).into_iter().chain(Device::open("cuda:sm_80"));
    for (number, device) in devices.enumerate() {
        let fault = |&(text, _): &(&str, &str)| {
            let problem = problem(text);
            let tolerance = if text.contains("f16") { 1e-2 } else { 1e-4 };
            let schedules = schedules(&problem, device.target());
            let wrong = schedules.iter().find_map(|schedule| problem.fault(schedule, &device, tolerance));
            wrong.map(|fault| format!("on {device}: {fault}\n{text}"))
        };
        // Only tensor cores differ between architectures.
        let chosen = programs
            .par_iter()
            .filter(|program| device.to_string() != "cuda:sm_80" || number == 0 || program.0.contains("f16"));
        assert_eq!(chosen.filter_map(fault).collect::<Vec<_>>().join("\n"), "");
    }
}

#[test]
fn element_wise_stages() {
    check(&[
        ("input x: f32[33, 101], b: f32[101]; y = sigmoid(x) + b", "f32x4"),
        ("input x: f32[M, N], b: f32[N]; y = x * b", "f32x4"),
        ("input x: bf16[5000]; y = strided_slice(x, [3], [4999]) + strided_slice(x, [0], [4996])", "bf16x8"),
        ("input x: f32[3, 70, 130]; y = transpose(x, [0, 2, 1]) + 1", "__shared__"),
        ("input x: i64[M, N]; y = transpose(x)", "__shared__"),
        ("input x: f32[40, 50], z: f32[40, 3]; y = concatenate([x, z, x, x, z], 1)", "threadIdx"),
        ("input x: f32[M, N]; y = cumsum(x, 0) + cumsum(x, 1)", "threadIdx"),
        ("input x: f32[M, N], i: u8[M]; y = full([256, N], 1.0); y[i[I], J] +=. x[I, J] * 2", "add_atomically"),
        ("input x: f32[M, N], i: u8[M]; y = full([256, N], 0.5); y[i[I], J] >=. x[I, J]", "max_atomically"),
        ("input x: i16[500], i: u8[500]; y = full([256], 1, i16); y[i[I]] +=. x[I]", "for ("),
    ]);
}

#[test]
fn long_scans() {
    check(&[
        ("input x: f32[4099]; y = cumsum(x, 0)", "_totals"),
        ("input x: i32[257, 3]; y = cumsum(x, 0)", "_totals"),
        ("input x: f32[2, N]; y = cumsum(x, 1)", "_totals"),
        ("input x: f32[300]; y = grad(sum(cumsum(x, 0) * x), [x])", "_totals"),
    ]);
}

#[test]
fn reductions() {
    check(&[
        ("input x: f32[9, 1003]; y = softmax(x)", "shuffle"),
        ("input x: f32[M, N], g: f32[N]; y = layer_norm(x, g, g)", "shuffle"),
        ("input x: f32[300, 37]; y = log_softmax(x, 0)", "__syncthreads"),
        ("input x: f32[6, 5, 7, 8]; y = x - mean(x, [0, 2, 3], true)", "shuffle"),
        ("input x: f32[7, 5000]; y = argmax(x, 1)", "shuffle"),
        ("input x: f32[200003]; y = sum(x); z = argmin(x); output y, z", "partial"),
        ("input x: f32[5001, 40]; y = sum(x, 0)", "partial"),
        ("input x: f32[N]; y = softmax(x)", "partial"),
        ("input x: f32[M, N]; y = softmax(strided_slice(x, [0, 0], [50, 100]), 0)", "threadIdx"),
        ("input x: f32[2, 3, 17, 19]; y = avg_pool2d(x, 3, 2, 1)", "threadIdx"),
        ("input x: f32[300], w: f32[300, 50]; y = relu(x @ w)", "threadIdx"),
    ]);
}

#[test]
fn products() {
    check(&[
        ("input a: f32[130, 150], b: f32[150, 260]; y = a @ b", "copy_ahead<16>"),
        ("input a: f32[M, K], b: f32[N, K], c: f32[N]; y = relu(dense(a, b, c))", "copy_ahead<4>"),
        ("input a: f32[M, K], b: f32[K, N]; y = a @ b", "copy_ahead<16>"),
        ("input a: f32[3, 33, 35]; y = matmul(a, a, transpose_a=true)", "copy_ahead"),
        ("input a: f32[5, 4608], b: f32[4608, 9]; y = tanh(a @ b * 0.01)", "partial"),
        ("input a: f64[6, 9001], b: f64[9001, 7]; y = a @ b", "copy_ahead<8>"),
        ("input a: f32[40, 21], b: f32[21, 50]; y[I, J] <= a[I, L] + b[L, J]", "copy_ahead"),
        ("input a: i8[20, 33], b: i8[33, 40]; y = a @ b", "__shared__"),
        (
            "input x: f32[2, 31, 15, 18], w: f32[12, 31, 3, 3]; y = relu(conv2d(x, w, stride=2, padding=1))",
            "copy_ahead",
        ),
        (&models::attention(2, 40, 24), "copy_ahead"),
    ]);
}

#[test]
fn tensor_cores() {
    check(&[
        ("input a: bf16[128, 328], b: bf16[328, 256]; y = a @ b", "m64n256k16"),
        ("input a: f16[130, 72], b: f16[140, 72], c: f16[140]; y = relu(dense(a, b, c))", "wgmma"),
        ("input a: bf16[70, 66], b: bf16[70, 67]; y = matmul(a, b, transpose_a=true)", "wgmma"),
        ("input a: bf16[M, K], b: bf16[K, N]; y = a @ b", "wgmma"),
        ("input a: f16[2, 40, 40]; y = a @ a", "load_operand_f16"),
        ("input a: bf16[70, 64], b: bf16[64, 75]; y[I, J] += a[I, L].cast(f32) * b[L, J].cast(f32)", "staged"),
        ("input a: bf16[16, 4096], b: bf16[4096, 20]; y = a @ b", "load_operand_bf16"),
        ("input a: u8[40, 70], b: i8[70, 50]; y = matmul(a, b, out_dtype=i32)", "s32.u8.s8.s32"),
        ("input a: i8[33, K], b: u8[20, K]; y[I, J] += b[J, L].cast(i32) * a[I, L].cast(i32)", "s32.s8.u8.s32"),
        ("input a: i8[64, 32]; y = matmul(a, a, transpose_a=true, out_dtype=i32)", "s32.s8.s8.s32"),
        (&models::convolution("bf16", 1, 20, 18), "load_operand_bf16"),
    ]);
}

#[test]
fn launches() -> Result<()> {
    let expected = [
        (models::lltm("64", 784, 128), 1),
        (models::lltm("B", 784, 128), 1),
        // The layers are too shallow to be split along their depths.
        (models::mlp(64, &[256, 256, 256, 10]), 3),
        (models::lstm(64, 28, 28, 128), 28),
        ("input x: f32[1024, 1024]; y = softmax(x)".to_owned(), 1),
        ("input x: f32[B, N]; y = softmax(x)".to_owned(), 1),
        ("input x: f32[1024]; y = softmax(x)".to_owned(), 1),
        ("input x: bf16[64, 4096], g: bf16[4096]; y = layer_norm(x, g, g)".to_owned(), 1),
        ("input x: f32[100000000]; y = sum(x)".to_owned(), 2),
    ];
    for (text, count) in expected {
        for target in ["cuda:sm_75", "cuda:sm_80", "cuda:sm_90"] {
            let graph = Program::parse(&text)?.graph()?;
            let target = target.parse()?;
            let lowered = lower(&schedule::auto(graph.outputs(), &target)?, graph.inputs(), &target)?;
            assert_eq!(lowered.launch_count(), count, "{target}: {text}");
        }
    }
    Ok(())
}

/// The programs are only lowered, so the shapes can be large.
#[test]
fn every_architecture_accepts_awkward_products() {
    let programs = [
        "input x: bf16[64, 256], w: bf16[1024, 512]; y = dense(concatenate([x, x], 1), w)",
        "input x: i64[500, 700]; y = transpose(x)",
        "input x: i64[3, 100000]; y = argmax(x, 1); z = layer_norm(cast(x, f32), full([100000], 1.0), full([100000], 0.0)); output y, z",
        "input x: f16[32, 32]; y = x @ full([32, 32], 1, f16)",
        "input a: f32[96, 100, 64], b: f32[96, 64, 512]; z = relu(a @ b)",
        "input a: f32[64, 100000], b: f32[64, 64]; y[I, J] += a[I, K * 1024] * b[K, J]",
        "input x: f32[1, 64, 512, 512], w: f32[64, 64, 7, 7]; y = conv2d(x, w, stride=16, dilation=16)",
        "input a: f32[4800000], b: f32[4096, 201]; y[I, J] += a[I * 4096 + K] * b[K, J] where I in 1000",
        "input x: f32[B, C, 14, 14], w: f32[512, C, P, P]; y = conv2d(x, w, stride=16)",
        "input x: f32[N, C, 4, 3], w: f32[1, C, P, Q], u: f32[1, J]
        y = relu(einsum('nihw,ij->jnhw', conv2d(x, w, none, [1, 2], [1, 2, 1, 2], 2), u))",
    ];
    let named = ["cuda:sm_75", "cuda:sm_80", "cuda:sm_86", "cuda:sm_90", "rocm", "opencl", "metal"];
    let mut targets = Vec::from(named.map(|name| name.parse::<Target>().unwrap()));
    // These limits are the least that Vulkan promises.
    let least = Limits {
        block_threads: 128,
        block_shape: [128, 128, 64],
        shared_bytes: 16 << 10,
        buffers: 3,
        ..*targets[6].limits()
    };
    targets.push(Target::gpu(Backend::Vulkan, 4, least));
    for (text, target) in programs.iter().flat_map(|text| targets.iter().map(move |target| (text, target))) {
        let graph = Program::parse(text).unwrap().graph().unwrap();
        let lowered = schedule::auto(graph.outputs(), target).and_then(|s| lower(&s, graph.inputs(), target));
        assert!(lowered.is_ok(), "{target}: {}\n{text}", lowered.unwrap_err());
    }
}
