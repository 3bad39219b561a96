//! Evaluates `recur(step, states, sequences, ...)`, the loop whose length may be a run-time size.
//!
//! ```text
//! def step(h, x, scale) { h = tanh(h * scale + x); return h, 2 * h }
//! last, ys = recur(step, [first], [xs], scale=0.5)
//! ```
//!
//! The function is called once, with the states and then the rows. Any keyword that is not an option goes to it too.

use tenweft_abi::{Error, Result, bail, count, ensure};
use tenweft_te::{self as te, LoopOptions, Step, Tensor};
use tenweft_topi::table::Argument as Value;

use crate::expression::Evaluation;
use crate::scope::Meaning;
use crate::syntax::{Argument, Node, NodeId, NodeKind, Syntax};

pub(crate) const RECUR: &str = "recur";

const USAGE: &str = "write `recur(step, [states], [sequences])`, where `step` is the name of a function";

/// The node that names the step's function, if `kind` is a call of `recur`. That name is not an input.
pub(crate) fn step_function(syntax: &Syntax, kind: &NodeKind) -> Option<NodeId> {
    let NodeKind::Call(name, arguments) = kind else { return None };
    let first = arguments.first().filter(|argument| argument.keyword.is_none())?;
    (name.text == RECUR && !syntax.functions.contains_key(RECUR)).then_some(first.value)
}

/// The arguments of a call of `recur`, after its function.
#[derive(Default)]
struct Call<'a> {
    states: Vec<Tensor>,
    sequences: Vec<Tensor>,
    options: LoopOptions,
    /// Whether the function's last result is the condition to stop.
    stops: bool,
    /// The keyword arguments for the function.
    passed_on: Vec<(Option<&'a str>, Meaning)>,
}

impl<'a> Evaluation<'a, '_> {
    /// Gives a list of the last states and the stacked outputs. For a loop that stops, the number of steps follows.
    pub fn recur(&mut self, node: &Node, arguments: &'a [Argument]) -> Result<Meaning> {
        ensure!(self.axes.is_none(), "`recur` works on whole tensors, so it cannot be in an index statement");
        let Some(name) = step_function(self.syntax, &node.kind).and_then(|id| self.syntax.name(id)) else {
            return Err(Error::invalid("`recur` needs a function").help(USAGE));
        };
        let Some(function) = self.syntax.functions.get(&name.text) else {
            let functions = self.syntax.functions.keys().map(String::as_str);
            return Err(name.fault("is not a function of the program").help(USAGE).suggest(&name.text, functions));
        };

        let Call { states, sequences, options, stops, passed_on } = self.read_call(&arguments[1..])?;
        let results = te::recur_with(&name.text, &states, &sequences, options, |states, rows| {
            let given = format!("`recur` passes {} and {}", count(states.len(), "state"), count(rows.len(), "row"));
            ensure!(
                states.len() + rows.len() <= function.parameters.len(),
                "{given}, which are too many for the function"
            );
            let tensors = states.iter().chain(rows).map(|tensor| (None, Meaning::Value(tensor.clone().into())));
            let returned = self.scope.call_function(function, tensors.chain(passed_on).collect(), &node.span)?;
            let results = tensors_of(self.scope.value_of(returned)?)?;
            step_of(results, states.len(), stops).map_err(|error| error.context(&name.text))
        })?;
        let mut tensors = [results.states, results.outputs].concat();
        if stops {
            tensors.push(results.steps);
        }
        Ok(Meaning::Value(tensors.into()))
    }

    fn read_call(&mut self, arguments: &'a [Argument]) -> Result<Call<'a>> {
        let mut call = Call::default();
        let mut seen = Vec::new();
        for (position, argument) in arguments.iter().enumerate() {
            let keyword = match (&argument.keyword, position) {
                (Some(keyword), _) => keyword.text.as_str(),
                (None, 0) => "states",
                (None, 1) => "sequences",
                (None, _) => return Err(Error::invalid("`recur` takes its options by keyword").help(USAGE)),
            };
            ensure!(!seen.contains(&keyword), "`recur` is given `{keyword}` twice");
            seen.push(keyword);
            let meaning = self.take_meaning(argument.value)?;
            let span = self.syntax.nodes[argument.value].span.clone();
            call =
                self.with_argument(call, keyword, meaning).map_err(|error| error.context(keyword).with_span(span))?;
        }
        Ok(call)
    }

    fn with_argument(&mut self, mut call: Call<'a>, keyword: &'a str, meaning: Meaning) -> Result<Call<'a>> {
        let mut value = || self.scope.value_of(meaning.clone());
        match keyword {
            "length" | "row_lengths" if matches!(meaning, Meaning::Value(Value::None)) => {}
            "states" => call.states = tensors_of(value()?)?,
            "sequences" => call.sequences = tensors_of(value()?)?,
            "length" => call.options = call.options.length(value()?.into_size()?),
            "reverse" => call.options = call.options.reverse(value()?.into_truth()?),
            "row_lengths" => call.options = call.options.row_lengths(value()?.into_tensor()?),
            "stops" => call.stops = value()?.into_truth()?,
            _ => call.passed_on.push((Some(keyword), meaning)),
        }
        Ok(call)
    }
}

fn tensors_of(value: Value) -> Result<Vec<Tensor>> {
    value.into_items().into_iter().map(Value::into_tensor).collect()
}

/// The step whose function returned these `results`.
fn step_of(mut results: Vec<Tensor>, state_count: usize, stops: bool) -> Result<Step> {
    if results.len() < state_count + usize::from(stops) {
        let condition = if stops { ", and last the condition to stop" } else { "" };
        let states = count(state_count, "state");
        bail!(
            "the function must return {states}, then any outputs{condition}, but returns {}",
            count(results.len(), "value")
        );
    }
    let condition = if stops { results.pop() } else { None };
    let outputs = results.split_off(state_count);
    let step = Step::new(results, outputs);
    Ok(match condition {
        Some(condition) => step.stop_if(condition),
        None => step,
    })
}
