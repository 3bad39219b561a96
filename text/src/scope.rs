//! Keeps what each name means while a program runs.
//!
//! A name is looked up among the names of the innermost call, then among the named sizes, and then among the names of
//! the top level. At the top level, a name that is none of these is an input.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{DType, Result};
use tenweft_te::{Expr, Size, Tensor};
use tenweft_topi::table::Argument as Value;

use crate::Supply;
use crate::expansion::Expansion;
use crate::functions::Frame;
use crate::inputs::Inputs;
use crate::syntax::{Name, Syntax};

/// What a name or an expression stands for.
#[derive(Clone)]
pub(crate) enum Meaning {
    /// Anything that an operator takes or gives.
    Value(Value),
    /// The params whose names start with this text and a `_`.
    Group(String),
}

pub(crate) struct Scope<'a> {
    pub syntax: &'a Syntax,
    pub inputs: Inputs<'a>,
    /// Every name that some statement of the top level defines, whether or not that statement has run.
    computed_names: FxHashSet<&'a str>,
    /// The named sizes.
    pub sizes: FxHashMap<&'a str, Size>,
    /// The caller's hints for those.
    pub hints: FxHashMap<&'a str, usize>,
    top_level: Frame<'a>,
    /// The calls that are running, from the outermost to the innermost.
    pub calls: Vec<Frame<'a>>,
    pub expansion: Expansion,
}

