//! Declares the main graph's inputs and initializers, and gives each dimension a number or a run-time size.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{DType, Error, Result, bail, ensure};
use tenweft_te::ir::Knowledge;
use tenweft_te::{Size, Tensor, param, placeholder, var, var_with_hint};
use tenweft_topi::operators as topi;

use super::shapes::Shapes;
use super::{Example, Options, Value, constant_of};
use crate::file::{Data, Declaration, DeclaredType, Dimension, Model, StoredArray};

/// What the main graph starts with.
pub(super) struct Given {
    pub inputs: Vec<Tensor>,
    pub values: FxHashMap<String, Value>,
    pub shapes: Shapes,
}

pub(super) fn declare(model: &Model, options: &Options) -> Result<Given> {
    check_names(model, options)?;
    let mut given = Given { inputs: Vec::new(), values: FxHashMap::default(), shapes: Shapes::default() };
    let mut dimensions = Dimensions { options, examples: FxHashMap::default(), used: FxHashSet::default() };
    for (name, tensor) in &options.tensors {
        given.values.insert(name.clone(), Value::Tensor(tensor.clone()));
    }
    for input in &model.graph.inputs {
        let example = options.examples.get(&input.name);
        let has_default = model.graph.initializers.contains_key(&input.name);
        if given.values.contains_key(&input.name) || (has_default && example.is_none()) {
            continue;
        }
        let declared = declare_input(input, example, &mut dimensions);
        let tensor = declared.map_err(|error| error.context(format!("input `{}`", input.name)))?;
        if let Some(values) = example.and_then(|example| example.values.clone()) {
            given.shapes.add_example_values(&tensor, values);
        }
        given.inputs.push(tensor.clone());
        given.values.insert(input.name.clone(), Value::Tensor(tensor));
    }
    for (name, array) in &model.graph.initializers {
        if !given.values.contains_key(name) {
            let value = declare_initializer(name, array, options, &mut given.shapes);
            given.values.insert(name.clone(), value.map_err(|error| error.context(format!("initializer `{name}`")))?);
        }
    }
    if let Some(name) = options.sizes.keys().chain(options.hints.keys()).find(|name| !dimensions.used.contains(*name)) {
        let error = Error::invalid(format!("no input of the model has a dimension `{name}`"));
        let error = error.help("`tenweft show MODEL` lists the inputs with their dimensions");
        return Err(error.suggest(name, dimensions.used.iter().map(String::as_str)));
    }
    given.shapes.add_sizes(dimensions.used, dimensions.examples);
    Ok(given)
}

fn check_names(model: &Model, options: &Options) -> Result<()> {
    let inputs: FxHashSet<&str> = model.input_names().collect();
    let is_input = |name: &&String| inputs.contains(name.as_str());
    let is_initializer = |name: &&String| model.graph.initializers.contains_key(*name);
    let mut named_inputs = options.examples.keys().chain(options.tensors.keys().filter(|name| !is_initializer(name)));
    if let Some(name) = named_inputs.find(|name| !is_input(name)) {
        return Err(Error::invalid(format!("the model has no input `{name}`")).suggest(name, model.input_names()));
    }
    if let Some(name) = options.weights.keys().find(|name| !is_initializer(name)) {
        let error = Error::invalid(format!("the model has no initializer `{name}`"));
        return Err(error.suggest(name, model.initializers().map(|(name, _)| name)));
    }
    Ok(())
}

