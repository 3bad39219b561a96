//! Calls the functions that a program defines. A call runs the body anew, so the graph holds each call written out.
//!
//! The stages of a call are named after it: `scores` in the first `attend` of the fourth `block` is the stage
//! `block_3.attend_0.scores`.

use rustc_hash::FxHashMap;
use tenweft_abi::{Error, Result, list};
use tenweft_te::Tensor;
use tenweft_topi::table::{Operator, bind};

use crate::scope::{Meaning, Scope};
use crate::syntax::{Function, Span};

/// The names of one call, or of the top level.
#[derive(Default)]
pub(crate) struct Frame<'a> {
    pub names: FxHashMap<&'a str, Meaning>,
    /// The name of the function, which is empty for the top level.
    function: &'a str,
    /// What the names of this frame's stages start with.
    prefix: String,
    /// What those names end with: the turns of the loops that are running.
    pub suffix: String,
    /// How often this frame has called each function.
    call_counts: FxHashMap<&'a str, usize>,
}

impl<'a> Frame<'a> {
    /// The tensor as this frame's stage `name`, unless the tensor has a name already.
    pub fn named(&self, tensor: Tensor, name: &str) -> Tensor {
        tensor.named(&format!("{}{name}{}", self.prefix, self.suffix))
    }

    /// The frame for this frame's next call of `function`.
    fn for_call_of(&mut self, function: &'a str) -> Self {
        let earlier_calls = self.call_counts.entry(function).or_default();
        let prefix = format!("{}{function}_{earlier_calls}.", self.prefix);
        *earlier_calls += 1;
        Self { function, prefix, ..Self::default() }
    }
}

impl<'a> Scope<'a> {
    /// Calls `function`, and gives what it returns: a list, if it has several results. Every call goes through here.
    ///
    /// An argument without a keyword goes by its position. An error inside the function also shows the text at `span`.
    pub fn call_function(
        &mut self,
        function: &'a Function,
        arguments: Vec<(Option<&str>, Meaning)>,
        span: &Span,
    ) -> Result<Meaning> {
        let name = function.name.text.as_str();
        self.refuse_recursion(name)?;
        let parameters: Vec<&str> = function.parameters.iter().map(|parameter| parameter.name.text.as_str()).collect();
        let values = bind(&format!("`{name}`"), &parameters, arguments)?;
        for (parameter, value) in function.parameters.iter().zip(&values) {
            if value.is_none() && parameter.default.is_none() {
                return Err(Error::invalid(format!("`{name}` needs the argument `{}`", parameter.name.text)));
            }
        }

        self.expansion.enter()?;
        let frame = self.frame().for_call_of(name);
        self.calls.push(frame);
        let outcome = self.run_body(function, values);
        self.calls.pop();
        self.expansion.leave(outcome, span, || format!("in this call of `{name}`"))
    }

    /// Runs a function in its new frame. A default is evaluated there, so it may use the parameters before it.
    fn run_body(&mut self, function: &'a Function, values: Vec<Option<Meaning>>) -> Result<Meaning> {
        for (parameter, value) in function.parameters.iter().zip(values) {
            let meaning = match (value, &parameter.default) {
                (Some(value), _) => value,
                (None, Some(default)) => self.meaning_of_expression(default, None)?,
                (None, None) => unreachable!("the call was refused"),
            };
            self.frame().names.insert(&parameter.name.text, meaning);
        }
        for statement in &function.body {
            self.run_statement(statement)?;
        }
        self.meaning_of_expression(&function.result, None)
    }

    fn refuse_recursion(&self, function: &str) -> Result<()> {
        let Some(first) = self.calls.iter().position(|call| call.function == function) else { return Ok(()) };
        let between: Vec<String> = self.calls[first + 1..].iter().map(|call| format!("`{}`", call.function)).collect();
        let route = if between.is_empty() { String::new() } else { format!(" through {}", list(between)) };
        let advice = match Operator::find(function) {
            Ok(_) => "a function hides the operator of the same name, so give the function another name",
            Err(_) => "to repeat statements, write `for i in range(12) { ... }`",
        };
        Err(Error::invalid(format!("`{function}` calls itself{route}, and recursion is not allowed")).help(advice))
    }
}
