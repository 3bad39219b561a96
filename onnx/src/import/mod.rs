//! Turns a model into tensors.
//!
//! [`inputs`] declares what the model is given, and [`scope`] runs the nodes. An operator sees a [`Node`], which has its
//! inputs and [`attributes`]. Where an operator needs an input's values, as `Reshape` needs a shape, the node asks
//! [`shapes`]. [`broadcasting`] decides which run-time sizes are equal.

mod attributes;
mod broadcasting;
mod inputs;
mod node;
mod scope;
mod shapes;
mod value;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use node::Node;
use rustc_hash::FxHashMap;
use scope::Scope;
use shapes::Shapes;
use tenweft_abi::{DType, Error, HostArray, Result, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::{Checks, Form, Graph, Knowledge};
pub(crate) use value::{Value, constant_of};

use crate::file::Model;

/// What an import is told of the model's inputs.
#[derive(Clone, Default)]
pub struct Options {
    /// Numbers to put in place of named dimensions.
    pub sizes: BTreeMap<String, usize>,
    /// What named dimensions are expected to be.
    pub hints: BTreeMap<String, usize>,
    /// Whether the sizes of the examples are hints too.
    pub are_examples_typical: bool,
    /// Arrays like those that the inputs will be given.
    pub examples: BTreeMap<String, Example>,
    /// Tensors that stand for inputs or initializers.
    pub tensors: BTreeMap<String, Tensor>,
    /// Arrays that take the place of initializers' own.
    pub weights: BTreeMap<String, Arc<HostArray>>,
    /// Whether all initializers become constants.
    pub has_constant_weights: bool,
}

/// An array like those that an input will be given.
#[derive(Clone)]
pub struct Example {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: Vec<usize>,
    /// The elements, if [they could matter](Self::could_decide_shapes).
    pub values: Option<Arc<HostArray>>,
}

impl Example {
    /// Whether an array of this shape is so small that the importer may build for its values.
    pub fn could_decide_shapes(shape: &[usize]) -> bool {
        shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size))
            .is_some_and(|count| count <= Knowledge::MAX_POINTS)
    }
}

/// A model as tensors.
pub struct Imported {
    /// What each call is given, in the model's order.
    pub inputs: Vec<Tensor>,
    /// The initializers that the outputs need, each under its own name.
    pub params: Vec<Tensor>,
    /// The results, each under its own name.
    pub outputs: Vec<Tensor>,
    /// The inputs whose values the tensors were built for, with those values.
    pub pinned: BTreeMap<String, Arc<HostArray>>,
    values: FxHashMap<String, Value>,
    checks: Checks,
}

impl Imported {
    /// The tensor of any value in the main graph.
    pub fn value(&self, name: &str) -> Result<Tensor> {
        let Some(value) = self.values.get(name) else {
            let error = Error::invalid(format!("the model has no value `{name}`"));
            return Err(error.suggest(name, self.values.keys().map(String::as_str)));
        };
        let tensor = value.tensor().map_err(|error| error.context(format!("`{name}`")))?;
        let needs_no_check = self.checks.is_empty() || tensor.stage().is_given();
        Ok(if needs_no_check { tensor } else { self.checks.guard(name, &tensor) })
    }
}

/// What all scopes of one import share.
struct Importer<'a> {
    model: &'a Model,
    shapes: RefCell<Shapes>,
    /// The nodes that have been run, counting each again for each call or unrolled step.
    node_count: Cell<usize>,
}

impl Model {
    /// Defines the model's tensors.
    pub fn import(&self, options: &Options) -> Result<Imported> {
        let given = inputs::declare(self, options)?;
        let importer = Importer { model: self, shapes: RefCell::new(given.shapes), node_count: Cell::new(0) };
        let mut scope = Scope::outermost(&importer, given.values);
        let results = scope.run_nodes(&self.graph)?;
        let values = scope.into_values();
        let (checks, pinned) = importer.shapes.into_inner().into_assumptions();

        let mut outputs = Vec::new();
        for (declaration, result) in self.graph.outputs.iter().zip(results) {
            let name = &declaration.name;
            let tensor = result.tensor().map_err(|error| error.context(format!("output `{name}`")))?;
            let declared = declaration.dtype().unwrap_or(tensor.dtype());
            ensure!(
                tensor.dtype() == declared,
                "the output `{name}` is declared as {declared}, but is {}",
                tensor.dtype()
            );
            outputs.push(checks.guard(name, &tensor));
        }
        let mut params = Graph::stages_of(&outputs);
        params.retain(|tensor| matches!(tensor.stage().form, Form::Param(None)));
        Ok(Imported { inputs: given.inputs, params, outputs, pinned, values, checks })
    }
}
