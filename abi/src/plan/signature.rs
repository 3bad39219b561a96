//! What a program takes and gives, and the checks that make a call safe.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Formula;
use crate::{DType, Error, Result, bail, count, ensure, list};

/// The value of each run-time size, or -1 if it is not known yet. Inline, so that a call allocates nothing.
pub type Sizes = SmallVec<[i64; 16]>;

/// How a program spells a stored name: `fc1.weight` is `fc1_weight`, and `0.weight` is `_0_weight`.
pub fn identifier(stored: &str) -> String {
    let prefix = stored.starts_with(char::is_numeric).then_some('_');
    prefix.into_iter().chain(stored.chars().map(|it| if it.is_alphanumeric() { it } else { '_' })).collect()
}

/// An array on any device, as far as the checks go.
pub trait Shaped: fmt::Debug {
    /// The type of the elements.
    fn dtype(&self) -> DType;
    /// The size of each dimension.
    fn shape(&self) -> &[usize];
}

/// A dtype and a shape, with no elements.
pub struct ArrayType(pub DType, pub Vec<usize>);

impl Shaped for ArrayType {
    fn dtype(&self) -> DType {
        self.0
    }

    fn shape(&self) -> &[usize] {
        &self.1
    }
}

impl fmt::Debug for ArrayType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.0, self.1)
    }
}

/// A program's arguments and results.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Signature {
    /// The names of the run-time sizes. Each is, alone, a dimension of some input or param, or else derived.
    pub sizes: Vec<String>,
    /// How the last of them follow from those before.
    #[serde(default)]
    pub derived: Vec<Formula>,
    /// What each call is given.
    pub inputs: Vec<Port>,
    /// What is bound once.
    pub params: Vec<Port>,
    /// What each call gives.
    pub outputs: Vec<Port>,
    /// What the sizes must satisfy.
    pub checks: Vec<Check>,
}

/// One argument or result.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Port {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Formula>,
    /// The type as users write it: `f32[B, 784]`.
    pub declaration: String,
}

/// `x: f32[B, 784]`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.declaration)
    }
}

/// A condition on sizes that a bounds proof or an operator relies on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    /// Must not be negative.
    pub slack: Formula,
    /// The indices of the sizes involved.
    pub sizes: Vec<usize>,
    /// What is wrong when it is.
    pub message: String,
}

impl Signature {
    /// Checks the params, and gives the sizes that follow from them.
    pub fn solve_params(&self, params: &[&impl Shaped]) -> Result<Sizes> {
        let mut sizes = Sizes::from_elem(-1, self.sizes.len());
        self.solve("param", &self.params, params.iter().copied(), &mut sizes)?;
        self.check(&sizes).map(|()| sizes)
    }

    /// Checks the inputs of a call, and gives all sizes. `bound` is what [`Self::solve_params`] gave.
    pub fn solve_call(&self, bound: &[i64], inputs: &[&impl Shaped]) -> Result<Sizes> {
        let mut sizes = Sizes::from_slice(bound);
        self.solve("input", &self.inputs, inputs.iter().copied(), &mut sizes)?;
        self.check(&sizes)?;
        ensure!(!sizes.contains(&-1), "with these sizes, an array is larger than any memory");
        Ok(sizes)
    }

    /// Checks the arrays that a call with these sizes is to fill.
    pub fn check_outputs<'a, A: Shaped + 'a>(
        &self,
        sizes: &[i64],
        outputs: impl ExactSizeIterator<Item = &'a A> + Clone,
    ) -> Result<()> {
        self.solve("output", &self.outputs, outputs, &mut Sizes::from_slice(sizes))
    }