fn declare_input(input: &Declaration, example: Option<&Example>, dimensions: &mut Dimensions<'_>) -> Result<Tensor> {
    let DeclaredType::Tensor { shape: declared_shape, .. } = &input.declared else { bail!("it is not a tensor") };
    let lacking =
        |what: &str| Error::invalid(format!("the model does not declare its {what}")).help("supply an array for it");
    let dtype = input.dtype().or(example.map(|example| example.dtype)).ok_or_else(|| lacking("type"))?;
    let Some(declared_shape) = declared_shape else {
        return placeholder(&input.name, &example.ok_or_else(|| lacking("shape"))?.shape, dtype);
    };
    // An example of another rank says nothing. The call refuses it, with both types in the error.
    let example_shape = example.map(|example| &example.shape).filter(|shape| shape.len() == declared_shape.len());
    let mut shape = Vec::new();
    for (axis, dimension) in declared_shape.iter().enumerate() {
        let example_size = example_shape.map(|shape| shape[axis]);
        let own_name = format!("{}_{axis}", input.name);
        shape.push(match dimension {
            // Some converters write 0 for a size that is not fixed.
            Dimension::Fixed(0) if example_size.is_some_and(|size| size > 0) => {
                dimensions.size(&own_name, example_size)
            }
            Dimension::Fixed(size) => (*size).into(),
            Dimension::Named(name) if dimensions.suits(name, example_size) => dimensions.size(name, example_size),
            Dimension::Named(_) | Dimension::Unnamed => dimensions.size(&own_name, example_size),
        });
    }
    let tensor = placeholder(&input.name, shape, dtype)?;
    if let Some(example) = example {
        let is_same = |(size, given): (&Size, &usize)| size.as_usize().is_none_or(|size| size == *given);
        let suits = example_shape.is_some() && tensor.shape().iter().zip(&example.shape).all(is_same);
        ensure!(
            suits && example.dtype == dtype,
            "it must be {}, but is {}{:?}",
            tensor.declaration(),
            example.dtype,
            example.shape
        );
    }
    Ok(tensor)
}

/// The greatest magnitude of a weight with a [reduced range](has_reduced_range).
const REDUCED_RANGE: i32 = 64;

/// Small integers and single numbers are constants, since shapes are made of those. So is a weight whose range the graph is built
/// for. All else is a param.
fn declare_initializer(name: &str, array: &StoredArray, options: &Options, shapes: &mut Shapes) -> Result<Value> {
    let (dtype, shape) = array.data()?.array_type();
    let mut array = array.clone();
    if let Some(given) = options.weights.get(name) {
        ensure!((given.dtype(), given.shape()) == (dtype, shape), "it must be {dtype}{shape:?}, but is {given:?}");
        array.data = Some(Data::Inline(given.clone()));
    }
    let tensor = param(name, shape, dtype)?;
    let is_small = Knowledge::is_small(&tensor);
    if !is_small && has_reduced_range(&array) {
        // The clip changes no value of the constant. It tells the compiler their range.
        return topi::clip(constant_of(name, &array)?.tensor()?, -REDUCED_RANGE, REDUCED_RANGE).map(Value::Tensor);
    }
    if options.has_constant_weights || (is_small && (!dtype.is_float() || shape.is_empty())) {
        return constant_of(name, &array);
    }
    if is_small {
        shapes.add_param_values(&tensor, array.data()?.read()?);
    }
    Value::of_stored(&array, tensor)
}

/// Whether the array is `i8` that take only 7 bits, as those of ONNX Runtime's option `reduce_range` do. AVX2 multiplies such
/// integers faster, since their products cannot saturate.
fn has_reduced_range(array: &StoredArray) -> bool {
    let Some(Data::Inline(values)) = &array.data else { return false };
    let is_reduced = |byte: &u8| (-REDUCED_RANGE..=REDUCED_RANGE).contains(&byte.cast_signed().into());
    values.dtype() == DType::I8 && values.bytes().iter().all(is_reduced)
}

/// The sizes of the inputs so far.
struct Dimensions<'a> {
    options: &'a Options,
    /// What each run-time size is in the examples.
    examples: FxHashMap<String, usize>,
    used: FxHashSet<String>,
}

impl Dimensions<'_> {
    /// Exporters give one name to sizes that differ. Where the examples show that, the later size gets its own name.
    fn suits(&self, name: &str, example: Option<usize>) -> bool {
        self.examples.get(name).zip(example).is_none_or(|(&earlier, example)| earlier == example)
    }

    fn size(&mut self, name: &str, example: Option<usize>) -> Size {
        self.used.insert(name.to_owned());
        if let Some(&number) = self.options.sizes.get(name) {
            return number.into();
        }
        self.examples.extend(example.map(|example| (name.to_owned(), example)));
        let typical = self.examples.get(name).filter(|_| self.options.are_examples_typical);
        self.options.hints.get(name).or(typical).map_or_else(|| var(name), |&hint| var_with_hint(name, hint))
    }
}
