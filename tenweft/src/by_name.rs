//! Calls an operator by name, with attributes as text.

use tenweft_abi::{Result, ensure};
use tenweft_te::Tensor;
use tenweft_topi::table::{Argument, Operator};

use crate::text;

/// Calls the operator that the text language calls `name`, and gives its results.
///
/// Each attribute is a keyword and its value as a program would write it; a string needs no quotes.
/// `tensors` are the parameters that no attribute names, in order.
pub fn call(
    name: &str,
    tensors: impl IntoIterator<Item: AsRef<Tensor>>,
    attributes: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Result<Vec<Tensor>> {
    let (operator, attributes) = (Operator::find(name)?, attributes.into_iter().collect::<Vec<_>>());
    let mut tensors = tensors.into_iter().map(|tensor| Argument::Tensor(tensor.as_ref().clone()));
    let mut arguments: Vec<_> =
        attributes.iter().map(|(keyword, value)| (Some(keyword.as_ref()), text::constant(value.as_ref()))).collect();
    for parameter in
        operator.parameters().into_iter().filter(|it| attributes.iter().all(|(keyword, _)| keyword.as_ref() != *it))
    {
        let value = if Operator::takes_list(parameter) {
            Some(Argument::List(tensors.by_ref().collect()))
        } else {
            tensors.next()
        };
        arguments.extend(value.map(|value| (Some(parameter), value)));
    }
    ensure!(tensors.next().is_none(), "{name} is given too many tensors");
    operator.call(arguments)?.into_items().into_iter().map(Argument::into_tensor).collect()
}
