//! Makes a graph again with some of its run-time sizes fixed, or with other hints.

use rustc_hash::FxHashMap;

use crate::graph::Graph;
use crate::index::{Atom, Index, NamedSize};
use crate::stage::{Body, Form, Piece, Read, Stage};
use crate::{Size, Tensor};

impl Graph {
    /// The sizes that only the inputs of a call give, each with its hint.
    pub fn sizes_of_calls(&self) -> Vec<NamedSize> {
        let mut sizes: Vec<NamedSize> = Vec::new();
        for extent in self.inputs.iter().flat_map(Tensor::extents) {
            if let Some(Atom::Size(size)) = extent.as_atom()
                && !self.sizes_of_params.contains(&size.name)
                && !sizes.contains(size)
            {
                sizes.push(size.clone());
            }
        }
        sizes
    }

    /// The graph with `value` in place of each size that it names. The new graph checks nothing, and still lists all sizes.
    ///
    /// `None` if no call could have such sizes, or if the graph has more to it than kernels that run once.
    pub fn resized(&self, value: &dyn Fn(&NamedSize) -> Option<Index>) -> Option<Graph> {
        let resize = |index: &Index| index.with_named_sizes(value);
        let mut copies: FxHashMap<Tensor, Tensor> = FxHashMap::default();
        for tensor in self.inputs.iter().chain(&self.stages) {
            if !copies.contains_key(tensor) {
                let copy = resized_tensor(tensor, &resize, &copies)?;
                copies.extend(tensor.siblings().into_iter().zip(copy.siblings()));
            }
        }
        let mut graph = self.clone();
        for tensor in graph.inputs.iter_mut().chain(&mut graph.stages).chain(&mut graph.outputs) {
            *tensor = copies[tensor].clone();
        }
        graph.stages.sort_by_key(|tensor| tensor.stage().id);
        Some(graph)
    }
}

fn resized_tensor(
    tensor: &Tensor,
    resize: &dyn Fn(&Index) -> Index,
    copies: &FxHashMap<Tensor, Tensor>,
) -> Option<Tensor> {
    let stage = tensor.stage();
    let is_negative = |index: &Index| resize(index).as_constant().is_some_and(|value| value < 0);
    let mut slacks = stage.requirements.iter().map(|requirement| &requirement.slack);
    if stage.is_read_by_host()
        || stage.assigns.is_some()
        || slacks.any(is_negative)
        || stage.extents().iter().any(is_negative)
    {
        return None;
    }
    // Proofs about such indices take long, and all the longer with a limit in place of each size.
    if stage.indices().iter().any(|index| !index.derived_sizes().is_empty() || resize(index).needs_name()) {
        return None;
    }
    if stage.is_given() && (stage.sizes().is_empty() || matches!(stage.form, Form::Param(_))) {
        return Some(tensor.clone());
    }

    let resize_all = |indices: &[Index]| indices.iter().map(resize).collect();
    let new_read = |read: &Read| Read { tensor: copies[&read.tensor].clone(), ..read.map_indices(resize) };
    let new_body = |body: &Body| body.map(|leaf| leaf.map_leaf(resize, |read| crate::code::Kind::Read(new_read(read))));
    let mut form = stage.form.mapped(&new_body, &|input| copies[input].clone());
    match &mut form {
        Form::Reduce { extents, .. } => *extents = resize_all(extents),
        Form::Update { extents, target, .. } => (*extents, *target) = (resize_all(extents), resize_all(target)),
        Form::Pieces { pieces, .. } => {
            for Piece { start, end, .. } in pieces {
                (*start, *end) = (resize(start), resize(end));
            }
        }
        Form::Input | Form::Param(_) | Form::Map(_) => {}
        _ => return None,
    }
    let shape: Vec<Size> = tensor.extents().iter().map(|extent| resize(extent).into()).collect();
    let control = stage.control.as_ref().map(new_body);
    let mut copy = Stage::with_control(&stage.name, &shape, stage.dtypes.clone(), form, control, None);
    copy.relevant = resize_all(&stage.relevant);
    copy.is_layout = stage.is_layout;
    copy.axis_names.clone_from(&stage.axis_names);
    Some(copy.into())
}
