//! The error for a read that cannot be proven in bounds.
//!
//! ```text
//! `x` is read out of bounds: the index reaches 8, and its shape is [8]
//!   = help: use `where i in 7`, or guard the read with `.when(i + 1 < 8, 0)`
//! ```

use tenweft_abi::Error;

use super::bounds::Limit;
use crate::compute::Axis;
use crate::index::{Atom, Facts, Index, Var};

/// The error for a `limit` of a read over `axes`, whose slack may fall to `least_slack` under the conditions of `case`.
pub(super) fn refusal(axes: &[Axis], limit: &Limit<'_>, least_slack: Option<Index>, case: &[Index]) -> Error {
    let name = limit.tensor.name();
    let shape = limit.tensor.shape();
    let subject = if shape.len() == 1 { "the index".to_owned() } else { format!("index {}", limit.dimension) };
    let unproven = format!("cannot prove that `{name}` is read in bounds");
    let Some(least_slack) = least_slack else {
        return Error::invalid(format!("{unproven}: {subject} has no known limit"));
    };
    let reach = if limit.is_upper { shape[limit.dimension].index() - 1 - &least_slack } else { least_slack.clone() };
    // Only a linear index over a box is sure to reach its bound.
    let is_box = case.iter().all(|condition| is_linear(condition) && condition.vars().len() < 2);
    let claim = if is_box && is_linear(limit.index) {
        format!("`{name}` is read out of bounds: {subject} reaches {reach}")
    } else {
        format!("{unproven}: {subject} may reach {reach}")
    };
    let error = Error::invalid(format!("{claim}, and its shape is {shape:?}"));
    if limit.index.vars().is_empty() { error } else { error.help(advice(axes, limit, &least_slack)) }
}

fn is_linear(index: &Index) -> bool {
    index.vars().into_iter().all(|var| index.has_constant_stride(var))
}

/// How to mend the read. The advice is specific if the index's axes have names, as they do in a program's text.
fn advice(axes: &[Axis], limit: &Limit<'_>, least_slack: &Index) -> String {
    let index = limit.index;
    let name_of = |var: Var| Axis::find(axes, var).and_then(|axis| axis.name.clone());
    if index.vars().into_iter().any(|var| name_of(var).is_none()) {
        return "use a smaller extent, or guard the read with `.when`".to_owned();
    }
    let text = index.print(&|atom| if let Atom::Var(var) = atom { name_of(*var) } else { None });
    let size = &limit.tensor.shape()[limit.dimension];
    let condition = if limit.is_upper { format!("{text} < {size}") } else { format!("{text} >= 0") };
    let guard = format!("guard the read with `.when({condition}, 0)`");

    // An axis plus a constant stays in bounds if the axis is shortened by as much as the index goes too far.
    if limit.is_upper
        && let Some(var) = (index - index.constant()).as_var()
        && let Some(Axis { name: Some(name), extent, .. }) = Axis::find(axes, var)
    {
        let shorter = extent.index() + least_slack;
        if Facts::default().proves(&shorter) {
            return format!("use `where {name} in {shorter}`, or {guard}");
        }
    }
    guard
}
