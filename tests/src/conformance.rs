//! The cases in `checks/conformance/cases`, whose format `checks/conformance/check.py` describes.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rayon::iter::Either;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use tenweft::prelude::*;
use tenweft_abi::Scalar;

use crate::{Problem, difference, filled, scaled_difference};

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
    fn problem(&self) -> Result<Problem> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("p.te"), &self.program).unwrap();
        let mut arrays: Vec<_> = self.inputs.iter().map(|(name, array)| (name.clone(), array.values())).collect();
        let graph =
            Program::load(folder.path().join("p.te"))?.graph_with(arrays.iter().map(|(name, array)| (name, array)))?;
        let place = |name: &str| graph.inputs().iter().position(|input| input.name() == name.replace('.', "_"));
        arrays.sort_by_key(|(name, _)| place(name).unwrap_or(usize::MAX));
        Ok(Problem { graph, arrays })
    }

    fn has_f64(&self) -> bool {
        self.inputs
            .values()
            .chain(self.outputs.values())
            .any(|array| array.dtype.parse().is_ok_and(|it: DType| it == DType::F64))
    }

    fn run(&self, device: &Device) -> Result<BTreeMap<String, NdArray>> {
        let problem = self.problem()?;
        let module = compile(problem.graph.inputs(), problem.graph.outputs(), device)?;
        let module = module.bind(problem.arrays.iter().map(|(name, array)| (name, array)))?;
        // A GPU reports a kernel's fault at the next wait.
        let results =
            module.run(problem.inputs_on(device)).and_then(|results| device.synchronize().map(|()| results))?;
        Ok(problem.graph.output_names().iter().cloned().zip(results).collect())
    }

    fn fault(&self, outcome: Result<BTreeMap<String, NdArray>>) -> Option<String> {
        match (outcome, &self.error) {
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
                let compare = |(name, want): (&String, &Array)| match self.floor {
                    Some(floor) => difference(&got[name], &want.values(), self.tolerance, floor),
                    None => scaled_difference(&got[name], &want.values(), self.tolerance),
                };
                self.outputs.iter().find_map(compare)
            }
        }
    }
}

fn read(path: &Path) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn cases(folder: &Path) -> Result<Vec<Case>, String> {
    let files = fs::read_dir(folder).map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
    let mut paths: Vec<_> =
        files.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() == "jsonl").collect();
    paths.sort();
    let text: String = paths.iter().map(|path| read(path)).collect::<Result<_, _>>()?;
    Ok(text.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
}

/// The graph of each case in `folder` that has one, by name.
pub fn graphs(folder: &Path) -> Result<Vec<(String, tenweft::Graph)>, String> {
    let valid = cases(folder)?.into_iter().filter(|case| case.error.is_none());
    Ok(valid.filter_map(|case| Some((case.name.clone(), case.problem().ok()?.graph))).collect())
}

/// Each case's program, after declarations of the arrays that it is given.
pub fn programs(folder: &Path) -> Result<Vec<String>, String> {
    let declared = |case: Case| {
        let inputs = case.inputs.iter().filter(|(name, _)| !case.program.contains(&format!("{name}:")));
        let lines = inputs.map(|(name, array)| format!("input {name}: {}{:?}\n", array.dtype, array.shape));
        lines.collect::<String>() + &case.program
    };
    Ok(cases(folder)?.into_iter().map(declared).collect())
}

/// Runs the cases in `folder` whose names are chosen. Gives a summary, or else what is wrong.
pub fn check(folder: &Path, device: &Device, is_chosen: impl Fn(&str) -> bool) -> Result<String, String> {
    let cases: Vec<Case> = cases(folder)?.into_iter().filter(|case| is_chosen(&case.name)).collect();
    let (skipped, mut faults): (Vec<&str>, Vec<Option<String>>) =
        cases.par_iter().partition_map(|case| match case.run(device) {
            Err(error) if error.is_unavailable() && case.has_f64() && !device.target().limits().has_f64 => {
                Either::Left(&*case.name)
            }
            outcome => Either::Right(case.fault(outcome).map(|fault| format!("{}: {fault}", case.name))),
        });
    let ran = faults.len();
    faults.extend((ran == 0).then(|| Some("no case ran".to_owned())));
    let faults: Vec<String> = faults.into_iter().flatten().collect();
    match (&faults[..], &skipped[..]) {
        ([], []) => Ok(format!("conformance on {device}: all {ran} pass")),
        ([], _) => Ok(format!("conformance on {device}: {ran} pass; skipped for want of f64: {}", skipped.join(", "))),
        _ => Err(faults.join("\n")),
    }
}
