//! What a job runs: a `.te` program or an ONNX model. Either gives a [`Graph`], and takes arrays by name.

use std::path::Path;

use tenweft::prelude::*;
use tenweft::{Graph, onnx};
use tenweft_abi::plan::identifier;
use tenweft_abi::{count, ensure};
use tenweft_onnx::Example;

use crate::arguments::Job;
use crate::inputs::Inputs;

pub enum Source {
    Program(Program),
    Model(onnx::Model),
}

/// Whether a graph's params stay params, or have their arrays as constants in their places.
#[derive(Clone, Copy, PartialEq)]
pub enum Weights {
    Params,
    Constants,
}

pub fn is_model(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

impl Source {
    pub fn load(path: &Path) -> Result<Self> {
        if is_model(path) { onnx::Model::load(path).map(Self::Model) } else { Program::load(path).map(Self::Program) }
    }

    /// The name under which the source would take a stored array, and whether the source uses that name.
    pub fn name_for(&self, stored: &str) -> (String, bool) {
        let spelling = identifier(stored);
        match self {
            Self::Program(program) => (spelling.clone(), program.mentions(&spelling)),
            Self::Model(model) => {
                let model = model.definition();
                let names = || model.input_names().chain(model.initializers().map(|(name, _)| name));
                let found =
                    names().find(|&name| name == stored).or_else(|| names().find(|name| identifier(name) == spelling));
                (found.unwrap_or(stored).to_owned(), found.is_some())
            }
        }
    }

    /// The graph for the supplied `inputs`, to which a model adds its weights.
    pub fn graph(self, inputs: &mut Inputs, job: &Job, weights: Weights) -> Result<Graph> {
        match self {
            Self::Program(mut program) => {
                ensure!(job.sizes.is_empty(), "`--size` is for ONNX models; a program declares its own sizes");
                for (name, hint) in &job.hints {
                    program = program.hint(name, *hint);
                }
                program_graph(&program, inputs, weights)
            }
            Self::Model(model) => model_graph(&model, inputs, job, weights),
        }
    }
}

fn program_graph(program: &Program, inputs: &mut Inputs, weights: Weights) -> Result<Graph> {
    let graph = program.graph_with(inputs.types())?;
    if weights == Weights::Params {
        return Ok(graph);
    }
    let mut constants = Vec::new();
    for (name, array) in inputs.take(graph.params())? {
        constants.push((name, te::constant(&array)?));
    }
    let supplied_constants = constants.iter().map(|(name, constant)| (*name, constant.into()));
    program.graph_with(inputs.types().chain(supplied_constants))
}

fn model_graph(model: &onnx::Model, inputs: &mut Inputs, job: &Job, weights: Weights) -> Result<Graph> {
    let definition = model.definition();
    let mut options = onnx::Options::new().with_typical_examples().constant_weights(weights == Weights::Constants);
    for (name, size) in &job.sizes {
        options = options.size(name, *size);
    }
    for (name, hint) in &job.hints {
        options = options.hint(name, *hint);
    }
    // An array that is supplied for an initializer takes its place for good, and any other is an example.
    for (name, _) in definition.initializers() {
        if let Some(array) = inputs.remove(name)? {
            options = options.weight(name, &array)?;
        }
    }
    for name in definition.required_inputs() {
        let Some((dtype, shape)) = inputs.array_type(name) else { continue };
        let values = if Example::could_decide_shapes(&shape) { Some(inputs.read(name)?) } else { None };
        options = options.with_example(name, Example { dtype, shape, values });
    }
    let graph = model.graph_with(&options)?;
    for (name, array) in graph.weights() {
        inputs.insert(name, array.shared_or_copied()?);
    }
    Ok(Graph::of_tensors(graph.inputs().to_vec(), graph.params().to_vec(), graph.outputs().to_vec()))
}

/// What a model takes and gives, as comments that can stand before its generated source.
pub fn summary(graph: &Graph) -> String {
    let mut text = String::new();
    for (role, tensors) in [("input ", graph.inputs()), ("output", graph.outputs())] {
        for tensor in tensors {
            text += &format!("// {role} {}\n", format!("{tensor:?}").escape_debug());
        }
    }
    let elements = |tensor: &Tensor| tensor.shape().iter().filter_map(Size::as_usize).product::<usize>();
    let total: usize = graph.params().iter().map(elements).sum();
    text + &format!("// {} with {}\n\n", count(graph.params().len(), "weight"), count(total, "element"))
}
