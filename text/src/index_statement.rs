//! Index statements: finds the axes and their extents, and defines the tensor.
//!
//! In `c[I, J] += a[I, K] * b[K, J]`, `I` and `J` are the axes of the result, and `K` is reduced, since it is only on the
//! right. An axis runs over the dimensions that it indexes alone, which must agree, unless `where` gives its extent.

use rustc_hash::FxHashSet;
use tenweft_abi::{DType, Result};
use tenweft_te::ir::{Axis, define, define_scatter};
use tenweft_te::{Expr, Reducer, Size, Tensor, same_size};

use crate::expression::{Axes, into_element};
use crate::scope::Scope;
use crate::syntax::{IndexStatement, Name, NodeId, NodeKind};
use crate::words::words_of;

/// A dimension of a tensor whose index is nothing but a name.
struct IndexedDimension<'a> {
    axis: &'a Name,
    tensor: Tensor,
    dimension: usize,
}

impl IndexedDimension<'_> {
    fn size(&self) -> &Size {
        &self.tensor.shape()[self.dimension]
    }

    /// Requires this dimension to have the size `extent`. `origin` says where the axis got that extent.
    fn agree_with(&self, extent: &Size, origin: &str) -> Result<Size> {
        let Self { axis, tensor, .. } = self;
        let mismatch = || format!("`{}` runs over {extent} {origin}, and over {} in {tensor}", axis.text, self.size());
        same_size(extent, self.size(), mismatch).map_err(|error| error.with_span(axis.span.clone()))
    }
}

/// The axes of one statement.
#[derive(Default)]
struct StatementAxes<'a> {
    by_name: Axes<'a>,
    /// The axes on the left, and then the others in the order of their first mention.
    in_order: Vec<Axis>,
}

impl<'a> Scope<'a> {
    pub fn index_statement(&mut self, statement: &'a IndexStatement) -> Result<Tensor> {
        let syntax = self.syntax;
        let name = &statement.name;
        let axes = self.find_axes(statement)?;
        let value = self.evaluate(&statement.value, Some(&axes.by_name))?;
        let value = into_element(value).map_err(|error| error.with_span(syntax.span(&statement.value)))?;

        if let Some(target) = &statement.scatter_target {
            let base = self.tensor(name)?;
            let indices = self.target_indices(target, &axes.by_name)?;

            return define_scatter(&name.text, &base, &axes.in_order, &indices, &value, reducer_of(statement.symbol))
                .map_err(|error| error.with_span(syntax.span(target)));
        }
        let (spatial, reduced) = axes.in_order.split_at(statement.axes.len());
        define(&name.text, spatial, &reduce(statement.symbol, reduced, value))
            .map_err(|error| error.with_span(name.span.clone()))
    }

    fn find_axes(&mut self, statement: &'a IndexStatement) -> Result<StatementAxes<'a>> {
        let indexed = self.indexed_dimensions(statement)?;
        let mut axes = StatementAxes::default();
        let names = statement.axes.iter().chain(self.axes_on_the_right(statement, &indexed));
        for (position, name) in names.enumerate() {
            let is_on_left = position < statement.axes.len();
            if axes.by_name.contains_key(name.text.as_str()) {
                if is_on_left {
                    return Err(name.fault("is on the left twice"));
                }
                continue;
            }
            let axis = Axis::new(Some(&name.text), self.extent(name, statement, &indexed)?);
            if !is_on_left && statement.is_map() {
                return Err(name.fault("is only on the right of `=`").help("to sum over it, write `+=`"));
            }
            axes.by_name.insert(&name.text, axis.clone());
            axes.in_order.push(axis);
        }
        Ok(axes)
    }

    fn indexed_dimensions(&mut self, statement: &IndexStatement) -> Result<Vec<IndexedDimension<'a>>> {
        let syntax = self.syntax;
        let mut indexed = Vec::new();
        for node in &syntax.nodes[statement.nodes()] {
            let NodeKind::Read(name, indices) = &node.kind else { continue };
            let tensor = self.tensor(name)?;
            // A trial read reports a wrong number of indices, before any of them is matched with a dimension.
            tensor.at_span(&vec![0.into(); indices.len()], node.span.clone()).check()?;
            for (dimension, &index) in indices.iter().enumerate() {
                if let Some(axis) = syntax.name(index) {
                    indexed.push(IndexedDimension { axis, tensor: tensor.clone(), dimension });
                }
            }
        }
        Ok(indexed)
    }

