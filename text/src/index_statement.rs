//! Index statements: finds the axes and their extents, and defines the tensor.
//!
//! In `c[I, J] += a[I, K] * b[K, J]`, `I` and `J` are the axes of the result, and `K` is reduced, since it is only on the
//! right. An axis runs over the dimensions that it indexes alone, which must agree, unless `where` gives its extent.

use rustc_hash::FxHashSet;
use tenweft_abi::{DType, Error, Result};
use tenweft_te::ir::{Axis, define, define_scatter};
use tenweft_te::{Expr, Reducer, Size, Tensor, same_size};

use tenweft_topi::table::Argument as Value;

use crate::expression::{Axes, into_element};
use crate::scope::{Meaning, Scope};
use crate::syntax::{Expression, IndexStatement, Name, NodeId, NodeKind};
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
        let names = statement.axes.iter().chain(self.axes_on_the_right(statement, &indexed)?);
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
            let (base, indices) = match &node.kind {
                NodeKind::Read(name, indices) => (self.meaning(name)?, indices),
                NodeKind::Subscript(base, indices) => (self.base_of_subscript(base)?, indices),
                _ => continue,
            };
            let tensor = match self.resolved(base)? {
                Meaning::Value(Value::Tensor(tensor)) => tensor,
                // An axis cannot number the members of a group, so a tensor was meant.
                Meaning::Group(name) if indices.iter().any(|&index| self.is_unknown_name(index)) => {
                    return Err(self.missing_member(&name).with_span(node.span.clone()));
                }
                _ => continue,
            };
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

    /// What is indexed in `layer.weight[I, K]` or `parts[0][I]`. It is found before the axes, so it cannot use them.
    fn base_of_subscript(&mut self, base: &Expression) -> Result<Meaning> {
        for node in &self.syntax.nodes[base.clone()] {
            if matches!(node.kind, NodeKind::Call(..) | NodeKind::Method(..)) {
                let error = Error::invalid("the result of a call cannot be indexed in an index statement");
                return Err(error.help("give the call a statement of its own").with_span(node.span.clone()));
            }
        }
        self.meaning_of_expression(base, Some(&Axes::default()))
    }

    fn is_unknown_name(&self, id: NodeId) -> bool {
        self.syntax.name(id).is_some_and(|name| !self.is_defined(&name.text))
    }

    /// The names that are used as axes outside the left side's list, with repeats.
    fn axes_on_the_right(
        &self,
        statement: &'a IndexStatement,
        indexed: &[IndexedDimension<'a>],
    ) -> Result<Vec<&'a Name>> {
        let syntax = self.syntax;
        let words: FxHashSet<NodeId> =
            syntax.nodes[statement.nodes()].iter().flat_map(|node| words_of(syntax, &node.kind)).collect();
        let mut names = Vec::new();
        for name in statement.nodes().filter(|id| !words.contains(id)).filter_map(|id| syntax.name(id)) {
            if self.is_axis(name, statement, indexed)? {
                names.push(name);
            }
        }
        names.extend(statement.extents.iter().map(|(name, _)| name));
        Ok(names)
    }

    /// Whether a name on the right is an axis even if neither the left side nor `where` says so.
    ///
    /// A named size is an axis if it stands alone as an index in a reduction or a scatter. A plain number never is.
    fn is_axis(&self, name: &Name, statement: &IndexStatement, indexed: &[IndexedDimension<'a>]) -> Result<bool> {
        let text = name.text.as_str();
        if !self.is_defined(text) || self.is_tensor(name) {
            return Ok(true);
        }
        if statement.is_map() || !indexed.iter().any(|dimension| dimension.axis.text == text) {
            return Ok(false);
        }
        if self.named_size(text).is_some() || self.scalar(text).is_none() {
            return Ok(true);
        }
        // The variable of a caller's loop must not silently take the place of a function's axis.
        let mut stated_axes = statement.axes.iter().chain(statement.extents.iter().map(|(axis, _)| axis));
        if !self.is_local(text) && !stated_axes.any(|axis| axis.text == text) {
            let error = name.fault("is a number outside the function, and could also be an axis here");
            return Err(error.help("give the axis another name, or pass the number as an argument"));
        }
        Ok(false)
    }

    fn extent(&mut self, axis: &Name, statement: &IndexStatement, indexed: &[IndexedDimension<'_>]) -> Result<Size> {
        let mut stated = statement.extents.iter().filter(|(name, _)| name.text == axis.text);
        if let Some((_, extent)) = stated.next() {
            if let Some((repeated, _)) = stated.next() {
                return Err(repeated.fault("is given an extent twice"));
            }
            return self.size(extent);
        }

        let mut dimensions = indexed.iter().filter(|dimension| dimension.axis.text == axis.text).peekable();
        // A function's axis owes nothing to a size of the top level that happens to have the same name.
        if let Some(named_size) = &self.named_size(&axis.text)
            && (self.is_local(&axis.text) || dimensions.peek().is_none())
        {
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
