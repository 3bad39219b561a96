//! Graph rewrites: passes from a graph to an equal graph that is cheaper to compute.
//!
//! The default rules run all of [`PASSES`], in order, before they schedule anything. A schedule that a user writes gets
//! none of them, and a trace lists the passes that changed its graph.
//!
//! A pass only says which tensors to replace, and by what. [`Pass::run`] then rebuilds the graph around the replacements.
//! A replacement has the shape and dtype of the tensor that it replaces, and is one of these:
//!
//! - a tensor that comes earlier in the graph;
//! - a new tensor that reads other new ones, and old ones that do not depend on the replaced one.
//!   [`compute_dyn`](crate::compute_dyn) makes one from a formula, in which `Reducer::over_shape` writes a reduction of
//!   any rank. `Stage::remade` makes one that is like an old stage, with each body mapped, and
//!   `Stage::with_inputs_mapped` makes one that reads other tensors.
//!
//! The base of an update, a recurrence's private copies and an assignment are never replaced, since they are changed in place.
//!
//! A pass must give the same bits as the graph as written, apart from the order of float sums and the order in which
//! an `einsum` takes its operands. Only a [`Precision`] permits more, and dots of `bf16` flush subnormals.
//! `stream_products` may also move a rounding to 16 bits, as the language's rules say.
//! A pass need not care for the checks that a call makes: checks on run-time sizes are carried
//! over, and a pass that would lose an input, a param, a collective or a check of indices is left out.
//!
//! `cargo run -- show PROGRAM --emit graph` prints the nodes that a pass will see. Arithmetic on `f16` and `bf16` is done in
//! `f32`, so such a body has casts after its reads and before its result. Before a pass matches a reduction, it must also
//! look at the combiner, the control and the number of results. A read may have checks.
//!
//! A whole pass can be short. This one would turn `-(-x)` into a copy of `x`, except for `f16` and `bf16`. Inside this
//! crate the same names are imported through `crate::`.
//!
//! ```
//! use tenweft_te::ir::{Form, Index, Kind, Op};
//! use tenweft_te::rewrite::{Dataflow, Replacements};
//! use tenweft_te::{Tensor, compute_dyn};
//!
//! fn find_replacements(graph: &Dataflow) -> tenweft_abi::Result<Replacements> {
//!     let mut replacements = Replacements::default();
//!     for tensor in &graph.stages {
//!         if let Some(source) = negated_operand(tensor).and_then(negated_operand) {
//!             let copy = compute_dyn(tensor.name(), tensor.shape(), |axes| source.at(axes))?;
//!             replacements.insert(tensor.clone(), copy);
//!         }
//!     }
//!     Ok(replacements)
//! }
//!
//! /// The tensor that `tensor` negates element by element, if it does nothing else.
//! fn negated_operand(tensor: &Tensor) -> Option<&Tensor> {
//!     let Form::Map(body) = &tensor.stage().form else { return None };
//!     let [first, second] = &body.nodes[..] else { return None };
//!     let (Kind::Read(read), Kind::Apply(Op::Neg, _)) = (&first.kind, &second.kind) else { return None };
//!     let is_elementwise = read.indices == Index::axes(tensor.rank()) && read.tensor.shape() == tensor.shape();
//!     is_elementwise.then_some(&read.tensor)
//! }
//!
//! let x = tenweft_te::placeholder("x", 3, tenweft_abi::DType::F32)?;
//! assert_eq!(find_replacements(&Dataflow::new(vec![-&-&x]))?.len(), 1);
//! # Ok::<(), tenweft_abi::Error>(())
//! ```

mod blocks;
mod channels_last;
mod code;
mod decode;
pub(crate) mod extremes;
mod fold;
mod formulas;
mod masks;
mod merge;
mod narrow;
mod rebuild;
mod reorder;
mod repeated;
mod rounding;
mod scans;
mod streams;
mod unread_rows;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{DType, Dot, Precision, Result, Target};

use crate::Tensor;
use crate::graph::Graph;
use crate::stage::Form;
use narrow::IntegerDots::{self, Halves, MixedBytes, SignedBytes};
pub use narrow::PANEL_WIDTH;
use narrow::{activations, decoded, integers, widen, words};

