//! Finds the values that operators need before a call: shapes, axes and conditions.
//!
//! Each element is found in the first of these ways that works:
//!
//! 1. It follows from constants and from the sizes of tensors.
//! 2. It follows from small params, or small inputs that have examples. Those are then *pinned*: each call checks that they hold
//!    the same values.
//! 3. If a size will do, each call measures the element.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{DType, Error, HostArray, Result, Scalar, bail, ensure};
use tenweft_te::ir::{Checks, Elements, Form, Index, Int, Knowledge, Known, measure};
use tenweft_te::{Expr, Size, Tensor, compute, constant};
use tenweft_topi::operators as topi;

/// No dimension of an array is larger, and products of a few such numbers stay within an index.
const MAX_SIZE: Int = 1 << 40;
/// The most sizes that one model may measure. Each makes a call wait for the launches before it.
const MAX_MEASUREMENTS: usize = 1000;

#[derive(Default)]
pub(crate) struct Shapes {
    knowledge: Knowledge,
    /// The values of the small params, and the examples of the small inputs.
    given_values: FxHashMap<Tensor, Arc<HostArray>>,
    /// What each run-time size is in the examples.
    example_sizes: FxHashMap<String, usize>,
    size_names: FxHashSet<String>,
    /// The size that was measured for an element of a tensor.
    measured: FxHashMap<(Tensor, usize), Size>,
    pinned: BTreeMap<String, Arc<HostArray>>,
    checks: Checks,
}

impl Shapes {
    pub(super) fn add_example_values(&mut self, input: &Tensor, values: Arc<HostArray>) {
        if Knowledge::is_small(input) {
            self.given_values.insert(input.clone(), values);
        }
    }

    pub(super) fn add_param_values(&mut self, param: &Tensor, values: Arc<HostArray>) {
        self.given_values.insert(param.clone(), values);
    }

    pub(super) fn add_sizes(&mut self, names: FxHashSet<String>, examples: FxHashMap<String, usize>) {
        self.size_names = names;
        self.example_sizes = examples;
    }

    /// What each call must check, and the values of the pinned inputs.
    pub(super) fn into_assumptions(self) -> (Checks, BTreeMap<String, Arc<HostArray>>) {
        (self.checks, self.pinned)
    }

    /// Whether `size` is at least 0, if that is certain either way.
    pub fn decide(&self, size: &Size) -> Option<bool> {
        self.knowledge.decide(size.index())
    }

    /// What `size` is in the examples.
    pub fn in_examples(&self, size: &Index) -> Option<Int> {
        size.value_with(|name| Some(*self.example_sizes.get(name)? as Int))
    }

    /// A vector that holds `sizes`, which are dimensions of tensors.
    pub fn vector_of(&mut self, sizes: &[Size]) -> Result<Tensor> {
        for size in sizes {
            self.knowledge.assume_dimension(size);
        }
        compute("shape", sizes.len(), |[i]| {
            let none = Expr::from(0).cast(DType::I64);
            sizes
                .iter()
                .enumerate()
                .fold(none, |others, (position, size)| Expr::from(size).when(i.equal(position), others))
        })
    }

    /// The elements that follow from constants and sizes, or `None` if `tensor` is too large.
    pub fn certain_elements(&mut self, tensor: &Tensor) -> Option<Elements> {
        self.knowledge.elements(tensor)
    }

    /// Like [`Self::certain_elements`], but small params and inputs are pinned if all elements are then known.
    pub fn elements(&mut self, tensor: &Tensor) -> Result<Option<Elements>> {
        let certain = self.certain_elements(tensor);
        if certain.as_ref().is_none_or(|elements| !elements.contains(&None)) {
            return Ok(certain);
        }
        let sources = Knowledge::given_sources(tensor);
        let Some(supposed) = self.supposing(&sources, tensor) else { return Ok(certain) };
        for source in &sources {
            self.pin(source)?;
        }
        Ok(Some(supposed))
    }

    /// The elements of `tensor`, if they all follow from the given values of `sources`.
    fn supposing(&self, sources: &[Tensor], tensor: &Tensor) -> Option<Elements> {
        let given: Vec<_> =
            sources.iter().filter_map(|source| Some((source, &**self.given_values.get(source)?))).collect();
        if given.is_empty() {
            return None;
        }
        self.knowledge.supposing(given).elements(tensor).filter(|elements| !elements.contains(&None))
    }

    fn pin(&mut self, input: &Tensor) -> Result<()> {
        let Some(values) = self.given_values.get(input) else { return Ok(()) };
        if self.pinned.insert(input.name().to_owned(), values.clone()).is_some() {
            return Ok(());
        }
        let elements = (0..values.shape().iter().product()).map(|position| values.get(position));
        let message = format!(
            "`{}` decides a shape, an axis or a branch, so the model was built for its value [{}]; it now differs, at about",
            input.name(),
            tenweft_abi::list(elements)
        );
        self.checks.require_values(input, &constant(values.clone())?, message)
    }

    /// What `size` is in the examples. Without those its sizes are taken to be 2, since models mostly single out 0 and 1.
    fn typical(&self, size: &Index) -> Int {
        self.in_examples(size).or_else(|| size.value_with(|_| Some(2))).unwrap_or(0)
    }

    /// Whether two sizes are equal in a typical call.
    pub fn look_equal(&self, a: &Size, b: &Size) -> bool {
        self.typical(&(a.index() - b.index())) == 0
    }