    /// The names that are used as axes outside the left side's list, with repeats.
    ///
    /// A named size is an axis only if `where` names it, or if it stands alone as an index in a reduction or a scatter.
    fn axes_on_the_right(&self, statement: &'a IndexStatement, indexed: &[IndexedDimension<'a>]) -> Vec<&'a Name> {
        let syntax = self.syntax;
        let words: FxHashSet<NodeId> =
            syntax.nodes[statement.nodes()].iter().flat_map(|node| words_of(syntax, &node.kind)).collect();
        let mut names = Vec::new();
        for name in statement.nodes().filter(|id| !words.contains(id)).filter_map(|id| syntax.name(id)) {
            let is_size = self.sizes.contains_key(name.text.as_str());
            let stands_alone = || indexed.iter().any(|dimension| dimension.axis.text == name.text);
            if !is_size || (!statement.is_map() && stands_alone()) {
                names.push(name);
            }
        }
        names.extend(statement.extents.iter().map(|(name, _)| name));
        names
    }

    fn extent(&mut self, axis: &Name, statement: &IndexStatement, indexed: &[IndexedDimension<'_>]) -> Result<Size> {
        let mut stated = statement.extents.iter().filter(|(name, _)| name.text == axis.text);
        if let Some((_, extent)) = stated.next() {
            if let Some((repeated, _)) = stated.next() {
                return Err(repeated.fault("is given an extent twice"));
            }
            return self.size(extent);
        }

        let mut dimensions = indexed.iter().filter(|dimension| dimension.axis.text == axis.text);
        if let Some(named_size) = self.sizes.get(axis.text.as_str()) {
            let mut extent = named_size.clone();
            for dimension in dimensions {
                extent = extent.checked_with(&dimension.agree_with(named_size, "as a named size")?);
            }
            return Ok(extent);
        }

        let Some(first) = dimensions.next() else {
            let name = &axis.text;
            let is_on_left = statement.axes.iter().any(|left| left.text == *name);
            if self.is_tensor(axis) && !is_on_left {
                let advice = format!("write `{name}[...]`, or `{name}[]` for rank 0");
                return Err(axis.fault("is a tensor, so it needs indices").help(advice));
            }
            let advice = format!("add `where {name} in ...`");
            return Err(axis.fault("has no known extent, since it indexes no dimension alone").help(advice));
        };
        let origin = format!("in {}", first.tensor);
        let mut extent = first.size().clone();
        for dimension in dimensions {
            extent = dimension.agree_with(&extent, &origin)?;
        }
        Ok(extent)
    }
}

/// `value` reduced over `axes`, as the statement's `symbol` says.
fn reduce(symbol: &str, axes: &[Axis], value: Expr) -> Expr {
    let over_axes =
        |reducer: Reducer, terms: Expr| if axes.is_empty() { terms } else { reducer.over(axes.to_vec(), terms) };
    match symbol {
        "&=" => over_axes(Reducer::Min, value.cast(DType::Bool)).cast(value.dtype()),
        "|=" => over_axes(Reducer::Max, value.cast(DType::Bool)).cast(value.dtype()),
        _ => match reducer_of(symbol) {
            Some(reducer) => over_axes(reducer, value),
            None => value,
        },
    }
}

/// The reducer of a symbol that combines values as they are, in a reduction or in a scatter.
fn reducer_of(symbol: &str) -> Option<Reducer> {
    match symbol {
        "+=" => Some(Reducer::Sum),
        "*=" => Some(Reducer::Prod),
        ">=" => Some(Reducer::Max),
        "<=" => Some(Reducer::Min),
        _ => None,
    }
}
