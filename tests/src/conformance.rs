//! Reads and runs the conformance cases: small programs, each with its inputs and the outputs or error to expect.
//!
//! The cases are in `checks/conformance/cases`, and `checks/conformance/check.py` describes their format.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use tenweft::prelude::*;
use tenweft_abi::Scalar;

use crate::{Problem, difference, filled, scaled_difference};

/// One line of a file of cases.
#[derive(Deserialize)]
struct Case {
    name: String,
    program: String,
    inputs: BTreeMap<String, Array>,
    #[serde(default)]
    outputs: BTreeMap<String, Array>,
    #[serde(default)]
    tolerance: f64,
    /// The floor for [`difference`]. Without a floor, [`scaled_difference`] derives it from the expected output.
    floor: Option<f64>,
    /// The words that the message must contain, if the case must fail.
    error: Option<Vec<String>>,
}

/// An array as a case stores it.
#[derive(Deserialize)]
struct Array {
    dtype: String,
    shape: Vec<usize>,
    /// The elements in row-major order. They repeat if the shape needs more.
    data: Vec<Value>,
}

/// How a case went on a device.
enum Verdict {
    Passed,
    /// The case needs `f64`, which the device lacks.
    Skipped,
    Failed(String),
}

impl Array {
    fn values(&self) -> NdArray {
        let data: Vec<Scalar> = self.data.iter().map(to_scalar).collect();
        filled(&self.shape, self.dtype.parse().unwrap(), |position| data[position % data.len()])
    }

    fn is_f64(&self) -> bool {
        matches!(self.dtype.parse(), Ok(DType::F64))
    }
}

fn to_scalar(value: &Value) -> Scalar {
    match value {
        Value::Bool(truth) => (*truth).into(),
        // JSON has no NaN or infinity, so a case spells those as strings.
        Value::String(name) => Scalar::Float(name.parse().unwrap()),
        number => match (number.as_i64(), number.as_u64()) {
            (Some(integer), _) => Scalar::Int(integer),
            (_, Some(large)) => large.into(),
            _ => Scalar::Float(number.as_f64().unwrap()),
        },
    }
}

impl Case {
    fn problem(&self) -> Result<Problem> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("p.te");
        fs::write(&path, &self.program).unwrap();
        let mut arrays: Vec<_> = self.inputs.iter().map(|(name, array)| (name.clone(), array.values())).collect();
        let graph = Program::load(&path)?.graph_with(arrays.iter().map(|(name, array)| (name, array)))?;
        // A `Problem` has the inputs first, in the graph's order.
        arrays.sort_by_key(|(name, _)| {
            let input_name = name.replace('.', "_");
            graph.inputs().iter().position(|input| input.name() == input_name).unwrap_or(usize::MAX)
        });
        Ok(Problem { graph, arrays })
    }

    /// The program, after a declaration of each array that the program does not declare itself.
    fn declared_program(&self) -> String {
        let mut text = String::new();
        for (name, array) in &self.inputs {
            if !self.program.contains(&format!("{name}:")) {
                text += &format!("input {name}: {}{:?}\n", array.dtype, array.shape);
            }
        }
        text + &self.program
    }

    fn has_f64(&self) -> bool {
        self.inputs.values().chain(self.outputs.values()).any(Array::is_f64)
    }

    fn run(&self, device: &Device) -> Result<BTreeMap<String, NdArray>> {
        let problem = self.problem()?;
        let module = compile(problem.graph.inputs(), problem.graph.outputs(), device)?;
        let module = module.bind(problem.arrays.iter().map(|(name, array)| (name, array)))?;
        let outputs = module.run(problem.inputs_on(device))?;
        // A GPU reports a kernel's fault at the next wait.
        device.synchronize()?;
        Ok(problem.graph.output_names().iter().cloned().zip(outputs).collect())
    }

    fn verdict(&self, device: &Device) -> Verdict {
        let lacks_f64 = self.has_f64() && !device.target().limits().has_f64;
        let fault = match self.run(device) {
            Err(error) if error.is_unavailable() && lacks_f64 => return Verdict::Skipped,
            Err(error) => self.fault_in_message(error.to_string()),
            Ok(outputs) => self.fault_in_outputs(&outputs),
        };
        fault.map_or(Verdict::Passed, Verdict::Failed)
    }

    /// What is wrong with a run that failed with this message, if anything.
    fn fault_in_message(&self, message: String) -> Option<String> {
        let Some(words) = &self.error else {
            return Some(message);
        };
        let missing = words.iter().find(|word| !message.contains(*word))?;
        Some(format!("the message lacks {missing:?}: {message}"))
    }

    /// What is wrong with a run that gave these outputs, if anything.
    fn fault_in_outputs(&self, got: &BTreeMap<String, NdArray>) -> Option<String> {
        if self.error.is_some() {
            return Some("there is no error".to_owned());
        }
        if !got.keys().eq(self.outputs.keys()) {
            return Some(format!("the outputs are {got:?}"));
        }
        self.outputs.iter().find_map(|(name, want)| match self.floor {
            Some(floor) => difference(&got[name], &want.values(), self.tolerance, floor),
            None => scaled_difference(&got[name], &want.values(), self.tolerance),
        })
    }
}