    /// Learns the unknown `sizes` from `arrays`, and checks that the arrays match `ports`.
    fn solve<'a, A: Shaped + 'a>(
        &self,
        role: &str,
        ports: &[Port],
        arrays: impl ExactSizeIterator<Item = &'a A> + Clone,
        sizes: &mut [i64],
    ) -> Result<()> {
        let names = || list(ports.iter().map(|port| &port.name));
        ensure!(
            arrays.len() == ports.len(),
            "expected {} ({}), but got {}",
            count(ports.len(), role),
            names(),
            arrays.len()
        );
        for (port, array) in ports.iter().zip(arrays.clone()) {
            for (formula, &size) in port.shape.iter().zip(array.shape()) {
                if let &Formula::Size(index) = formula
                    && sizes[index] < 0
                {
                    sizes[index] = size as i64;
                }
            }
        }
        for (index, formula) in (self.sizes.len() - self.derived.len()..).zip(&self.derived) {
            sizes[index] = formula.evaluate(sizes).unwrap_or(-1);
        }
        for (port, array) in ports.iter().zip(arrays) {
            let agrees = |(formula, &size): (&Formula, &usize)| formula.evaluate(sizes) == Some(size as i64);
            let same_rank = array.shape().len() == port.shape.len();
            if array.dtype() != port.dtype || !same_rank || !port.shape.iter().zip(array.shape()).all(agrees) {
                let named = |formula: &Formula| if let Formula::Size(index) = formula { Some(*index) } else { None };
                let known = self.describe(port.shape.iter().filter_map(named).filter(|_| same_rank), sizes);
                let Port { name, declaration, .. } = port;
                return Err(Error::invalid(format!("{role} `{name}` must be {declaration}{known}, but is {array:?}")));
            }
        }
        Ok(())
    }

    /// Runs every check whose sizes are known.
    fn check(&self, sizes: &[i64]) -> Result<()> {
        for check in self.checks.iter().filter(|check| check.sizes.iter().all(|&index| sizes[index] >= 0)) {
            let holds = check.slack.evaluate(sizes).is_some_and(|slack| slack >= 0);
            ensure!(holds, "{}{}", check.message, self.describe(check.sizes.iter().copied(), sizes));
        }
        Ok(())
    }

    /// The arrays for `params`, in order, picked by name from `given`. Others are ignored.
    pub fn pick_params<'a, A>(&self, given: &[(&str, &'a A)]) -> Result<Vec<&'a A>> {
        let mut by_spelling: HashMap<String, Vec<(&str, &A)>> = HashMap::new();
        given.iter().for_each(|&entry| by_spelling.entry(identifier(entry.0)).or_default().push(entry));
        let pick = |Port { name, .. }: &Port| {
            let spelling = identifier(name);
            let alike = by_spelling.get(&spelling).map_or(&[][..], Vec::as_slice);
            // A param with punctuation of its own takes only the array of that very name.
            let is_plain = spelling.ends_with(name);
            match (alike.iter().rfind(|entry| entry.0 == name), alike) {
                (Some(&(_, array)), _) => Ok(array),
                (None, &[(_, array)]) if is_plain => Ok(array),
                (None, [first, second, ..]) if is_plain => {
                    bail!("param `{name}` could be `{}` or `{}`", first.0, second.0)
                }
                _ => Err(Error::invalid(format!("no array was given for param `{name}`"))
                    .suggest(name, given.iter().map(|it| it.0))),
            }
        };
        self.params.iter().map(pick).collect()
    }

    /// The error for a call that comes before `bind`.
    pub fn unbound(&self) -> Error {
        let names = list(self.params.iter().map(|port| &port.name));
        Error::invalid(format!("the module's params ({names}) have no values")).help("call `bind` first")
    }

    /// Arrays for the results of a call with these sizes.
    pub fn allocate_outputs<A>(&self, sizes: &[i64], new: impl Fn(&[usize], DType) -> Result<A>) -> Result<Vec<A>> {
        let allocate = |port: &Port| {
            let shape = port.shape.iter().map(|size| size.evaluate(sizes).and_then(|size| usize::try_from(size).ok()));
            let shape: Option<Vec<usize>> = shape.collect();
            new(&shape.ok_or_else(|| Error::system("it is larger than any memory"))?, port.dtype)
        };
        let outputs = self.outputs.iter();
        outputs.map(|port| allocate(port).map_err(|error| error.context(format!("output `{}`", port.name)))).collect()
    }

    fn describe(&self, indices: impl Iterator<Item = usize>, sizes: &[i64]) -> String {
        let values = list(indices.map(|index| format!("{} = {}", self.sizes[index], sizes[index])));
        if values.is_empty() { values } else { format!(" (with {values})") }
    }
}

/// `(x: f32[B, 784]) -> (y: f32[B, 10])`.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}) -> ({})", list(&self.inputs), list(&self.outputs))
    }
}
