//! Finds all that reads a product, up to the reductions.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Context;
use crate::Tensor;
use crate::contraction_order::expected_volume;
use crate::stage::{Form, Stage};

/// Each sink may compute the product again. Attention and its gradients have seven.
const MAX_SINKS: usize = 10;
/// A longer chain would be too much code for each element of a tile.
const MAX_MAPS: usize = 64;

/// A set of a region's sinks, with a bit for each.
pub(super) type Sinks = u16;

pub(super) struct Region {
    pub product: Tensor,
    /// The element-wise stages that are made from the product.
    pub maps: FxHashSet<Tensor>,
    /// The reductions that read the product or those stages, in the order of the graph.
    pub sinks: Vec<Tensor>,
}

/// Whether the stage's values are all that there is to it, so that its code can stand for it.
pub(super) fn is_plain(stage: &Stage) -> bool {
    stage.stored_inputs.is_empty()
        && stage.control.is_none()
        && stage.assigns.is_none()
        && !stage.is_read_by_host()
        && !stage.is_private
        && !stage.is_layout
}

impl Region {
    /// `None` if anything needs the product or one of its maps stored.
    pub fn find(context: &Context<'_>, product: &Tensor) -> Option<Self> {
        if !context.can_be_inner(product) {
            return None;
        }
        let mut region = Self { product: product.clone(), maps: FxHashSet::default(), sinks: Vec::new() };
        let mut pending = vec![product];
        while let Some(tensor) = pending.pop() {
            if context.graph.outputs.contains(tensor) || region.maps.len() > MAX_MAPS {
                return None;
            }
            for &reader in context.readers.of_tensor(tensor) {
                let stage = reader.stage();
                if !is_plain(stage) || stage.within != product.stage().within || context.replaced.contains(reader) {
                    return None;
                }
                match stage.form {
                    Form::Reduce { .. } => region.sinks.push(reader.clone()),
                    Form::Map(_) if expected_volume(&reader.extents()) == expected_volume(&product.extents()) => {
                        if region.maps.insert(reader.clone()) {
                            pending.push(reader);
                        }
                    }
                    _ => return None,
                }
            }
        }
        region.sinks.sort_by_key(|sink| sink.stage().id);
        region.sinks.dedup();
        (region.sinks.len() <= MAX_SINKS).then_some(region)
    }

    /// Whether the program itself rounds the product, or something that is made from it, to 16 bits.
    pub fn is_rounded(&self) -> bool {
        self.maps.iter().any(|map| map.dtype().arithmetic() != map.dtype())
    }

    /// For each stage that is a sink or depends on one, those sinks.
    pub fn sinks_behind(&self, context: &Context<'_>) -> FxHashMap<u64, Sinks> {
        let mut behind: FxHashMap<u64, Sinks> = FxHashMap::default();
        for tensor in &context.graph.stages {
            let stage = tensor.stage();
            let mut sinks = self.sinks.iter().position(|sink| sink == tensor).map_or(0, |position| 1 << position);
            for input in stage.inputs.iter().chain(&stage.measurements) {
                sinks |= behind.get(&input.stage().id).unwrap_or(&0);
            }
            if sinks != 0 {
                behind.insert(stage.id, sinks);
            }
        }
        behind
    }
}
