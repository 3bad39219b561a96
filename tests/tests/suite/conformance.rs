//! The cases in `checks/cases`, whose format `checks/check.py` describes.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{difference, filled, present, report};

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
    fn run(&self, device: &Device) -> Result<BTreeMap<String, NdArray>> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("p.te"), &self.program).unwrap();
        let arrays: Vec<(&str, NdArray)> =
            self.inputs.iter().map(|(name, array)| (name.as_str(), array.values())).collect();
        let named = || arrays.iter().map(|(name, array)| (name, array));
        let graph = Program::load(folder.path().join("p.te"))?.graph_with(named())?;
        let array = |input: &Tensor| &arrays.iter().find(|(name, _)| name.replace('.', "_") == input.name()).unwrap().1;
        let results =
            compile(graph.inputs(), graph.outputs(), device)?.bind(named())?.run(graph.inputs().iter().map(array))?;
        Ok(graph.output_names().iter().cloned().zip(results).collect())
    }

    fn fault(&self, device: &Device) -> Option<String> {
        match (self.run(device), &self.error) {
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

/// Runs the cases whose names start with `prefix`. Those in `unsupported.txt` must be refused, and the rest must pass.
fn check(device: &str, prefix: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("checks/cases");
    let unsupported = fs::read_to_string(folder.join("unsupported.txt")).unwrap();
    let files = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().unwrap() == "jsonl");
    let text: String = files.map(|path| fs::read_to_string(path).unwrap()).collect();
    let cases = text
        .lines()
        .map(|line| serde_json::from_str::<Case>(line).unwrap())
        .filter(|case| case.name.starts_with(prefix));
    let (refused, cases): (Vec<Case>, Vec<Case>) =
        cases.partition(|case| unsupported.lines().any(|name| name == case.name));
    assert!(!cases.is_empty());
    for device in &present("conformance", &[device]) {
        let faults: Vec<String> =
            cases.par_iter().filter_map(|case| Some(format!("{}: {}", case.name, case.fault(device)?))).collect();
        assert!(faults.is_empty(), "{}", faults.join("\n"));
        for case in &refused {
            assert!(case.run(device).is_err(), "{} runs; take it off the unsupported list", case.name);
        }
        report(&format!("conformance on {device}: {} pass, {} skipped as unsupported", cases.len(), refused.len()));
    }
}

#[test]
fn on_the_evaluator() {
    check("reference", "");
}

#[test]
fn on_the_cpu() {
    check("cpu", "");
}

#[test]
fn awkward_values_at_narrower_vector_widths() {
    for device in ["cpu:avx2", "cpu:portable"] {
        check(device, "values/");
        check(device, "elementwise/cast");
    }
}
