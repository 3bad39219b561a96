//! The programs that `gpu-check` times, each of which is a row of its table.

use tenweft_tests::models;

/// A program to time, and what to time it beside.
pub struct Workload {
    pub name: String,
    /// The name of the device that the program is built for.
    pub device: &'static str,
    pub program: String,
    pub peer: Peer,
}

/// What a workload is compared with.
pub enum Peer {
    /// cuBLAS's product of the first two inputs.
    Product,
    /// A copy that moves as many bytes as the inputs and outputs have.
    Copy,
    None,
}

/// Every workload, in the order of the table.
pub fn all() -> Vec<Workload> {
    let mut workloads = products();
    workloads.extend(memory_bound_kernels());
    workloads.extend(networks());
    workloads
}

fn products() -> Vec<Workload> {
    let mut workloads = Vec::new();
    for (dtype, device) in [("f32", "cuda"), ("bf16", "cuda"), ("f16", "cuda"), ("bf16", "cuda:sm_80")] {
        // An sm_80 has no warpgroups, so its products use `wmma` even when a newer GPU runs them.
        let instruction = if device == "cuda" { "" } else { "wmma-" };
        for [m, k, n] in [[4096; 3], [1024; 3], [2000, 1000, 3000], [64, 4096, 4096], [128, 65536, 128]] {
            workloads.push(Workload {
                name: format!("gemm-{instruction}{dtype}-{m}x{k}x{n}"),
                device,
                program: format!("input a: {dtype}[{m}, {k}], b: {dtype}[{k}, {n}]; y = a @ b"),
                peer: Peer::Product,
            });
        }
    }
    workloads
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
    ];
    let workloads = statements.map(|(name, statement)| Workload {
        name: format!("memory-{name}"),
        device: "cuda",
        program: format!("input x: f32[16384, 4096]; {statement}"),
        peer: Peer::Copy,
    });
    workloads.into()
}

fn networks() -> Vec<Workload> {
    let networks = [
        ("mlp", models::mlp(64, &[784, 512, 512, 10])),
        ("lltm", models::lltm("64", 784, 128)),
        ("lstm", models::lstm(64, 28, 28, 128).replace("@ w", "* 0.1 @ w")),
        ("attention", models::attention(8, 512, 64)),
        ("conv-f32", models::convolution("f32", 32, 64, 56)),
        ("conv-bf16", models::convolution("bf16", 32, 64, 56)),
    ];
    let workloads = networks.map(|(name, program)| Workload {
        name: format!("model-{name}"),
        device: "cuda",
        program,
        peer: Peer::None,
    });
    workloads.into()
}
