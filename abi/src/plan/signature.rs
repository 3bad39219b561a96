//! What a program takes and gives, and the checks that make a call safe.
//!
//! The compiler's bounds proofs assume what is checked here: the dtypes, the shapes, and the conditions on sizes.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::formula::Formula;
use crate::{DType, Error, Result, bail, count, ensure, list};

/// The value of each run-time size, or -1 if it is not known yet. They are inline, so that a call allocates nothing.
pub type Sizes = SmallVec<[i64; 16]>;

/// The value in [`Sizes`] of a size that is not known yet.
const UNKNOWN: i64 = -1;

/// An array on any device, as far as the checks go.
pub trait Shaped: fmt::Debug {
    /// The type of the elements.
    fn dtype(&self) -> DType;
    /// The size of each dimension.
    fn shape(&self) -> &[usize];
    /// The only element, if that is an `i64` and is known.
    fn number(&self) -> Option<i64> {
        None
    }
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
    /// The names of the run-time sizes. Each is a dimension of some input or param, or an input itself, or derived.
    pub sizes: Vec<String>,
    /// The formulas of the derived sizes, which come last in `sizes`. Each uses only the sizes before it.
    pub derived: Vec<Formula>,
    /// The indices of those derived sizes that a [`Measurement`](super::Measurement) gives, in order. The formula of each is
    /// the size itself. All sizes before such a size are known when it is measured.
    pub measured: Vec<usize>,
    /// What each call is given.
    pub inputs: Vec<Port>,
    /// What is bound once.
    pub params: Vec<Port>,
    /// What each call gives.
    pub outputs: Vec<Port>,
    /// What the sizes must satisfy.
    pub checks: Vec<Check>,
    /// The outputs that take the place of inputs, in the order of the outputs.
    pub assignments: Vec<Assignment>,
}

/// An output whose array must hold an input's values when the launches start. They know only the output's array.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Assignment {
    pub input: usize,
    pub output: usize,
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
    /// Set for an input that is an `i64` whose value is the run-time size with this index. No kernel reads such an input.
    pub gives_size: Option<usize>,
}

impl Port {
    /// The greatest index of a run-time size that the shape uses.
    pub fn last_size(&self) -> Option<usize> {
        self.shape.iter().filter_map(Formula::last_size).max()
    }

    /// Whether the shape needs a size that the call has yet to measure.
    pub fn awaits_size(&self, sizes: &[i64]) -> bool {
        self.last_size().is_some_and(|index| sizes[index] == UNKNOWN)
    }

    /// Whether `array` has the port's dtype, and the shape that follows from `sizes`.
    fn accepts(&self, array: &impl Shaped, sizes: &[i64]) -> bool {
        let shape = array.shape();
        array.dtype() == self.dtype
            && shape.len() == self.shape.len()
            && self.shape.iter().zip(shape).all(|(formula, &size)| formula.evaluate(sizes) == Some(size as i64))
    }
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
    /// The condition holds if this is not negative.
    pub slack: Formula,
    /// The indices of the sizes involved.
    pub sizes: Vec<usize>,
    /// What is wrong if the condition fails.
    pub message: String,
}

impl Signature {
    /// Checks the params, and gives the sizes that follow from them.
    pub fn solve_params(&self, params: &[&impl Shaped]) -> Result<Sizes> {
        let mut sizes = Sizes::from_elem(UNKNOWN, self.sizes.len());
        self.solve("param", &self.params, params.iter().copied(), &mut sizes)?;
        self.check_conditions(&sizes)?;
        Ok(sizes)
    }

    /// Checks the inputs of a call, and gives all sizes that need no measurement. `bound` is what [`Self::solve_params`] gave.
    pub fn solve_call(&self, bound: &[i64], inputs: &[&impl Shaped]) -> Result<Sizes> {
        let mut sizes = Sizes::from_slice(bound);
        self.solve("input", &self.inputs, inputs.iter().copied(), &mut sizes)?;
        self.check_known_sizes(&sizes)?;
        Ok(sizes)
    }

