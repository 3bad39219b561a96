//! Index statements: finds the axes and their extents, and defines the tensor.

use rustc_hash::FxHashSet;
use tenweft_abi::{DType, Result};
use tenweft_te::ir::{Axis, define, define_scatter};
use tenweft_te::{Reducer, Size, Tensor, same_size};

use super::expression::{Axes, bare_words, scalar};
use super::scope::Scope;
use super::syntax::{IndexStatement, Name, NodeId, NodeKind};

/// A dimension that a bare name indexes alone.
struct Indexed<'a> {
    axis: &'a Name,
    tensor: Tensor,
    dimension: usize,
}

impl Indexed<'_> {
    fn size(&self) -> &Size {
        &self.tensor.shape()[self.dimension]
    }

    /// The size that both this dimension and `extent` are. `source` says where the axis got that extent.
    fn agreeing(&self, extent: &Size, source: &str) -> Result<Size> {
        let (axis, size) = (self.axis, self.size());
        let mismatch = || format!("`{}` runs over {extent} {source}, and over {size} in {}", axis.text, self.tensor);
        same_size(extent, size, mismatch).map_err(|error| error.with_span(axis.span.clone()))
    }
}

impl<'a> Scope<'a> {
    pub fn index_statement(&mut self, statement: &'a IndexStatement) -> Result<Tensor> {
        let indexed = self.indexed_dimensions(statement)?;
        let mut axes = Axes::default();
        let mut in_order = Vec::new();
        for (position, name) in statement.axes.iter().chain(self.axes_on_the_right(statement, &indexed)).enumerate() {
            let is_left = position < statement.axes.len();
            if axes.contains_key(name.text.as_str()) {
                if is_left {
                    return Err(name.fault("is on the left twice"));
                }
                continue;
            }
            let axis = Axis::new(Some(&name.text), self.extent(name, statement, &indexed)?);
            if !is_left && statement.is_map() {
                return Err(name.fault("is only on the right of `=`").help("to sum over it, write `+=`"));
            }
            axes.insert(&name.text, axis.clone());
            in_order.push(axis);
        }
        let blame =
            |error: tenweft_abi::Error| error.with_span(self.syntax.nodes[statement.value.end - 1].span.clone());
        let value = scalar(self.evaluate(&statement.value, Some(&axes))?).map_err(blame)?;
        if let Some(target) = &statement.target {
            let (base, indices) = (self.tensor(&statement.name)?, self.indices(target, &axes)?);
            let updated =
                define_scatter(&statement.name.text, &base, &in_order, &indices, &value, statement.symbol == "+=");
            return updated.map_err(|error| error.with_span(self.syntax.nodes[target.end - 1].span.clone()));
        }
        let reduced = in_order.split_off(statement.axes.len());
        let (dtype, truth) = (value.dtype(), value.cast(DType::Bool));
        let fold =
            |reducer: Reducer, value| if reduced.is_empty() { value } else { reducer.over(reduced.clone(), value) };
        let value = match statement.symbol {
            "+=" => fold(Reducer::Sum, value),
            "*=" => fold(Reducer::Prod, value),
            ">=" => fold(Reducer::Max, value),
            "<=" => fold(Reducer::Min, value),
            "&=" => fold(Reducer::Min, truth).cast(dtype),
            "|=" => fold(Reducer::Max, truth).cast(dtype),
            _ => value,
        };
        define(&statement.name.text, &in_order, &value).map_err(|error| error.with_span(statement.name.span.clone()))
    }

    fn indexed_dimensions(&mut self, statement: &IndexStatement) -> Result<Vec<Indexed<'a>>> {
        let (syntax, mut indexed) = (self.syntax, Vec::new());
        for node in &syntax.nodes[statement.nodes()] {
            if let NodeKind::Read(name, indices) = &node.kind {
                let tensor = self.tensor(name)?;
                tensor.at_span(&vec![0.into(); indices.len()], node.span.clone()).check()?;
                let alone =
                    indices.iter().enumerate().filter_map(|(dimension, &index)| Some((dimension, syntax.name(index)?)));
                indexed.extend(alone.map(|(dimension, axis)| Indexed { axis, tensor: tensor.clone(), dimension }));
            }
        }
        Ok(indexed)
    }

    /// With repeats. A named size is an axis only if `where` names it, or it stands alone as an index in a reduction.
    fn axes_on_the_right(&self, statement: &'a IndexStatement, indexed: &[Indexed<'a>]) -> Vec<&'a Name> {
        let syntax = self.syntax;
        let words: FxHashSet<NodeId> =
            syntax.nodes[statement.nodes()].iter().flat_map(|node| bare_words(syntax, &node.kind)).collect();
        let is_axis = |name: &&Name| {
            !self.sizes.contains_key(name.text.as_str())
                || !statement.is_map() && indexed.iter().any(|it| it.axis.text == name.text)
        };
        let names = statement.nodes().filter(|id| !words.contains(id)).filter_map(|id| syntax.name(id)).filter(is_axis);
        names.chain(statement.extents.iter().map(|(name, _)| name)).collect()
    }

    fn extent(&mut self, axis: &Name, statement: &IndexStatement, indexed: &[Indexed<'_>]) -> Result<Size> {
        let mut stated = statement.extents.iter().filter(|(name, _)| name.text == axis.text);
        match (stated.next(), stated.next()) {
            (_, Some((again, _))) => return Err(again.fault("is given an extent twice")),
            (Some((_, extent)), None) => return self.size(extent),
            _ => {}
        }
        let mut dimensions = indexed.iter().filter(|it| it.axis.text == axis.text);
        if let Some(size) = self.sizes.get(axis.text.as_str()) {
            let checked =
                |extent: Size, it: &Indexed<'_>| Ok(extent.checked_with(&it.agreeing(size, "as a named size")?));
            return dimensions.try_fold(size.clone(), checked);
        }
        let Some(first) = dimensions.next() else {
            let is_tensor = self.is_tensor(axis) && statement.axes.iter().all(|left| left.text != axis.text);
            return Err(if is_tensor {
                axis.fault("is a tensor, so it needs indices")
                    .help(format!("write `{0}[...]`, or `{0}[]` for rank 0", axis.text))
            } else {
                axis.fault("has no known extent, since it indexes no dimension alone")
                    .help(format!("add `where {} in ...`", axis.text))
            });
        };
        let source = format!("in {}", first.tensor);
        dimensions.try_fold(first.size().clone(), |extent, other| other.agreeing(&extent, &source))
    }
}
