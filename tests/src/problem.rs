//! Runs `.te` programs for tests, and checks their results against the evaluator.

use tenweft::prelude::*;

use crate::{BACKENDS, present, random_array, scaled_difference};

/// A program's tensors, with seeded arrays for its inputs and params.
pub struct Problem {
    /// The program's graph.
    pub graph: tenweft::Graph,
    /// The arrays with their names. The inputs come first, in the graph's order.
    pub arrays: Vec<(String, NdArray)>,
}

impl Problem {
    /// Parses `text`, which must declare its inputs. `sizes` has a value for each run-time size.
    pub fn new(text: &str, sizes: &[(&str, usize)]) -> Self {
        let graph = Program::parse(text).unwrap().graph().unwrap();
        let mut arrays = Vec::new();
        for (seed, tensor) in (0..).zip(graph.inputs().iter().chain(graph.params())) {
            let array = random_array(&shape_with_sizes(tensor, sizes), tensor.dtype(), seed);
            arrays.push((tensor.name().to_owned(), array));
        }
        Self { graph, arrays }
    }

    /// The arrays that a call takes.
    pub fn inputs(&self) -> Vec<&NdArray> {
        self.arrays[..self.graph.inputs().len()].iter().map(|(_, array)| array).collect()
    }

    /// Copies the inputs to a device.
    pub fn inputs_on(&self, device: &Device) -> Vec<NdArray> {
        self.inputs().into_iter().map(|array| array.to_device(device).unwrap()).collect()
    }

    /// Builds the schedule, and binds the params.
    pub fn module(&self, schedule: &Schedule, device: &Device) -> Module {
        let unbound = build(schedule, self.graph.inputs(), device).unwrap();
        unbound.bind(self.arrays.iter().map(|(name, array)| (name, array))).unwrap()
    }

    /// The default schedule.
    pub fn auto(&self, device: &Device) -> Schedule {
        schedule::auto(self.graph.outputs(), device.target()).unwrap()
    }

    /// Runs the schedule, and says how its outputs differ from the evaluator's, if they do.
    pub fn fault(&self, schedule: &Schedule, device: &Device, tolerance: f64) -> Option<String> {
        let module = self.module(schedule, device);
        let outputs = module.run(self.inputs_on(device)).unwrap();
        self.fault_in(&outputs, tolerance)
    }

    /// Says how these outputs differ from the evaluator's, if they do.
    pub fn fault_in(&self, got: &[NdArray], tolerance: f64) -> Option<String> {
        let unscheduled = Schedule::new(self.graph.outputs()).unwrap();
        let evaluator = Device::open("reference").unwrap();
        let want = self.module(&unscheduled, &evaluator).run(self.inputs()).unwrap();
        got.iter().zip(&want).find_map(|(got, want)| scaled_difference(got, want, tolerance))
    }
}

/// The tensor's shape when the run-time sizes have these values.
fn shape_with_sizes(tensor: &Tensor, sizes: &[(&str, usize)]) -> Vec<usize> {
    let value_of = |wanted: &str| {
        let (_, value) = sizes.iter().find(|(name, _)| *name == wanted).unwrap();
        *value as i128
    };
    tensor.extents().iter().map(|extent| extent.with_sizes(value_of).constant() as usize).collect()
}

/// Asserts that the default schedule of `text` agrees with the evaluator at every vector width.
#[track_caller]
pub fn assert_matches_evaluator(text: &str, sizes: &[(&str, usize)]) {
    let problem = Problem::new(text, sizes);
    for device in present("vector widths", &BACKENDS[..3]) {
        if let Some(fault) = problem.fault(&problem.auto(&device), &device, 1e-4) {
            panic!("on {device}, with {sizes:?}: {fault}\n{text}");
        }
    }
}

/// Compiles and runs a program that takes its types from `arrays`, and gives its outputs.
pub fn run_program(text: &str, arrays: &[(&str, NdArray)], device: &Device) -> Result<Vec<NdArray>> {
    let named_arrays = arrays.iter().map(|(name, array)| (*name, array));
    let graph = Program::parse(text)?.graph_with(named_arrays.clone())?;
    let mut inputs = Vec::new();
    for input in graph.inputs() {
        let (_, array) = arrays.iter().find(|(name, _)| *name == input.name()).unwrap();
        inputs.push(array.to_device(device)?);
    }
    compile(graph.inputs(), graph.outputs(), device)?.bind(named_arrays)?.run(inputs)
}
