//! Finds the names in an expression that are not values: `f32` in `cast(x, f32)`, and `x` in `x.dtype()` and `x.shape`.
//!
//! Such a *word* is neither an input nor an axis, and is passed to its operator as text.

use tenweft_abi::DType;
use tenweft_topi::table::Operator;

use crate::syntax::{Argument, NodeId, NodeKind, Syntax};

/// The names of the parameters that take a dtype.
const DTYPE_PARAMETERS: [&str; 2] = ["dtype", "out_dtype"];

/// The children of a node that are words.
pub(crate) fn words_of(syntax: &Syntax, kind: &NodeKind) -> Vec<NodeId> {
    let mut children = match kind {
        // A function does not say which of its parameters are dtypes, so there the name of any dtype is a word.
        NodeKind::Call(name, arguments) if syntax.functions.contains_key(&name.text) => {
            let is_dtype = |id: &NodeId| syntax.name(*id).is_some_and(|word| word.text.parse::<DType>().is_ok());
            arguments.iter().map(|argument| argument.value).filter(is_dtype).collect()
        }
        NodeKind::Attribute(receiver, _) => vec![*receiver],
        NodeKind::Call(name, arguments) if name.text == "const" => dtype_arguments(arguments, Some(1)),
        NodeKind::Call(name, arguments) => {
            let parameters = Operator::find(&name.text).map(Operator::parameters).unwrap_or_default();
            dtype_arguments(arguments, parameters.iter().position(|parameter| DTYPE_PARAMETERS.contains(parameter)))
        }
        NodeKind::Method(receiver, name, arguments) => match name.text.as_str() {
            "cast" => dtype_arguments(arguments, Some(0)),
            "dtype" => vec![*receiver],
            "val" if !arguments.is_empty() => vec![*receiver],
            _ => Vec::new(),
        },
        _ => Vec::new(),
    };
    children.retain(|&child| syntax.name(child).is_some());
    children
}

/// The arguments that give a dtype: by keyword, or at `dtype_position`.
fn dtype_arguments(arguments: &[Argument], dtype_position: Option<usize>) -> Vec<NodeId> {
    let mut found = Vec::new();
    for (position, argument) in arguments.iter().enumerate() {
        let is_dtype = match &argument.keyword {
            Some(keyword) => DTYPE_PARAMETERS.contains(&keyword.text.as_str()),
            None => Some(position) == dtype_position,
        };
        if is_dtype {
            found.push(argument.value);
        }
    }
    found
}
