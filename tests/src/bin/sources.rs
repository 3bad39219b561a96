//! Writes the source that tenweft generates for many programs into a folder, so that two commits can be compared.
//!
//! `tests/checks/speed/sources` runs it.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rayon::prelude::*;
use tenweft::Graph;
use tenweft::prelude::*;
use tenweft_tests::{conformance, models};

/// Every program is printed for these.
const MAIN_TARGETS: [&str; 3] = ["cpu:avx2", "cpu:avx512", "cuda:sm_90"];
/// These get the large programs, and one conformance case in [`CASE_STEP`].
const OTHER_TARGETS: [&str; 6] = ["cpu:neon", "cpu:portable", "cuda:sm_80", "rocm", "opencl", "vulkan"];
const CASE_STEP: usize = 8;

/// What neither the conformance cases nor the workloads have: large products of halves, and large run-time sizes.
fn further_programs() -> Vec<(&'static str, String)> {
    vec![
        ("bf16-product", "input a: bf16[1024, 1024], b: bf16[1024, 1024]; y = relu(a @ b)".to_owned()),
        ("f16-odd-product", "input a: f16[511, 383], b: f16[257, 383]; y = dense(a, b)".to_owned()),
        ("bf16-convolution", models::convolution("bf16", 8, 64, 28)),
        ("sized-product", "input a: f32[M, K], b: f32[K, N]; y = a @ b".to_owned()),
        ("sized-lltm", models::lltm("B", 784, 128)),
        ("long-sum", "input x: f32[3, 1000000]; y = sum(x, 1); z = argmax(x, 1); output y, z".to_owned()),
        ("operators", include_str!("../../tests/suite/fixtures/operators.te").to_owned()),
        ("gradients", include_str!("../../tests/suite/fixtures/gradients.te").to_owned()),
    ]
}

/// The source, or else why the target refuses the program.
fn source(graph: &Graph, target: &str) -> String {
    let generate = || {
        let target: Target = target.parse()?;
        let schedule = schedule::auto(graph.outputs(), &target)?;
        Ok(lower(&schedule, graph.inputs(), &target)?.source())
    };
    generate().unwrap_or_else(|error: tenweft::Error| format!("refused: {error}\n"))
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args_os().skip(1).map(PathBuf::from);
    let folder = arguments.next().ok_or("usage: sources FOLDER [PROGRAM.te ...]")?;

    let cases = conformance::graphs(&Path::new(env!("CARGO_MANIFEST_DIR")).join("checks/conformance/cases"))?;
    let mut large = Vec::new();
    for (name, text) in further_programs() {
        large.push((name.to_owned(), Program::parse(&text)?.graph()?));
    }
    for path in arguments {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        large.push((name, Program::load(&path)?.graph()?));
    }

    let mut jobs = Vec::new();
    for target in MAIN_TARGETS {
        jobs.extend(cases.iter().chain(&large).map(|program| (program, target)));
    }
    for target in OTHER_TARGETS {
        jobs.extend(cases.iter().step_by(CASE_STEP).chain(&large).map(|program| (program, target)));
    }
    fs::create_dir_all(&folder)?;
    jobs.par_iter().try_for_each(|((name, graph), target)| {
        let file_name = format!("{name}.{target}").replace(['/', ':'], "-");
        fs::write(folder.join(file_name), source(graph, target))
    })?;
    println!("{} sources are in {}", jobs.len(), folder.display());
    Ok(())
}