    /// Adds the `value` that was measured for the size at `index`, and checks all that follows from it.
    pub fn solve_measured(&self, sizes: &mut [i64], index: usize, value: i64) -> Result<()> {
        ensure!(value >= 0, "the size `{}` is {value}, and must not be negative", self.sizes[index]);
        sizes[index] = value;
        self.derive(sizes);
        self.check_known_sizes(sizes)
    }

    fn check_known_sizes(&self, sizes: &[i64]) -> Result<()> {
        self.check_conditions(sizes)?;
        let next_measured = self.measured.iter().copied().find(|&index| sizes[index] == UNKNOWN);
        // Every named size is known by now, so an unknown size is a derived one that overflowed.
        let have_values = !sizes[..next_measured.unwrap_or(sizes.len())].contains(&UNKNOWN);
        ensure!(have_values, "with these sizes, an array is larger than any memory");
        Ok(())
    }

    /// Checks the arrays that a call with these sizes is to fill, apart from those whose shapes are not known yet.
    pub fn check_outputs<'a, A: Shaped + 'a>(
        &self,
        sizes: &[i64],
        outputs: impl ExactSizeIterator<Item = &'a A>,
    ) -> Result<()> {
        check_count("output", &self.outputs, outputs.len())?;
        for (port, array) in self.outputs.iter().zip(outputs) {
            if !port.accepts(array, sizes) && !port.awaits_size(sizes) {
                return Err(self.mismatch("output", port, array, sizes));
            }
        }
        Ok(())
    }

    /// Arrays for the results of a call with these sizes. An output whose shape is not known yet gets an empty vector.
    pub fn allocate_outputs<A>(&self, sizes: &[i64], new: impl Fn(&[usize], DType) -> Result<A>) -> Result<Vec<A>> {
        let mut outputs = Vec::with_capacity(self.outputs.len());
        for port in &self.outputs {
            outputs.push(if port.awaits_size(sizes) { new(&[0], port.dtype)? } else { allocate(port, sizes, &new)? });
        }
        Ok(outputs)
    }

    /// Replaces each of the [allocated](Self::allocate_outputs) outputs whose shape has become known.
    pub fn allocate_measured_outputs<A: Shaped>(
        &self,
        sizes: &[i64],
        outputs: &mut [A],
        new: impl Fn(&[usize], DType) -> Result<A>,
    ) -> Result<()> {
        for (port, output) in self.outputs.iter().zip(outputs) {
            if !port.awaits_size(sizes) && !port.accepts(output, sizes) {
                *output = allocate(port, sizes, &new)?;
            }
        }
        Ok(())
    }

    /// All inputs of a call in place, which gets each assigned input among its `outputs`, and the others as `inputs`.
    pub fn with_assigned_inputs<'a, A>(
        &self,
        inputs: &[&'a A],
        outputs: &'a [A],
        all: &mut impl Extend<&'a A>,
    ) -> Result<()> {
        let expected = self.inputs.len() - self.assignments.len();
        ensure!(
            inputs.len() == expected,
            "in place, a call takes only the {} that no output is assigned to, but got {}",
            count(expected, "input"),
            inputs.len()
        );

        check_count("output", &self.outputs, outputs.len())?;
        let mut others = inputs.iter().copied();
        all.extend((0..self.inputs.len()).filter_map(
            |input| match self.assignments.iter().find(|of| of.input == input) {
                Some(assignment) => Some(&outputs[assignment.output]),
                None => others.next(),
            },
        ));
        Ok(())
    }

    /// The error for a call that comes before `bind`.
    pub fn unbound(&self) -> Error {
        Error::invalid(format!("the module's params ({}) have no values", names(&self.params)))
            .help("call `bind` first")
    }

