//! Tests what hiprtc and Oclgrind make of generated source. Neither needs a GPU.

use std::process::Command;

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_runtime::Hiprtc;
use tenweft_tests::{Problem, conformance, is_required, present, report};

/// Gives the conformance cases of `core/`, or all cases if the environment has `ALL_TARGETS`.
pub fn cases() -> Vec<(String, tenweft::Graph)> {
    let mut graphs = conformance::graphs(&crate::conformance::folder()).unwrap();
    graphs.retain(|(name, _)| name.starts_with("core/") || std::env::var_os("ALL_TARGETS").is_some());
    assert!(graphs.len() >= 30);
    graphs
}

pub fn lowered(graph: &tenweft::Graph, target: &Target) -> Result<tenweft::Lowered> {
    lower(&schedule::auto(graph.outputs(), target)?, graph.inputs(), target)
}

/// Gives a program that has every operation on this dtype.
pub fn every_operation(dtype: DType) -> String {
    let functions =
        "exp expm1 log log1p sqrt tanh erf sin cos tan asin acos atan floor ceil round trunc abs sign isinf";
    let terms: Vec<String> = functions.split(' ').map(|function| format!("{function}(x)")).collect();
    let shifts = if dtype.is_float() { "maximum(x, nan)" } else { "(x << x) + (x >> x)" };
    format!(
        "input x: {dtype}[50]; a = {} + x // x + x % x + x ** x + minimum(x, 1) + {shifts}
        b = cast(x, i8); c = cast(x, f16); d = cast(x, bf16); e = argmax(x); output a, b, c, d, e",
        terms.join(" + ")
    )
}

pub fn with_every_operation(mut graphs: Vec<(String, tenweft::Graph)>) -> Vec<(String, tenweft::Graph)> {
    let graph = |dtype: &DType| (dtype.to_string(), Program::parse(&every_operation(*dtype)).unwrap().graph().unwrap());
    graphs.extend(DType::ALL.iter().filter(|&&dtype| dtype != DType::Bool).map(graph));
    graphs
}

#[test]
fn hiprtc_compiles_for_both_architectures() {
    for (number, target) in ["rocm:gfx90a", "rocm:gfx942"].map(|name| name.parse().unwrap()).iter().enumerate() {
        // The simulator's stand-in does not count.
        let is_simulated = std::env::var_os("GPU_SIM_FOLDER").is_some();
        let found = if is_simulated { None } else { Hiprtc::find(target).ok() };
        let Some(hiprtc) = found else {
            assert!(!is_required("hiprtc"), "hiprtc is required, and absent");
            return report("AMD's compiler: skipped, since hiprtc is absent");
        };
        let graphs = if number == 0 { with_every_operation(cases()) } else { cases() };
        graphs.par_iter().for_each(|(name, graph)| {
            let code = hiprtc.compile(&lowered(graph, target).unwrap().unit());
            assert!(code.unwrap_or_else(|error| panic!("{name} for {target}: {error}")).starts_with(b"\x7fELF"));
        });
    }
}

/// Oclgrind is an OpenCL library of its own, so the test runs itself again under it.
#[test]
fn oclgrind_finds_no_race_or_overrun() {
    const PROGRAMS: [&str; 7] = [
        "input a: f32[37, 70], b: f32[70, 45], c: f32[45]; y = relu(a @ b + c)",
        "input a: f16[M, K], b: f16[N, K]; y = dense(a, b)",
        "input x: f32[5, 1003]; y = sum(x, 1); z = sum(x, 0); w = argmax(x); output y, z, w",
        "input x: f32[9, 1003]; y = softmax(x)",
        "input x: f32[M, N]; y = softmax(x, 0)",
        "input x: f32[70, 67]; y = transpose(x)",
        "input x: f32[M, 5], i: u8[M]; y = full([256, 5], 1.0); y[i[I], J] +=. x[I, J]",
    ];
    if std::env::var_os("OCLGRIND_DATA_RACES").is_some() {
        let device = &present("Oclgrind", &["opencl"])[0];
        assert!(format!("{device:?}").contains("Oclgrind"));
        for text in PROGRAMS {
            let problem = Problem::new(text, &[("M", 21), ("K", 35), ("N", 18)]);
            assert_eq!(problem.fault(&problem.auto(device), device, 1e-2), None, "{text}");
        }
        return;
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new("oclgrind");
    command.args(["--data-races", "--uniform-writes", "--check-api", "--log"]).arg(log.path());
    command.arg(std::env::current_exe().unwrap()).arg("oclgrind_finds").env("OPENCL_DYLIB_PATH", "liboclgrind-rt.so");
    // Oclgrind has crashed when it compiled in two threads at once.
    command.env("RAYON_NUM_THREADS", "1");
    let Ok(output) = command.output() else {
        assert!(!is_required("oclgrind"), "Oclgrind is required, and absent");
        return report("Oclgrind: skipped, since it is absent");
    };
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("1 passed"), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    // Oclgrind's exit status says nothing, so its log is checked.
    assert_eq!(std::fs::read_to_string(log.path()).unwrap().chars().take(3000).collect::<String>(), "");
}
