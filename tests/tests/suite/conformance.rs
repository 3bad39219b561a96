//! The cases in `checks/cases`, whose format `checks/check.py` describes.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{Problem, difference, filled, present, report};

use crate::cuda_harness::Gpu;

type Runner<'a> = dyn Fn(&Problem) -> Result<Vec<NdArray>> + Sync + 'a;

#[derive(Deserialize)]
struct Case {
    name: String,
    program: String,
    inputs: BTreeMap<String, Array>,
    #[serde(default)]
    outputs: BTreeMap<String, Array>,
    #[serde(default)]
    tolerance: f64,
    floor: Option<f64>,
    error: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Array {
    dtype: String,
    shape: Vec<usize>,
    data: Vec<Value>,
}

impl Array {
    fn values(&self) -> NdArray {
        let scalar = |value: &Value| match value {
            Value::Bool(truth) => (*truth).into(),
            Value::String(name) => Scalar::Float(name.parse().unwrap()),
            number => number.as_i64().map_or_else(|| Scalar::Float(number.as_f64().unwrap()), Scalar::Int),
        };
        let data: Vec<Scalar> = self.data.iter().map(scalar).collect();
        filled(&self.shape, self.dtype.parse().unwrap(), |position| data[position % data.len()])
    }
}

impl Case {
    fn run(&self, runner: &Runner<'_>) -> Result<BTreeMap<String, NdArray>> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("p.te"), &self.program).unwrap();
        let mut arrays: Vec<_> = self.inputs.iter().map(|(name, array)| (name.clone(), array.values())).collect();
        let graph =
            Program::load(folder.path().join("p.te"))?.graph_with(arrays.iter().map(|(name, array)| (name, array)))?;
        let place = |name: &str| graph.inputs().iter().position(|input| input.name() == name.replace('.', "_"));
        arrays.sort_by_key(|(name, _)| place(name).unwrap_or(usize::MAX));
        let problem = Problem { graph, arrays };
        Ok(problem.graph.output_names().iter().cloned().zip(runner(&problem)?).collect())
    }

    fn fault(&self, runner: &Runner<'_>) -> Option<String> {
        match (self.run(runner), &self.error) {
            (Err(error), Some(words)) => {
                let message = error.to_string();
                words
                    .iter()
                    .find(|word| !message.contains(*word))
                    .map(|word| format!("the message lacks {word:?}: {message}"))
            }
            (Err(error), None) => Some(error.to_string()),
            (Ok(_), Some(_)) => Some("there is no error".to_owned()),
            (Ok(got), None) if !got.keys().eq(self.outputs.keys()) => Some(format!("the outputs are {got:?}")),
            (Ok(got), None) => {
                let compare = |(name, want): (&String, &Array)| {
                    difference(&got[name], &want.values(), self.tolerance, self.floor.unwrap_or(1.0))
                };
                self.outputs.iter().find_map(compare)
            }
        }
    }
}

/// Runs the chosen cases. Those in `unsupported.txt` must be refused, and the rest must pass.
fn check(place: &str, is_chosen: impl Fn(&Case) -> bool, runner: &Runner<'_>) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("checks/cases");
    let unsupported = fs::read_to_string(folder.join("unsupported.txt")).unwrap();
    let files = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().unwrap() == "jsonl");
    let text: String = files.map(|path| fs::read_to_string(path).unwrap()).collect();
    let cases = text.lines().map(|line| serde_json::from_str::<Case>(line).unwrap()).filter(is_chosen);
    let (refused, cases): (Vec<Case>, Vec<Case>) =
        cases.partition(|case| unsupported.lines().any(|name| name == case.name));
    assert!(!cases.is_empty());
    let faults: Vec<String> =
        cases.par_iter().filter_map(|case| Some(format!("{}: {}", case.name, case.fault(runner)?))).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    for case in &refused {
        assert!(case.run(runner).is_err(), "{} runs; take it off the unsupported list", case.name);
    }
    report(&format!("conformance on {place}: {} pass, {} skipped as unsupported", cases.len(), refused.len()));
}

fn check_device(name: &str, is_chosen: fn(&Case) -> bool) {
    for device in present("conformance", &[name]) {
        check(name, is_chosen, &|problem| {
            let module = compile(problem.graph.inputs(), problem.graph.outputs(), &device)?;
            module.bind(problem.arrays.iter().map(|(name, array)| (name, array)))?.run(problem.inputs())
        });
    }
}

#[test]
fn on_the_evaluator() {
    check_device("reference", |_| true);
}

#[test]
fn on_the_cpu() {
    check_device("cpu", |_| true);
}

#[test]
fn awkward_values_at_narrower_vector_widths() {
    for device in ["cpu:avx2", "cpu:portable"] {
        check_device(device, |case| case.name.starts_with("values/") || case.name.starts_with("elementwise/cast"));
    }
}

/// With plain schedules, which sum in order, so the cases that need a tree of sums are left out.
#[test]
fn on_a_gpu() {
    let Some(gpu) = Gpu::open() else { return };
    let is_chosen = |case: &Case| {
        case.error.is_none() && case.inputs.values().all(|it| it.shape.iter().product::<usize>() < 10_000)
    };
    check("a GPU", is_chosen, &|problem| {
        Ok(gpu.run(problem, &Schedule::new(problem.graph.outputs())?, &"cuda:sm_80".parse()?))
    });
}