/// Every pass, in the order in which the default rules run them.
///
/// Stored traces name a pass, and the stages that it leaves. So once a pass is released, a change to what it does needs a
/// new name.
pub const PASSES: &[Pass] = &[
    // This pass comes first, since a rebuilt graph no longer says which stages are partial products.
    Pass { name: "reorder_products", is_for: any_target, find_replacements: reorder::find_replacements },
    Pass { name: "drop_unread_rows", is_for: any_target, find_replacements: unread_rows::find_replacements },
    Pass { name: "merge_equal_stages", is_for: any_target, find_replacements: merge::find_replacements },
    Pass { name: "fold_constants", is_for: any_target, find_replacements: fold::find_replacements },
    Pass { name: "decode_where_read", is_for: any_target, find_replacements: decode::find_replacements },
    Pass { name: "put_channels_last", is_for: any_target, find_replacements: channels_last::find_replacements },
    Pass { name: "find_extremes_first", is_for: cpus, find_replacements: extremes::find_replacements },
    Pass { name: "compute_by_blocks", is_for: cpus, find_replacements: blocks::find_replacements },
    // A trace is replayed without a target, so each kind of instructions has passes of its own.
    Pass {
        name: "quantize_for_halves",
        is_for: |target| may_quantize(target, Halves),
        find_replacements: |graph| Ok(activations::quantize(graph, Halves)),
    },
    Pass {
        name: "quantize_for_mixed_bytes",
        is_for: |target| may_quantize(target, MixedBytes),
        find_replacements: |graph| Ok(activations::quantize(graph, MixedBytes)),
    },
    Pass {
        name: "quantize_for_signed_bytes",
        is_for: |target| may_quantize(target, SignedBytes),
        find_replacements: |graph| Ok(activations::quantize(graph, SignedBytes)),
    },
    Pass {
        name: "pack_quantized_weights",
        is_for: |target| cpus(target) || target.has_matrix_instructions(),
        find_replacements: |graph| Ok(decoded::pack_weights(graph)),
    },
    Pass {
        name: "multiply_halves",
        is_for: |target| Halves.suit(target),
        find_replacements: |graph| Ok(integers::multiply(graph, Halves)),
    },
    Pass {
        name: "multiply_mixed_bytes",
        is_for: |target| MixedBytes.suit(target),
        find_replacements: |graph| Ok(integers::multiply(graph, MixedBytes)),
    },
    Pass {
        name: "multiply_signed_bytes",
        is_for: |target| SignedBytes.suit(target),
        find_replacements: |graph| Ok(integers::multiply(graph, SignedBytes)),
    },
    Pass {
        name: "multiply_bf16_pairs",
        is_for: |target| target.has_vector_dot(Dot::Bf16),
        find_replacements: |graph| Ok(words::pair_bf16(graph)),
    },
    Pass {
        name: "round_to_bf16_pairs",
        is_for: |target| target.has_vector_dot(Dot::Bf16) && target.precision() == Precision::Bf16,
        find_replacements: |graph| Ok(words::round_to_bf16(graph)),
    },
    Pass { name: "widen_reused_operands", is_for: cpus, find_replacements: |graph| Ok(widen::widen_operands(graph)) },
    Pass {
        name: "round_to_tf32",
        is_for: |target| target.has_matrix_instructions() && target.precision() == Precision::Tf32,
        find_replacements: |graph| rounding::round_products(graph, DType::F32),
    },
    Pass {
        name: "round_to_bf16",
        is_for: |target| target.has_matrix_instructions() && target.precision() == Precision::Bf16,
        find_replacements: |graph| rounding::round_products(graph, DType::BF16),
    },
    Pass {
        name: "multiply_bytes",
        is_for: Target::has_matrix_instructions,
        find_replacements: |graph| Ok(integers::multiply_bytes(graph)),
    },
    Pass { name: "copy_repeated_operands", is_for: any_target, find_replacements: repeated::find_replacements },
    Pass {
        name: "stream_products",
        is_for: Target::has_matrix_instructions,
        find_replacements: streams::find_replacements,
    },
    Pass { name: "scan_by_levels", is_for: Target::is_gpu, find_replacements: scans::find_replacements },
    // This pass comes last, since a further reader of a stage might need the elements that it lets a kernel skip.
    Pass { name: "skip_masked_work", is_for: cpus, find_replacements: masks::find_replacements },
];