    /// Learns the unknown `sizes` from `arrays`, and checks that the arrays match `ports`.
    fn solve<'a, A: Shaped + 'a>(
        &self,
        role: &str,
        ports: &[Port],
        arrays: impl ExactSizeIterator<Item = &'a A> + Clone,
        sizes: &mut [i64],
    ) -> Result<()> {
        check_count(role, ports, arrays.len())?;
        for (port, array) in ports.iter().zip(arrays.clone()) {
            if let Some(index) = port.gives_size {
                self.learn_number(port, array, &mut sizes[index])?;
            }
            for (formula, &size) in port.shape.iter().zip(array.shape()) {
                if let Some(index) = formula.as_size()
                    && sizes[index] < 0
                {
                    sizes[index] = size as i64;
                }
            }
        }
        self.derive(sizes);
        for (port, array) in ports.iter().zip(arrays) {
            if !port.accepts(array, sizes) {
                return Err(self.mismatch(role, port, array, sizes));
            }
        }
        Ok(())
    }

    fn derive(&self, sizes: &mut [i64]) {
        let first_derived = self.sizes.len() - self.derived.len();
        for (index, formula) in (first_derived..).zip(&self.derived) {
            sizes[index] = formula.evaluate(sizes).unwrap_or(UNKNOWN);
        }
    }

    fn learn_number(&self, port: &Port, array: &dyn Shaped, size: &mut i64) -> Result<()> {
        let name = &port.name;
        let Some(number) = array.number() else { bail!("the size `{name}` must be one i64, but is {array:?}") };
        ensure!(number >= 0, "the size `{name}` is {number}, and must not be negative");
        ensure!(
            *size < 0 || *size == number,
            "the size `{name}` is {number}, but an array's dimension makes it {size}"
        );
        *size = number;
        Ok(())
    }

    fn mismatch(&self, role: &str, port: &Port, array: &dyn Shaped, sizes: &[i64]) -> Error {
        // Sizes that were learned from an array of the wrong rank would mislead.
        let values = if array.shape().len() == port.shape.len() {
            let named: Vec<usize> = port.shape.iter().filter_map(Formula::as_size).collect();
            self.describe_sizes(&named, sizes)
        } else {
            String::new()
        };
        Error::invalid(format!("{role} `{}` must be {}{values}, but is {array:?}", port.name, port.declaration))
    }

    /// Runs every check whose sizes are known.
    fn check_conditions(&self, sizes: &[i64]) -> Result<()> {
        for check in &self.checks {
            if check.sizes.iter().any(|&index| sizes[index] < 0) {
                continue;
            }
            let holds = check.slack.evaluate(sizes).is_some_and(|slack| slack >= 0);
            ensure!(holds, "{}{}", check.message, self.describe_sizes(&check.sizes, sizes));
        }
        Ok(())
    }

    /// ` (with B = 3, N = 7)`, or nothing if there are no `indices`.
    fn describe_sizes(&self, indices: &[usize], sizes: &[i64]) -> String {
        if indices.is_empty() {
            return String::new();
        }
        let values = indices.iter().map(|&index| format!("{} = {}", self.sizes[index], sizes[index]));
        format!(" (with {})", list(values))
    }
}

fn check_count(role: &str, ports: &[Port], given: usize) -> Result<()> {
    ensure!(given == ports.len(), "expected {} ({}), but got {given}", count(ports.len(), role), names(ports));
    Ok(())
}

fn allocate<A>(port: &Port, sizes: &[i64], new: impl Fn(&[usize], DType) -> Result<A>) -> Result<A> {
    let output = evaluate_shape(&port.shape, sizes).and_then(|shape| new(&shape, port.dtype));
    output.map_err(|error| error.context(format!("output `{}`", port.name)))
}

fn names(ports: &[Port]) -> String {
    list(ports.iter().map(|port| &port.name))
}

fn evaluate_shape(shape: &[Formula], sizes: &[i64]) -> Result<Vec<usize>> {
    let evaluate = |formula: &Formula| usize::try_from(formula.evaluate(sizes)?).ok();
    let shape: Option<Vec<usize>> = shape.iter().map(evaluate).collect();
    shape.ok_or_else(|| Error::system("it is larger than any memory"))
}

/// `(x: f32[B, 784]) -> (y: f32[B, 10])`.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}) -> ({})", list(&self.inputs), list(&self.outputs))
    }
}
