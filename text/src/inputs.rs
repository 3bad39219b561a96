//! Makes a program's inputs and params, from their declarations and from what the caller supplies.
//!
//! `param h.*` declares a *group*: all arrays whose stored names start with `h.`. The group is only the start of a name.
//! `h[0].weight` adds to that name, and becomes the param `h_0_weight` once an array or a declaration has that name.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tenweft_abi::plan::identifier;
use tenweft_abi::{DType, Error, Result, ensure, list};
use tenweft_te::ir::Form;
use tenweft_te::{self as te, Size, Tensor};

use crate::Supply;
use crate::scope::{Meaning, Scope};
use crate::syntax::{Declaration, Expression, Name, Role, StatedType};

/// The error for a missing input lists the supplied names, if there are no more than this.
const MAX_LISTED_NAMES: usize = 8;
/// A loop could otherwise make a member's name grow without end.
const MAX_MEMBER_NAME_BYTES: usize = 1024;

/// A stated shape, with its dtype if that is stated too.
type Type = (Option<DType>, Vec<Size>);

/// What the caller supplies, and the tensors that have been made of it.
pub(crate) struct Inputs<'a> {
    pub supplied: FxHashMap<String, Supply<'a>>,
    /// The tensor of each input, param and member so far, by its name.
    tensors: FxHashMap<String, Tensor>,
    pub inputs: Vec<Tensor>,
    pub params: Vec<Tensor>,
}

impl<'a> Inputs<'a> {
    pub fn new(supplied: Vec<(String, Supply<'a>)>) -> Self {
        // An array called `fc1.weight` also serves `fc1_weight`, unless another array has exactly that name.
        let mut by_name: FxHashMap<String, Supply<'a>> =
            supplied.iter().map(|(name, supply)| (identifier(name), *supply)).collect();
        by_name.extend(supplied);
        Self { supplied: by_name, tensors: FxHashMap::default(), inputs: Vec::new(), params: Vec::new() }
    }

    /// Whether an array is supplied for `name`, or a declaration has made its tensor.
    fn knows(&self, name: &str) -> bool {
        self.tensors.contains_key(name) || self.supplied.contains_key(name)
    }

    fn known_names(&self) -> impl Iterator<Item = &str> {
        self.supplied.keys().chain(self.tensors.keys()).map(String::as_str)
    }

    /// The tensor of a name: as it was made before or supplied, or else by its stated type and its supplied type.
    fn tensor(&mut self, name: &str, is_param: bool, stated: Option<Type>) -> Result<Tensor> {
        if let Some(tensor) = self.tensors.get(name) {
            check_type(name, tensor, stated)?;
            return Ok(tensor.clone());
        }
        let tensor = match (self.supplied.get(name).copied(), stated) {
            (Some(Supply::Tensor(tensor)), stated) => {
                check_type(name, tensor, stated)?;
                self.add_sources_of(tensor);
                tensor.clone()
            }
            (_, Some((Some(dtype), shape)))
            | (Some(Supply::Type(dtype, _) | Supply::Typical(dtype, _)), Some((None, shape))) => {
                self.add(name, is_param, dtype, shape)?
            }
            (Some(Supply::Type(dtype, shape) | Supply::Typical(dtype, shape)), None) => {
                self.add(name, is_param, dtype, shape.iter().map(|&size| size.into()).collect())?
            }
            (None, _) => {
                let error = Error::invalid(format!("`{name}` has no stated dtype, and no array was supplied for it"));
                let advice = format!("supply an array called `{name}`, or write a dtype before its shape");
                return Err(error.help(advice).suggest(name, self.supplied.keys().map(String::as_str)));
            }
        };
        self.tensors.insert(name.to_owned(), tensor.clone());
        Ok(tensor)
    }

    fn add(&mut self, name: &str, is_param: bool, dtype: DType, shape: Vec<Size>) -> Result<Tensor> {
        let make = if is_param { te::param } else { te::placeholder };
        let tensor = make(name, shape, dtype)?;
        let listed = if is_param { &mut self.params } else { &mut self.inputs };
        listed.push(tensor.clone());
        Ok(tensor)
    }

    /// If a supplied tensor is a computed one, the inputs and params that it is made from become the program's.
    fn add_sources_of(&mut self, tensor: &Tensor) {
        for source in te::ir::Graph::stages_of(std::slice::from_ref(tensor)) {
            let listed = match source.stage().form {
                Form::Input => &mut self.inputs,
                Form::Param(None) => &mut self.params,
                _ => continue,
            };
            if !listed.contains(&source) {
                listed.push(source);
            }
        }
    }
}

fn check_type(name: &str, tensor: &Tensor, stated: Option<Type>) -> Result<()> {
    let Some((dtype, shape)) = stated else { return Ok(()) };
    let dtype = dtype.unwrap_or(tensor.dtype());
    let is_same = dtype == tensor.dtype() && shape == tensor.shape();
    ensure!(is_same, "`{name}` must be {dtype}{shape:?}, but is {}", tensor.declaration());
    Ok(())
}

/// The member `part` of a group, which [`Scope::resolved`] may yet turn into a tensor.
pub(crate) fn member_of(group: &str, part: &str) -> Result<Meaning> {
    let name = format!("{group}_{part}");
    ensure!(name.len() <= MAX_MEMBER_NAME_BYTES, "a member's name may have up to {MAX_MEMBER_NAME_BYTES} bytes");
    Ok(Meaning::Group(name))
}

impl<'a> Scope<'a> {
    /// Gives each size in a declaration its meaning: that dimension of a supplied tensor, or else a new run-time size.
    pub fn name_sizes(&mut self, declaration: &'a Declaration) {
        if declaration.role == Role::Size {
            self.sizes.insert(&declaration.name.text, self.new_size(&declaration.name.text, None));
        }
        for (dimension, name) in self.syntax.size_names(declaration) {
            let size = match self.inputs.supplied.get(&declaration.name.text) {
                Some(Supply::Tensor(tensor)) if dimension < tensor.rank() => tensor.shape()[dimension].clone(),
                Some(Supply::Typical(_, shape)) => self.new_size(&name.text, shape.get(dimension)),
                _ => self.new_size(&name.text, None),
            };
            self.sizes.entry(&name.text).or_insert(size);
        }
    }

