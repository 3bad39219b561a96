//! Runs a program's statements, and keeps what each name means.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::plan::identifier;
use tenweft_abi::{DType, Error, Result, count, list};

use tenweft_te::{self as te, Size, Tensor};

use super::Graph;
use super::syntax::{Declaration, Expression, Name, Statement, Syntax};

#[derive(Clone, Copy, Debug)]
pub(super) enum Supply<'a> {
    Tensor(&'a Tensor),
    Type(DType, &'a [usize]),
}

pub(super) struct Scope<'a> {
    pub syntax: &'a Syntax,
    supplied: FxHashMap<String, Supply<'a>>,
    /// Every name that some statement defines.
    defined: FxHashSet<&'a str>,
    tensors: FxHashMap<&'a str, Tensor>,
    /// The named sizes.
    pub sizes: FxHashMap<&'a str, Size>,
    graph: Graph,
}

pub(super) fn graph<'a>(syntax: &'a Syntax, supplied: Vec<(String, Supply<'a>)>) -> Result<Graph> {
    let mut scope = Scope::new(syntax, supplied);
    // A declaration may follow the statements that read it.
    let declarations = || {
        syntax.statements.iter().filter_map(|it| if let Statement::Declaration(own) = it { Some(own) } else { None })
    };
    declarations().for_each(|declaration| scope.name_sizes(declaration));
    declarations().try_for_each(|declaration| scope.declare(declaration))?;
    let (mut listed, mut last): (Vec<&Name>, &[Name]) = (Vec::new(), &[]);
    for statement in &syntax.statements {
        let results = match statement {
            Statement::Declaration(_) => continue,
            Statement::Output(names) => {
                listed.extend(names);
                continue;
            }
            Statement::Operator(names, value) => scope.operator_statement(names, value)?,
            Statement::Index(statement) => vec![scope.index_statement(statement)?],
        };
        last = statement.defines();
        if statement.is_scatter() {
            scope.tensors.remove(last[0].text.as_str());
        }
        last.iter().zip(results).try_for_each(|(name, tensor)| scope.define(name, tensor))?;
    }
    scope.finish(if listed.is_empty() { last.iter().collect() } else { listed })
}

impl<'a> Scope<'a> {
    pub fn new(syntax: &'a Syntax, supplied: Vec<(String, Supply<'a>)>) -> Self {
        // An exact name comes later, so it wins.
        let spelled: Vec<_> = supplied.iter().map(|(name, supply)| (identifier(name), *supply)).collect();
        Scope {
            syntax,
            supplied: spelled.into_iter().chain(supplied).collect(),
            defined: syntax
                .statements
                .iter()
                .filter(|it| !it.is_scatter())
                .flat_map(Statement::defines)
                .map(|name| name.text.as_str())
                .collect(),
            tensors: FxHashMap::default(),
            sizes: FxHashMap::default(),
            graph: Graph { inputs: Vec::new(), params: Vec::new(), outputs: Vec::new(), output_names: Vec::new() },
        }
    }

    /// The tensor that a name means. One that no statement defines is an input.
    pub fn tensor(&mut self, name: &'a Name) -> Result<Tensor> {
        if let Some(tensor) = self.tensors.get(name.text.as_str()) {
            return Ok(tensor.clone());
        }
        if self.defined.contains(name.text.as_str()) {
            return Err(name.fault("is read before it is defined"));
        }
        self.input(name, false, None)
    }

    /// Whether a name means a tensor somewhere in the program.
    pub fn is_tensor(&self, name: &Name) -> bool {
        let text = name.text.as_str();
        self.tensors.contains_key(text) || self.defined.contains(text) || self.supplied.contains_key(text)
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

    /// A name that is a whole dimension in a declaration is a size. A tensor that stands for the input says which.
    fn name_sizes(&mut self, declaration: &'a Declaration) {
        for (axis, size) in declaration.declared.iter().flat_map(|(_, sizes)| sizes).enumerate() {
            if let Some(name) = self.syntax.name(size.end - 1) {
                let given = match self.supplied.get(&declaration.name.text) {
                    Some(Supply::Tensor(tensor)) => tensor.shape().get(axis).cloned(),
                    _ => None,
                };
                self.sizes.entry(&name.text).or_insert_with(|| given.unwrap_or_else(|| te::var(&name.text)));
            }
        }
    }

    fn declare(&mut self, declaration: &'a Declaration) -> Result<()> {
        let mut declared = None;
        if let Some((dtype, sizes)) = &declaration.declared {
            let dtype = dtype.text.parse().map_err(|error: Error| error.with_span(dtype.span.clone()))?;
            declared = Some((dtype, sizes.iter().map(|size| self.size(size)).collect::<Result<_>>()?));
        }
        self.input(&declaration.name, declaration.is_param, declared).map(drop)
    }

    fn input(&mut self, name: &'a Name, is_param: bool, declared: Option<(DType, Vec<Size>)>) -> Result<Tensor> {
        let (dtype, shape) = match (self.supplied.get(&name.text).copied(), declared) {
            (Some(Supply::Tensor(tensor)), declared) => {
                if let Some((dtype, shape)) =
                    declared.filter(|(dtype, shape)| *dtype != tensor.dtype() || shape != tensor.shape())
                {
                    return Err(name.fault(format!("must be {dtype}{shape:?}, but is {}", tensor.declaration())));
                }
                return self.adopt(name, tensor.clone());
            }
            (_, Some(declared)) => declared,
            (Some(Supply::Type(dtype, shape)), None) => (dtype, shape.iter().map(|&size| size.into()).collect()),
            (None, None) => {
                let known = self.supplied.keys().map(String::as_str).chain(self.tensors.keys().copied());
                let error = name.fault("is not defined, and no array was supplied for it");
                let supplied: BTreeSet<&String> = self.supplied.keys().collect();
                let others = if (1..=8).contains(&supplied.len()) {
                    format!("; supplied: {}", list(supplied))
                } else {
                    String::new()
                };
                return Err(error
                    .help(format!("supply an array called `{}`, or define it{others}", name.text))
                    .suggest(&name.text, known));
            }
        };
        let tensor =
            if is_param { te::param(&name.text, shape, dtype) } else { te::placeholder(&name.text, shape, dtype) };
        self.adopt(name, tensor.map_err(|error| error.with_span(name.span.clone()))?)
    }

    /// Makes `tensor` the meaning of an input's name. If it is computed, what it is made from become inputs.
    fn adopt(&mut self, name: &'a Name, tensor: Tensor) -> Result<Tensor> {
        let is_supplied = matches!(self.supplied.get(&name.text), Some(Supply::Tensor(_)));
        for leaf in
            te::ir::Graph::stages_of(std::slice::from_ref(&tensor)).into_iter().filter(|it| it.stage().is_given())
        {
            let list = match leaf.stage().form {
                te::ir::Form::Param(Some(_)) => continue,
                te::ir::Form::Param(None) => &mut self.graph.params,
                _ => &mut self.graph.inputs,
            };
            if !is_supplied || !list.contains(&leaf) {
                list.push(leaf);
            }
        }
        self.define(name, tensor.clone()).map(|()| tensor)
    }

    fn operator_statement(&mut self, names: &[Name], value: &Expression) -> Result<Vec<Tensor>> {
        let span = self.syntax.nodes[value.end - 1].span.clone();
        let values = self.evaluate(value, None)?.into_items();
        if values.len() != names.len() {
            let message = format!(
                "this gives {}, but is assigned to {}",
                count(values.len(), "value"),
                count(names.len(), "name")
            );
            return Err(Error::invalid(message).with_span(span));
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
