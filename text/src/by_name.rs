//! Calls an operator by name, with attributes as text.

use tenweft_abi::{Result, ensure};
use tenweft_te::Tensor;
use tenweft_topi::table::{Argument, Operator};

use crate::parser;
use crate::scope::Scope;
use crate::syntax::Statement;

/// Calls the operator that the text language calls `name`, and gives its results.
///
/// Each attribute is a keyword and its value as a program would write it; a string needs no quotes.
/// `tensors` are the parameters that no attribute names, in order.
pub fn call(
    name: &str,
    tensors: impl IntoIterator<Item: AsRef<Tensor>>,
    attributes: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Result<Vec<Tensor>> {
    let operator = Operator::find(name)?;
    let attributes: Vec<_> = attributes.into_iter().collect();
    let mut arguments = Vec::new();
    for (keyword, text) in &attributes {
        arguments.push((Some(keyword.as_ref()), attribute_value(text.as_ref())));
    }

    let mut tensors = tensors.into_iter().map(|tensor| Argument::Tensor(tensor.as_ref().clone()));
    for parameter in operator.parameters() {
        if attributes.iter().any(|(keyword, _)| keyword.as_ref() == parameter) {
            continue;
        }
        if Operator::takes_list(parameter) {
            arguments.push((Some(parameter), Argument::List(tensors.by_ref().collect())));
        } else if let Some(tensor) = tensors.next() {
            arguments.push((Some(parameter), tensor));
        }
    }
    ensure!(tensors.next().is_none(), "{name} is given too many tensors");
    operator.call(arguments)?.into_items().into_iter().map(Argument::into_tensor).collect()
}

/// The value of text such as `(2, 4)` or `1e-5`. Any text that needs more than numbers is taken as a string.
fn attribute_value(text: &str) -> Argument {
    evaluate_constant(text).unwrap_or_else(|| Argument::Text(text.trim().to_owned()))
}

fn evaluate_constant(text: &str) -> Option<Argument> {
    let syntax = parser::parse(&format!("value = {text}")).ok()?;
    let [Statement::Operator(_, value)] = &syntax.statements[..] else { return None };
    Scope::new(&syntax, Vec::new()).evaluate(value, None).ok()
}