    fn new_size(&self, name: &str, typical: Option<&usize>) -> Size {
        self.hints.get(name).or(typical).map_or_else(|| te::var(name), |&hint| te::var_with_hint(name, hint))
    }

    pub fn declare(&mut self, declaration: &'a Declaration) -> Result<()> {
        let Declaration { name, role, stated_type } = declaration;
        self.check_is_new(name)?;
        if *role == Role::Size {
            let input = te::size_placeholder(&name.text);
            if self.inputs.tensors.insert(name.text.clone(), input.clone()).is_some() {
                return Err(name.fault("is declared twice"));
            }
            self.inputs.inputs.push(input);
            return Ok(());
        }
        if *role == Role::Group {
            return self.define(name, Meaning::Group(name.text.clone()));
        }
        let stated_type = stated_type.as_ref().map(|stated| self.evaluate_type(stated)).transpose()?;
        self.add_input(name, *role == Role::Param, stated_type)?;
        Ok(())
    }

    /// Runs `param layer.weight: f32[64, 64]`.
    pub fn declare_member(&mut self, path: &Expression, stated: &StatedType) -> Result<()> {
        let span = self.syntax.span(path);
        let Some(name) = self.member_name(path)? else {
            let error = Error::invalid("this is not a member of a group of params").with_span(span);
            return Err(error.help("declare the group first, as in `param h.*`"));
        };
        let stated_type = self.evaluate_type(stated)?;
        self.inputs.tensor(&name, true, Some(stated_type)).map_err(|error| error.with_span(span))?;
        Ok(())
    }

    fn evaluate_type(&mut self, stated: &StatedType) -> Result<Type> {
        let parse = |dtype: &Name| dtype.text.parse().map_err(|error: Error| error.with_span(dtype.span.clone()));
        let dtype = stated.dtype.as_ref().map(parse).transpose()?;
        let shape = stated.sizes.iter().map(|size| self.size(size)).collect::<Result<_>>()?;
        Ok((dtype, shape))
    }

    /// Defines an input or a param.
    pub fn add_input(&mut self, name: &'a Name, is_param: bool, stated: Option<Type>) -> Result<Tensor> {
        if stated.is_none() && !self.inputs.knows(&name.text) {
            return Err(self.missing_input(name, is_param));
        }
        let tensor =
            self.inputs.tensor(&name.text, is_param, stated).map_err(|error| error.with_span(name.span.clone()))?;
        self.define(name, Meaning::Value(tensor.clone().into()))?;
        Ok(tensor)
    }

    /// The same meaning, except that a group with the very name of an array becomes that array's tensor.
    pub fn resolved(&mut self, meaning: Meaning) -> Result<Meaning> {
        match meaning {
            Meaning::Group(name) if self.inputs.knows(&name) => {
                Ok(Meaning::Value(self.inputs.tensor(&name, true, None)?.into()))
            }
            other => Ok(other),
        }
    }

    pub fn has_members(&self, group: &str) -> bool {
        self.first_member(group).is_some()
    }

    fn first_member(&self, group: &str) -> Option<&str> {
        self.inputs.known_names().filter(|name| is_in_group(name, group)).min()
    }

    /// The error for a group that stands where a value belongs.
    pub fn missing_member(&self, name: &str) -> Error {
        if let Some(member) = self.first_member(name) {
            let error = Error::invalid(format!("`{name}` is a group of params, and not a tensor"));
            return error.help(format!("write the rest of a member's name; one member is `{member}`"));
        }
        let error = Error::invalid(format!("no array was supplied for the param `{name}`"));
        error.help("supply the array, or state the member's type with `param`").suggest(name, self.inputs.known_names())
    }

    fn missing_input(&self, name: &Name, is_param: bool) -> Error {
        let role = if is_param { "param" } else { "input" };
        let supplied = &self.inputs.supplied;
        let mut advice =
            format!("supply an array called `{0}`, or state its type, as in `{role} {0}: f32[8, 8]`", name.text);
        if (1..=MAX_LISTED_NAMES).contains(&supplied.len()) {
            advice += &format!("; supplied: {}", list(BTreeSet::from_iter(supplied.keys())));
        }
        if self.has_members(&name.text) {
            advice += &format!("; for the arrays whose names start so, declare `param {}.*`", name.text);
        }
        let known_names = supplied.keys().map(String::as_str).chain(self.defined_names());
        name.fault("is not defined, and no array was supplied for it").help(advice).suggest(&name.text, known_names)
    }
}

/// Whether `name`, as a program spells it, is that of a member of `group`.
pub(crate) fn is_in_group(name: &str, group: &str) -> bool {
    name.strip_prefix(group).is_some_and(|rest| rest.starts_with('_'))
}