/// Reads every `.jsonl` file in `folder`, in the order of the files' names.
fn read_cases(folder: &Path) -> Result<Vec<Case>, String> {
    let cannot_read = |path: &Path, error| format!("cannot read {}: {error}", path.display());
    let files = fs::read_dir(folder).map_err(|error| cannot_read(folder, error))?;
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.extension().unwrap() == "jsonl");
    paths.sort();
    let mut cases = Vec::new();
    for path in paths {
        let text = fs::read_to_string(&path).map_err(|error| cannot_read(&path, error))?;
        for line in text.lines() {
            cases.push(serde_json::from_str(line).unwrap());
        }
    }
    Ok(cases)
}

/// The name and the graph of each case in `folder` that does not expect an error.
pub fn graphs(folder: &Path) -> Result<Vec<(String, tenweft::Graph)>, String> {
    let mut graphs = Vec::new();
    for case in read_cases(folder)? {
        if case.error.is_none()
            && let Ok(problem) = case.problem()
        {
            graphs.push((case.name, problem.graph));
        }
    }
    Ok(graphs)
}

/// Each case's program, after declarations of the arrays that the case gives to the program.
pub fn programs(folder: &Path) -> Result<Vec<String>, String> {
    Ok(read_cases(folder)?.iter().map(Case::declared_program).collect())
}

/// Runs the cases in `folder` whose names are chosen. Gives a summary, or else a line for each case that failed.
pub fn check(folder: &Path, device: &Device, is_chosen: impl Fn(&str) -> bool) -> Result<String, String> {
    let mut cases = read_cases(folder)?;
    cases.retain(|case| is_chosen(&case.name));
    let verdicts: Vec<Verdict> = cases.par_iter().map(|case| case.verdict(device)).collect();

    let mut passed = 0;
    let mut skipped = Vec::new();
    let mut faults = Vec::new();
    for (case, verdict) in cases.iter().zip(verdicts) {
        match verdict {
            Verdict::Passed => passed += 1,
            Verdict::Skipped => skipped.push(case.name.as_str()),
            Verdict::Failed(fault) => faults.push(format!("{}: {fault}", case.name)),
        }
    }
    if !faults.is_empty() {
        Err(faults.join("\n"))
    } else if passed == 0 {
        Err("no case ran".to_owned())
    } else if skipped.is_empty() {
        Ok(format!("conformance on {device}: all {passed} pass"))
    } else {
        Ok(format!("conformance on {device}: {passed} pass; skipped for want of f64: {}", skipped.join(", ")))
    }
}