    /// Whether `condition >= 0` in a typical call. Each call then checks that the answer is the same.
    pub fn assume(&mut self, condition: &Index, node: &str) -> Result<bool> {
        let holds = self.typical(condition) >= 0;
        let slack = if holds { condition.clone() } else { condition.complement() };
        let advice = if condition.measurements().is_empty() {
            "build it again for these"
        } else {
            "a rank that comes from data is not supported"
        };
        let message = || format!("the model was built for sizes that take the other branch of `{node}`; {advice}");
        self.checks.require(&slack.into(), message)?;
        Ok(holds)
    }

    /// The condition on sizes under which a tensor of one `bool` is true, or `None` if that comes from data.
    pub fn condition(&mut self, truth: &Tensor) -> Result<Option<Index>> {
        // Floats change from call to call, so it would be of no use to build for their values.
        let is_data = |source: &Tensor| matches!(source.stage().form, Form::Input) && source.dtype().is_float();
        let has_data = Knowledge::given_sources(truth).iter().any(is_data);
        let elements = if has_data { self.certain_elements(truth) } else { self.elements(truth)? };
        Ok(if let Some([Some(known)]) = elements.as_deref() { Some(known.as_condition()) } else { None })
    }

    /// `size` as a number. A run-time size is fixed at its value in the examples, which each call then checks.
    pub fn fixed(&mut self, size: &Size, node: &str) -> Result<i64> {
        let Some(value) = self.in_examples(size.index()) else {
            let error = Error::invalid(format!("it needs a number in place of the run-time size {size}"));
            return Err(error.help("fix that dimension, or supply arrays for the inputs"));
        };
        let number = i64::try_from(value).unwrap_or(i64::MAX);
        let difference = size - number;
        let message = || format!("`{node}` needs a fixed {size}, so the model was built for {number}");
        self.checks.require(&difference.at_most(&difference * -1), message)?;
        Ok(number)
    }

    /// The elements of `tensor`, which the node must have as numbers.
    pub fn numbers(&mut self, tensor: &Tensor, node: &str) -> Result<Vec<Scalar>> {
        let mut numbers = Vec::new();
        for element in self.elements(tensor)?.ok_or_else(|| has_no_fixed_length(tensor))?.iter() {
            match element.as_ref().map(|known| (known, known.as_size())) {
                Some((Known::Number(number), _)) => numbers.push(*number),
                Some((_, Some(size))) => numbers.push(Scalar::Int(self.fixed(&size, node)?)),
                _ => {
                    let error = Error::invalid(format!("it needs the values of {tensor} before any call"));
                    return Err(error.help("if an input decides those, supply an array for that input"));
                }
            }
        }
        Ok(numbers)
    }

    /// The elements of `tensor` as sizes. Those that are not known are measured, under the name of the `node`.
    pub fn sizes(&mut self, tensor: &Tensor, node: &str) -> Result<Vec<Size>> {
        let elements = self.elements(tensor)?.ok_or_else(|| has_no_fixed_length(tensor))?;
        self.known_or_measured(tensor, &elements, node)
    }

    /// The size that an expression without indices gives.
    pub fn size_from(&mut self, value: Expr, node: &str) -> Result<Size> {
        Ok(self.sizes(&compute(node, (), |[]| value.cast(DType::I64))?, node)?.remove(0))
    }

    /// Like [`Self::size_from`], for a value that is expected to change from call to call. No input is pinned.
    pub fn changing_size_from(&mut self, value: Expr, node: &str) -> Result<Size> {
        let tensor = compute(node, (), |[]| value.cast(DType::I64))?;
        let elements = self.certain_elements(&tensor).ok_or_else(|| has_no_fixed_length(&tensor))?;
        Ok(self.known_or_measured(&tensor, &elements, node)?.remove(0))
    }

    fn known_or_measured(&mut self, tensor: &Tensor, elements: &Elements, node: &str) -> Result<Vec<Size>> {
        let mut sizes = Vec::new();
        for (position, element) in elements.iter().enumerate() {
            sizes.push(match element.as_ref().and_then(Known::as_size) {
                Some(size) => moderate(size)?,
                None => self.measure(tensor, position, node)?,
            });
        }
        Ok(sizes)
    }

    fn measure(&mut self, tensor: &Tensor, position: usize, node: &str) -> Result<Size> {
        let key = (tensor.clone(), position);
        if let Some(size) = self.measured.get(&key) {
            return Ok(size.clone());
        }
        ensure!(self.measured.len() < MAX_MEASUREMENTS, "more than {MAX_MEASUREMENTS} sizes come from data");
        let mut name = node.to_owned();
        let mut number = self.measured.len();
        while !self.size_names.insert(name.clone()) {
            name = format!("{node}#{number}");
            number += 1;
        }
        let flat = topi::reshape(tensor, -1)?;
        let size = measure(&name, &compute(node, (), |[]| flat.at(position).cast(DType::I64))?)?;
        self.measured.insert(key, size.clone());
        Ok(size)
    }
}

/// `size`, unless it is a number that no array could have.
pub(super) fn moderate(size: Size) -> Result<Size> {
    if size.index().constant().abs() > MAX_SIZE {
        bail!("the size {size} is larger than any memory");
    }
    Ok(size)
}

fn has_no_fixed_length(tensor: &Tensor) -> Error {
    Error::invalid(format!("it needs the values of {tensor}, which must therefore be short and of a fixed length"))
        .help("fix the dimension that gives its length")
}
