//! Makes a graph again, with other tensors in place of some of its inputs and params.
//!
//! A substitute that is one number everywhere is written into the code that reads it. The choices that the number decides
//! are then made at once, and whatever only the other side needed leaves the graph:
//!
//! ```text
//! y = where(is_training, mean(x), running_mean)      with false for `is_training`      y = running_mean
//! ```

use rustc_hash::FxHashMap;
use tenweft_abi::Scalar;

use crate::Tensor;
use crate::code::Kind;
use crate::graph::Graph;
use crate::index::Index;
use crate::measure::RemadeMeasurements;
use crate::stage::{Body, Form, Read};

/// `outputs`, computed from the substitutes of some given tensors. Each substitute has its original's shape and dtype.
///
/// The new stages lack what only gradients need, so [`grad`](crate::grad()) must come first.
pub fn substitute(outputs: &[Tensor], substitutes: &FxHashMap<Tensor, Tensor>) -> Vec<Tensor> {
    let stages = Graph::stages_of(outputs);
    if !stages.iter().any(|tensor| substitutes.contains_key(tensor)) {
        return outputs.to_vec();
    }
    // Every stage is made again, so that the stages, and with them the collectives, keep their order.
    let mut successors = substitutes.clone();
    let mut measurements = RemadeMeasurements::default();
    for first in &stages {
        if first.stage().is_given() {
            successors.entry(first.clone()).or_insert_with(|| first.clone());
            continue;
        }
        let new_read = |read: &Read| match substitutes.get(&read.tensor).and_then(only_value) {
            Some(value) => Kind::Constant(value),
            None => Kind::Read(Read { tensor: successors[&read.tensor].clone(), ..read.clone() }),
        };
        let new_body = |body: &Body| body.map(|leaf| leaf.map_leaf(Index::clone, new_read));
        let mut stage = first.stage().remade(new_body, |input| successors[input].clone());
        stage.is_partial_product = first.stage().is_partial_product;
        let successor = measurements.adopt(first.stage(), stage);
        successors.extend(first.siblings().into_iter().zip(successor.siblings()));
    }
    outputs.iter().map(|output| successors[output].clone()).collect()
}

/// The value of all elements, if the tensor is defined as one number.
fn only_value(tensor: &Tensor) -> Option<Scalar> {
    let Form::Map(body) = &tensor.stage().form else { return None };
    let result = body.results[tensor.output()];
    if let Kind::Constant(value) = body.nodes[result.0].kind { Some(value) } else { None }
}