impl<'a> Scope<'a> {
    pub fn new(syntax: &'a Syntax, supplied: Vec<(String, Supply<'a>)>) -> Self {
        Scope {
            syntax,
            inputs: Inputs::new(supplied),
            computed_names: syntax.computed_names(),
            sizes: FxHashMap::default(),
            hints: FxHashMap::default(),
            top_level: Frame::default(),
            calls: Vec::new(),
            expansion: Expansion::default(),
        }
    }

    /// The frame of the innermost call, or else of the top level.
    pub fn frame(&mut self) -> &mut Frame<'a> {
        self.calls.last_mut().unwrap_or(&mut self.top_level)
    }

    /// What `name` means so far, unless it means nothing or is a named size.
    fn lookup(&self, name: &str) -> Option<&Meaning> {
        self.calls.last().and_then(|call| call.names.get(name)).or_else(|| self.top_level.names.get(name))
    }

    /// Whether the name of the tensor's stage means that tensor in the program. A name that an operator chose does not.
    pub fn is_known_by_its_name(&self, tensor: &Tensor) -> bool {
        matches!(self.lookup(tensor.name()), Some(Meaning::Value(Value::Tensor(known))) if known == tensor)
    }

    /// The number or the size that `name` stands for, if any.
    pub fn scalar(&self, name: &str) -> Option<Expr> {
        match self.lookup(name) {
            Some(Meaning::Value(Value::Scalar(scalar))) => Some(scalar.clone()),
            Some(_) => None,
            None => self.sizes.get(name).map(Expr::from),
        }
    }

    /// The size that `name` stands for, if any. A plain number, such as the variable of a loop, is not a size.
    pub fn named_size(&self, name: &str) -> Option<Size> {
        match self.lookup(name) {
            Some(_) => self.scalar(name).filter(|scalar| !scalar.is_literal())?.as_size(),
            None => self.sizes.get(name).cloned(),
        }
    }

    /// What a name means where a dtype belongs: the string or the `none` that it stands for, or else its own text.
    pub fn dtype_named(&self, name: &str) -> Value {
        match self.lookup(name) {
            Some(Meaning::Value(value @ (Value::Text(_) | Value::None))) => value.clone(),
            _ => Value::Text(name.to_owned()),
        }
    }

    pub fn is_defined(&self, name: &str) -> bool {
        self.lookup(name).is_some() || self.sizes.contains_key(name)
    }

    /// False for a name that a function sees only because the top level defines it.
    pub fn is_local(&self, name: &str) -> bool {
        self.calls.last().is_none_or(|call| call.names.contains_key(name))
    }

    /// What a name means where it is read.
    pub fn meaning(&mut self, name: &'a Name) -> Result<Meaning> {
        if let Some(meaning) = self.lookup(&name.text).cloned() {
            self.expansion.count_copy_of(&meaning).map_err(|error| error.with_span(name.span.clone()))?;
            return Ok(meaning);
        }
        if let Some(size) = self.sizes.get(name.text.as_str()) {
            return Ok(Meaning::Value(Value::Scalar(size.into())));
        }
        if self.calls.is_empty() && !self.computed_names.contains(name.text.as_str()) {
            return Ok(Meaning::Value(self.add_input(name, false, None)?.into()));
        }
        if self.calls.is_empty() {
            let error = name.fault("is read before it is defined");
            let advice = format!("if it is an input, declare it with `input {}`", name.text);
            return Err(if self.expansion.is_in_braces() { error.help(advice) } else { error });
        }
        if name.text.parse::<DType>().is_ok() {
            return Ok(Meaning::Value(Value::Text(name.text.clone())));
        }
        let advice = "a function sees its parameters, and what the top level has declared or defined before the call";
        Err(name.fault("is not defined").help(advice).suggest(&name.text, self.defined_names()))
    }

    /// The tensor that a name means.
    pub fn tensor(&mut self, name: &'a Name) -> Result<Tensor> {
        let meaning = self.meaning(name)?;
        self.value_of(meaning).and_then(Value::into_tensor).map_err(|error| error.with_span(name.span.clone()))
    }

    /// The meaning as something that an operator takes, which a group is not.
    pub fn value_of(&mut self, meaning: Meaning) -> Result<Value> {
        match self.resolved(meaning)? {
            Meaning::Value(value) => Ok(value),
            Meaning::Group(name) => Err(self.missing_member(&name)),
        }
    }

    /// Whether a name means a tensor somewhere in the program.
    pub fn is_tensor(&self, name: &Name) -> bool {
        let text = name.text.as_str();
        match self.lookup(text) {
            Some(meaning) => matches!(meaning, Meaning::Value(Value::Tensor(_))),
            None => self.computed_names.contains(text) || self.inputs.supplied.contains_key(text),
        }
    }

    /// The names that have a meaning here, apart from the named sizes.
    pub fn defined_names(&self) -> impl Iterator<Item = &str> {
        self.calls.last().into_iter().chain([&self.top_level]).flat_map(|frame| frame.names.keys().copied())
    }

    /// Refuses a name that is already defined, unless it is between braces, where a name may get a new meaning.
    pub fn check_is_new(&self, name: &Name) -> Result<()> {
        if !self.expansion.is_in_braces() && self.top_level.names.contains_key(name.text.as_str()) {
            return Err(name.fault("is defined twice").help("give the new value a new name"));
        }
        Ok(())
    }

    /// Gives `name` a meaning in the current frame, in place of any earlier one. A new tensor is called after it.
    pub fn define(&mut self, name: &'a Name, meaning: Meaning) -> Result<()> {
        if self.calls.is_empty() && self.sizes.contains_key(name.text.as_str()) {
            return Err(name.fault("is the name of a size"));
        }
        if self.calls.is_empty() && self.expansion.is_in_braces() && self.syntax.constants.contains(&name.text) {
            return Err(name.fault("is a constant, so a loop cannot change it"));
        }
        let frame = self.frame();
        let meaning = match meaning {
            Meaning::Value(Value::Tensor(tensor)) => Meaning::Value(frame.named(tensor, &name.text).into()),
            other => other,
        };
        frame.names.insert(&name.text, meaning);
        Ok(())
    }

    /// Inside a function, calls the result of an operator after the call and the operator, as in `mlp_0.relu`.
    pub fn named_in_call(&self, value: Value, operator: &str) -> Value {
        match (value, self.calls.last()) {
            (Value::Tensor(tensor), Some(call)) => call.named(tensor, operator).into(),
            (other, _) => other,
        }
    }
}
