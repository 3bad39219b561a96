//! The programs that `gpu-check` times, each of which is a row of its table. A test compiles them for each architecture.

use tenweft::prelude::*;
use tenweft_schedule::{Choices, auto_with};

use crate::models;

/// A program to time, and what to time it beside.
pub struct Workload {
    /// The name of the row.
    pub name: String,
    /// The name of the device that the program is built for.
    pub device: &'static str,
    /// The precision of that device.
    pub precision: Precision,
    /// A parameter of the tuner, and the option that is taken for it wherever it is offered.
    pub choice: Option<(&'static str, &'static str)>,
    /// The program's text.
    pub program: String,
    /// What the program is compared with.
    pub peer: Peer,
    /// The most that a result may be wrong by, as a share of its norm.
    pub tolerance: f64,
}

/// What a workload is compared with.
pub enum Peer {
    /// cuBLAS's product of the first two inputs.
    Product,
    /// A copy that moves as many bytes as the inputs, the params and the outputs have.
    Copy,
    /// Nothing, but a call has this many operations.
    Operations(usize),
    /// Nothing.
    None,
}

/// Rows, depth and columns.
const PRODUCT_SHAPES: [[usize; 3]; 5] = [[4096; 3], [1024; 3], [2000, 1000, 3000], [64, 4096, 4096], [128, 65536, 128]];

impl Workload {
    /// A workload with the default schedule. Results of 16 bits may round the other way.
    fn new(name: String, program: String, peer: Peer) -> Self {
        let tolerance = if program.contains("f16") { 5e-3 } else { 1e-4 };
        Self { name, device: "cuda", precision: Precision::Exact, choice: None, program, peer, tolerance }
    }

    /// The workload's schedule. It is an error if the target does not offer the workload's choice.
    pub fn schedule(&self, outputs: &[Tensor], target: &Target) -> Result<Schedule> {
        let target = target.clone().with_precision(self.precision);
        let (default, decisions) = auto_with(outputs, &target, &Choices::new())?;
        let Some((name, option)) = self.choice else { return Ok(default) };
        let mut choices = Choices::new();
        for (parameter, decision) in decisions {
            if parameter.name == name && decision.options.iter().any(|offered| offered == option) {
                choices.insert(parameter, option.to_owned());
            }
        }
        if choices.is_empty() {
            return Err(Error::unavailable(format!("{target} does not offer {option} for `{name}` here")));
        }
        Ok(auto_with(outputs, &target, &choices)?.0)
    }
}

/// Every workload, in the order of the table.
pub fn all() -> Vec<Workload> {
    [products(), attention(), memory_bound_kernels(), networks()].into_iter().flatten().collect()
}

fn products() -> Vec<Workload> {
    let mut workloads = Vec::new();
    for [m, k, n] in PRODUCT_SHAPES {
        let product = |kind: &str, dtype: &str| {
            let program = format!("input a: {dtype}[{m}, {k}], b: {dtype}[{k}, {n}]; y = a @ b");
            Workload::new(format!("gemm-{kind}-{m}x{k}x{n}"), program, Peer::Product)
        };
        let of_bytes =
            format!("input a: i8[{m}, {k}], b: i8[{n}, {k}]; y = matmul(a, b, transpose_b=true, out_dtype=i32)");
        workloads.extend([
            product("f32", "f32"),
            product("bf16", "bf16"),
            product("f16", "f16"),
            // An sm_80 has no warpgroups, so its products use `mma.sync` even when a newer GPU runs them.
            Workload { device: "cuda:sm_80", ..product("mma-bf16", "bf16") },
            Workload { choice: Some(("pipeline", "2x256x4")), ..product("pipeline-256-bf16", "bf16") },
            Workload { choice: Some(("pipeline", "2x128x6")), ..product("pipeline-128-bf16", "bf16") },
            Workload { precision: Precision::Tf32, tolerance: 2e-3, ..product("tf32", "f32") },
            Workload {
                tolerance: 0.0,
                ..Workload::new(format!("gemm-i8-{m}x{k}x{n}"), of_bytes, Peer::Operations(2 * m * k * n))
            },
        ]);
    }
    workloads
}

