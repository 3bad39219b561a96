//! Runs a program's statements in order, and keeps what each name means.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::plan::identifier;
use tenweft_abi::{DType, Error, Result, count, list};
use tenweft_te::ir::Form;
use tenweft_te::{self as te, Size, Tensor};

use crate::syntax::{Declaration, Expression, Name, StatedType, Statement, Syntax};
use crate::{Graph, Supply};

/// The error for a missing input lists the supplied names, if there are no more than this.
const MAX_LISTED_NAMES: usize = 8;

pub(crate) struct Scope<'a> {
    pub syntax: &'a Syntax,
    supplied: FxHashMap<String, Supply<'a>>,
    /// Every name that some statement defines, whether or not that statement has run.
    computed_names: FxHashSet<&'a str>,
    /// The tensors that have been defined so far.
    tensors: FxHashMap<&'a str, Tensor>,
    /// The named sizes.
    pub sizes: FxHashMap<&'a str, Size>,
    graph: Graph,
}

impl<'a> Scope<'a> {
    pub fn new(syntax: &'a Syntax, supplied: Vec<(String, Supply<'a>)>) -> Self {
        // An array called `fc1.weight` also serves `fc1_weight`, unless another array has exactly that name.
        let mut by_name: FxHashMap<String, Supply<'a>> =
            supplied.iter().map(|(name, supply)| (identifier(name), *supply)).collect();
        by_name.extend(supplied);
        Scope {
            syntax,
            supplied: by_name,
            computed_names: syntax.computed_names(),
            tensors: FxHashMap::default(),
            sizes: FxHashMap::default(),
            graph: Graph { inputs: Vec::new(), params: Vec::new(), outputs: Vec::new(), output_names: Vec::new() },
        }
    }

    pub fn run(mut self) -> Result<Graph> {
        // Declarations are run first, since one may follow the statements that read it.
        let syntax = self.syntax;
        for declaration in syntax.declarations() {
            self.name_sizes(declaration);
        }
        for declaration in syntax.declarations() {
            self.declare(declaration)?;
        }

        let mut outputs: Vec<&Name> = Vec::new();
        let mut last_assigned: &[Name] = &[];
        for statement in &syntax.statements {
            let results = match statement {
                Statement::Declaration(_) => continue,
                Statement::Output(names) => {
                    outputs.extend(names);
                    continue;
                }
                Statement::Operator(names, value) => self.operator_statement(names, value)?,
                Statement::Index(statement) => vec![self.index_statement(statement)?],
            };
            last_assigned = statement.assigned_names();
            for (name, tensor) in last_assigned.iter().zip(results) {
                if statement.is_scatter() {
                    self.tensors.remove(name.text.as_str());
                }
                self.define(name, tensor)?;
            }
        }
        if outputs.is_empty() {
            outputs.extend(last_assigned);
        }
        self.finish(outputs)
    }

    /// The tensor that a name means. A name that no statement defines is an input.
    pub fn tensor(&mut self, name: &'a Name) -> Result<Tensor> {
        if let Some(tensor) = self.tensors.get(name.text.as_str()) {
            return Ok(tensor.clone());
        }
        if self.computed_names.contains(name.text.as_str()) {
            return Err(name.fault("is read before it is defined"));
        }
        self.add_input(name, false, None)
    }

    /// Whether a name means a tensor somewhere in the program.
    pub fn is_tensor(&self, name: &Name) -> bool {
        let text = name.text.as_str();
        self.tensors.contains_key(text) || self.computed_names.contains(text) || self.supplied.contains_key(text)
    }

    fn define(&mut self, name: &'a Name, tensor: Tensor) -> Result<()> {
        if self.sizes.contains_key(name.text.as_str()) {
            return Err(name.fault("is the name of a size"));
        }
        match self.tensors.insert(&name.text, tensor.named(&name.text)) {
            Some(_) => Err(name.fault("is defined twice").help("give the new value a new name")),
            None => Ok(()),
        }
    }

    /// Gives each size in a declaration its meaning: that dimension of a supplied tensor, or else a new run-time size.
    fn name_sizes(&mut self, declaration: &'a Declaration) {
        for (dimension, name) in self.syntax.size_names(declaration) {
            let supplied_size = match self.supplied.get(&declaration.name.text) {
                Some(Supply::Tensor(tensor)) => tensor.shape().get(dimension).cloned(),
                _ => None,
            };
            self.sizes.entry(&name.text).or_insert_with(|| supplied_size.unwrap_or_else(|| te::var(&name.text)));
        }
    }

    fn declare(&mut self, declaration: &'a Declaration) -> Result<()> {
        let stated_type = declaration.stated_type.as_ref().map(|stated| self.evaluate_type(stated)).transpose()?;
        self.add_input(&declaration.name, declaration.is_param, stated_type)?;
        Ok(())
    }

    fn evaluate_type(&mut self, stated: &StatedType) -> Result<(DType, Vec<Size>)> {
        let dtype = stated.dtype.text.parse().map_err(|error: Error| error.with_span(stated.dtype.span.clone()))?;
        let shape = stated.sizes.iter().map(|size| self.size(size)).collect::<Result<_>>()?;
        Ok((dtype, shape))
    }

    /// Defines an input or a param: as the tensor that was supplied, by its stated type, or by its supplied type.
    fn add_input(&mut self, name: &'a Name, is_param: bool, stated: Option<(DType, Vec<Size>)>) -> Result<Tensor> {
        let (dtype, shape) = match (self.supplied.get(&name.text).copied(), stated) {
            (Some(Supply::Tensor(tensor)), stated) => return self.add_supplied_tensor(name, tensor, stated),
            (_, Some(stated)) => stated,
            (Some(Supply::Type(dtype, shape)), None) => (dtype, shape.iter().map(|&size| size.into()).collect()),
            (None, None) => return Err(self.missing_input(name)),
        };
        let make = if is_param { te::param } else { te::placeholder };
        let tensor = make(&name.text, shape, dtype).map_err(|error| error.with_span(name.span.clone()))?;
        if is_param {
            self.graph.params.push(tensor.clone());
        } else {
            self.graph.inputs.push(tensor.clone());
        }
        self.define(name, tensor.clone())?;
        Ok(tensor)
    }

    /// If the tensor is a computed one, the inputs and params that it is made from become the program's.
    fn add_supplied_tensor(
        &mut self,
        name: &'a Name,
        tensor: &Tensor,
        stated: Option<(DType, Vec<Size>)>,
    ) -> Result<Tensor> {
        if let Some((dtype, shape)) = stated
            && (dtype != tensor.dtype() || shape != tensor.shape())
        {
            return Err(name.fault(format!("must be {dtype}{shape:?}, but is {}", tensor.declaration())));
        }
        for source in te::ir::Graph::stages_of(std::slice::from_ref(tensor)) {
            let listed = match source.stage().form {
                Form::Input => &mut self.graph.inputs,
                Form::Param(None) => &mut self.graph.params,
                _ => continue,
            };
            if !listed.contains(&source) {
                listed.push(source);
            }
        }
        self.define(name, tensor.clone())?;
        Ok(tensor.clone())
    }

    fn missing_input(&self, name: &Name) -> Error {
        let mut advice = format!("supply an array called `{}`, or define it", name.text);
        if (1..=MAX_LISTED_NAMES).contains(&self.supplied.len()) {
            advice += &format!("; supplied: {}", list(BTreeSet::from_iter(self.supplied.keys())));
        }
        let known_names = self.supplied.keys().map(String::as_str).chain(self.tensors.keys().copied());
        name.fault("is not defined, and no array was supplied for it").help(advice).suggest(&name.text, known_names)
    }

    fn operator_statement(&mut self, names: &[Name], value: &Expression) -> Result<Vec<Tensor>> {
        let span = self.syntax.span(value);
        let values = self.evaluate(value, None)?.into_items();
        if values.len() != names.len() {
            let given = count(values.len(), "value");
            let wanted = count(names.len(), "name");
            return Err(Error::invalid(format!("this gives {given}, but is assigned to {wanted}")).with_span(span));
        }
        values.into_iter().map(|value| value.into_tensor().map_err(|error| error.with_span(span.clone()))).collect()
    }

    fn finish(mut self, outputs: Vec<&'a Name>) -> Result<Graph> {
        if outputs.is_empty() {
            return Err(Error::invalid("the program has no output").help("write a statement, such as `y = relu(x)`"));
        }
        let mut seen = FxHashSet::default();
        for name in outputs {
            if !seen.insert(&name.text) {
                return Err(name.fault("is listed as an output twice"));
            }
            let tensor = self.tensor(name)?;
            self.graph.outputs.push(tensor);
            self.graph.output_names.push(name.text.clone());
        }
        Ok(self.graph)
    }
}