fn any_target(_: &Target) -> bool {
    true
}

fn cpus(target: &Target) -> bool {
    !target.is_gpu()
}

fn may_quantize(target: &Target, dots: IntegerDots) -> bool {
    target.precision() == Precision::Int8 && dots.suit(target)
}

/// One rewrite.
pub struct Pass {
    /// The name in traces.
    pub name: &'static str,
    /// Whether the default rules run the pass for a target.
    pub is_for: fn(&Target) -> bool,
    find_replacements: fn(&Dataflow) -> Result<Replacements>,
}

/// For some tensors of a graph, the tensor to compute instead.
pub type Replacements = FxHashMap<Tensor, Tensor>;

/// A graph as a pass sees it: a [`Graph`] without the order of its inputs, which no pass can change.
pub struct Dataflow {
    /// The first tensor of each stage, after the stages that it reads.
    pub stages: Vec<Tensor>,
    /// The results. Each is a computed tensor, and none is listed twice.
    pub outputs: Vec<Tensor>,
}

/// What a pass has made of a graph.
pub struct Rewritten {
    /// The new graph. Its outputs have the names of the old outputs.
    pub graph: Dataflow,
    /// For each tensor of the old graph that is still computed, the tensor of the new graph that has its values.
    pub successors: Replacements,
}

impl Dataflow {
    /// The graph that computes `outputs`.
    pub fn new(outputs: Vec<Tensor>) -> Self {
        Self { stages: Graph::stages_of(&outputs), outputs }
    }

    /// The tensors that are made from params and constants alone.
    fn weights(&self) -> FxHashSet<&Tensor> {
        let mut weights = FxHashSet::default();
        for tensor in &self.stages {
            let stage = tensor.stage();
            let is_computed_once = stage.has_loops() && stage.inputs.iter().all(|input| weights.contains(input));
            if is_computed_once || matches!(stage.form, Form::Param(_)) {
                weights.insert(tensor);
            }
        }
        weights
    }

    /// The tensors whose arrays are changed in place. Each belongs to one update or recurrence, and no other stage reads it.
    fn updated_tensors(&self) -> FxHashSet<&Tensor> {
        let bases = self.stages.iter().filter_map(|tensor| match &tensor.stage().form {
            Form::Update { base, .. } => Some(base),
            _ => (tensor.stage().is_private || tensor.stage().assigns.is_some()).then_some(tensor),
        });
        bases.collect()
    }
}

/// The stages that read each stage.
struct Readers<'a>(FxHashMap<u64, Vec<&'a Tensor>>);

impl<'a> Readers<'a> {
    fn of(graph: &'a Dataflow) -> Self {
        let mut readers: FxHashMap<u64, Vec<&Tensor>> = FxHashMap::default();
        for tensor in &graph.stages {
            for input in &tensor.stage().inputs {
                readers.entry(input.stage().id).or_default().push(tensor);
            }
        }
        Self(readers)
    }

    fn of_tensor(&self, tensor: &Tensor) -> &[&'a Tensor] {
        self.0.get(&tensor.stage().id).map_or(&[], Vec::as_slice)
    }
}

impl Pass {
    /// The rewritten graph, or `None` if the pass finds nothing to do.
    pub fn run(&self, graph: &Dataflow) -> Result<Option<Rewritten>> {
        let mut replacements = (self.find_replacements)(graph).map_err(|error| error.context(self.name))?;
        for base in graph.updated_tensors() {
            replacements.remove(base);
        }
        if replacements.is_empty() {
            return Ok(None);
        }
        rebuild::rebuild(graph, &replacements)
    }
}

/// Notes that each tensor of one stage is replaced by the same tensor of another stage.
fn replace_stage(replacements: &mut Replacements, old: &Tensor, new: &Tensor) {
    replacements.extend(old.siblings().into_iter().zip(new.siblings()));
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_pass_follows_the_one_that_leaves_elements_unwritten() {
        assert_eq!(super::PASSES.last().unwrap().name, "skip_masked_work");
    }
}