fn attention() -> Vec<Workload> {
    let [heads, length, width] = [32, 4096, 128];
    let product_operations = 2 * heads * length * length * width;
    let attention = |name: &str, dtype: &str, ending: &str, operations: usize| {
        let shape = format!("{dtype}[{heads}, {length}, {width}]");
        let program = format!("input q: {shape}, k: {shape}, v: {shape}\n{ending}");
        let workload = Workload::new(format!("attention-{name}"), program, Peer::Operations(operations));
        // The CPU rounds the weights at another point, and none of the gradients' factors.
        Workload { tolerance: 3.0 * workload.tolerance, ..workload }
    };
    let plain = "y = attention(q, k, v)";
    let causal = "y = attention(q, k, v, causal=true)";
    let training = format!("{causal}; dq, dk, dv = grad(sum(cast(y, f32) ** 2), [q, k, v]); output dq, dk, dv");
    let by_warpgroups = Some(("stream", "2x64x128"));
    let one_query =
        "input q: bf16[8, 4, 1, 128], k: bf16[8, 1, 32768, 128], v: bf16[8, 1, 32768, 128]; y = attention(q, k, v)";
    // As is usual, a causal mask halves the count, and a gradient counts as five products.
    vec![
        attention("bf16", "bf16", plain, 2 * product_operations),
        attention("causal-bf16", "bf16", causal, product_operations),
        Workload { choice: by_warpgroups, ..attention("wgmma-bf16", "bf16", plain, 2 * product_operations) },
        Workload { choice: by_warpgroups, ..attention("wgmma-causal-bf16", "bf16", causal, product_operations) },
        attention("training-causal-bf16", "bf16", &training, 7 * product_operations / 2),
        attention("f32", "f32", plain, 2 * product_operations),
        Workload {
            tolerance: 1.5e-2,
            ..Workload::new("attention-one-query".to_owned(), one_query.to_owned(), Peer::Copy)
        },
    ]
}

fn memory_bound_kernels() -> Vec<Workload> {
    let statements = [
        ("mul", "input z: f32[16384, 4096]; y = x * z"),
        ("sigmoid", "y = sigmoid(x)"),
        ("cast", "y = cast(x, bf16)"),
        ("row-sum", "y = sum(x, 1)"),
        ("column-sum", "y = sum(x, 0)"),
        ("sum", "y = sum(x)"),
        ("softmax", "y = softmax(x)"),
        ("layer-norm", "input g: f32[4096], b: f32[4096]; y = layer_norm(x, g, b)"),
        ("transpose", "y = transpose(x)"),
        ("scan", "y = cumsum(reshape(x, [-1]), 0)"),
    ];
    let of_large_matrix = statements.map(|(name, statement)| (name, format!("input x: f32[16384, 4096]; {statement}")));
    let quantized_row = "input x: f32[1, 8192]; param q: u8[28672, 4096], s: f32[28672, 256]
        w[N, K] = (cast(q[N, K // 2] >> cast(K % 2 * 4, u8) & 15, f32) - 8) * s[N, K // 32] where K in 8192
        y = dense(x, w)";
    let programs = of_large_matrix.into_iter().chain([("row-by-4-bits", quantized_row.to_owned())]);
    programs.map(|(name, program)| Workload::new(format!("memory-{name}"), program, Peer::Copy)).collect()
}

fn networks() -> Vec<Workload> {
    let networks = [
        ("mlp", models::mlp(64, &[784, 512, 512, 10])),
        ("lltm", models::lltm("64", 784, 128)),
        ("lstm", models::lstm(64, 28, 28, 128).replace("@ w", "* 0.1 @ w")),
        ("lstm-loop", models::lstm_loop(200, 64, 256, 512)),
        ("attention", models::attention(8, 512, 64)),
        ("conv-f32", models::convolution("f32", 32, 64, 56)),
        ("conv-bf16", models::convolution("bf16", 32, 64, 56)),
    ];
    networks.map(|(name, program)| Workload::new(format!("model-{name}"), program, Peer::None)).into()
}
