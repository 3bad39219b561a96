//! ONNX models, as ordinary tensors.
//!
//! ```no_run
//! use tenweft::prelude::*;
//!
//! let cpu = Device::open("cpu")?;
//! let graph = tenweft::onnx::Model::load("resnet.onnx")?.graph()?;
//! let scores = graph.compile(&cpu)?.run([cpu.zeros([1, 3, 224, 224], DType::F32)?])?;
//! # Ok::<(), Error>(())
//! ```

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenweft_abi::{Result, list};
use tenweft_onnx::{Data, Example, Imported};
use tenweft_runtime::NdArray;
use tenweft_runtime::files::RawFile;
use tenweft_te::Tensor;

use crate::{Device, Module, compile};

/// A model that has been read. Clones are cheap.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    model: tenweft_onnx::Model,
    path: Option<PathBuf>,
    /// The array of each initializer. All graphs of the model are bound to these, and so share their packed forms.
    initializers: BTreeMap<String, NdArray>,
}

/// The options of [`Model::graph_with`].
#[derive(Clone, Default)]
pub struct Options(tenweft_onnx::Options);

/// The tensors of a model.
pub struct Graph {
    model: Model,
    imported: Imported,
    /// The arrays that take the place of the model's own.
    replaced_weights: BTreeMap<String, NdArray>,
}

impl Model {
    /// Reads a file, and maps its external data. One error lists all that the model uses and tenweft does not support.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::new(tenweft_onnx::Model::load(path)?, Some(path.to_owned()))
    }

    /// Like [`Self::load`], for the bytes of a model without external data.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::new(tenweft_onnx::Model::from_bytes(bytes.into())?, None)
    }

    fn new(model: tenweft_onnx::Model, path: Option<PathBuf>) -> Result<Self> {
        let mut files: HashMap<&Path, RawFile> = HashMap::new();
        let mut initializers = BTreeMap::new();
        for (name, stored) in model.initializers() {
            let array = match &stored.data {
                Some(Data::Inline(array)) => NdArray::from_shared_host(array.clone()),
                Some(Data::External { path, offset, dtype, shape }) => {
                    if !files.contains_key(&**path) {
                        files.insert(path, RawFile::open(path)?);
                    }
                    files[&**path].array(*offset, shape, *dtype).map_err(|error| error.context(path.display()))?
                }
                None => continue,
            };
            initializers.insert(name.to_owned(), array);
        }
        Ok(Self(Arc::new(Loaded { model, path, initializers })))
    }

    /// The model's tensors, with a run-time size for each dimension of an input that the model does not fix.
    pub fn graph(&self) -> Result<Graph> {
        self.graph_with(&Options::new())
    }

    /// [`Self::graph`] with options.
    pub fn graph_with(&self, options: &Options) -> Result<Graph> {
        let imported = self.0.model.import(&options.0).map_err(|error| match &self.0.path {
            Some(path) => error.context(path.display()),
            None => error,
        })?;
        let weights = options.0.weights.iter();
        let replaced_weights =
            weights.map(|(name, array)| (name.clone(), NdArray::from_shared_host(array.clone()))).collect();
        Ok(Graph { model: self.clone(), imported, replaced_weights })
    }

    /// The model as the front end has it.
    #[doc(hidden)]
    pub fn definition(&self) -> &tenweft_onnx::Model {
        &self.0.model
    }
}

impl Options {
    /// The default options, which change nothing that the model declares.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fixes the dimension called `name` at `size`. A dimension without a name goes by its input and axis, as in `x_0`.
    pub fn size(mut self, name: &str, size: usize) -> Self {
        self.0.sizes.insert(name.to_owned(), size);
        self
    }

    /// Leaves the dimension called `name` open, with a [hint](crate::te::var_with_hint).
    pub fn hint(mut self, name: &str, hint: usize) -> Self {
        self.0.hints.insert(name.to_owned(), hint);
        self
    }

    /// Makes the sizes of all examples hints.
    #[doc(hidden)]
    pub fn with_typical_examples(mut self) -> Self {
        self.0.are_examples_typical = true;
        self
    }

    /// Gives an array like those that the input `name` will be given. The input's run-time sizes stay run-time sizes.
    ///
    /// The example settles what the model leaves open. If its values decide a shape, an axis or a branch, the graph is built
    /// for those values, and each call checks them.
    pub fn example(self, name: &str, array: &NdArray) -> Result<Self> {
        let values = Example::could_decide_shapes(array.shape()).then(|| array.host()).transpose()?;
        Ok(self.with_example(name, Example { dtype: array.dtype(), shape: array.shape().to_vec(), values }))
    }

    /// Puts `tensor` in place of the input or the initializer `name`, as when a model follows a computation of your own.
    pub fn tensor(mut self, name: &str, tensor: &Tensor) -> Self {
        self.0.tensors.insert(name.to_owned(), tensor.clone());
        self
    }

    /// Puts a copy of `array` in place of the values of the initializer `name`, as for fine-tuned weights.
    pub fn weight(mut self, name: &str, array: &NdArray) -> Result<Self> {
        self.0.weights.insert(name.to_owned(), array.host()?);
        Ok(self)
    }

    /// Sets whether the initializers become constants and not params, so that a module needs no `bind`.
    pub fn constant_weights(mut self, constant_weights: bool) -> Self {
        self.0.has_constant_weights = constant_weights;
        self
    }

    /// Like [`Self::example`], for an array whose elements need not have been read.
    #[doc(hidden)]
    pub fn with_example(mut self, name: &str, example: Example) -> Self {
        self.0.examples.insert(name.to_owned(), example);
        self
    }
}

impl Graph {
    /// The tensors that each call is given, in the model's order and under its names.
    pub fn inputs(&self) -> &[Tensor] {
        &self.imported.inputs
    }

    /// The initializers that the outputs need, apart from small ones that are constants.
    pub fn params(&self) -> &[Tensor] {
        &self.imported.params
    }

    /// The results, in the model's order and under its names.
    pub fn outputs(&self) -> &[Tensor] {
        &self.imported.outputs
    }

    /// The name and the array of each initializer, as [`Module::bind`] takes them.
    pub fn weights(&self) -> impl Iterator<Item = (&str, &NdArray)> {
        let stored = self.model.0.initializers.iter();
        stored.map(|(name, array)| (name.as_str(), self.replaced_weights.get(name).unwrap_or(array)))
    }

    /// The tensor of any input, initializer or node's output, by its name in the model.
    pub fn value(&self, name: &str) -> Result<Tensor> {
        self.imported.value(name)
    }

    /// Compiles the model's outputs, and binds its [weights](Self::weights).
    pub fn compile(&self, device: &Device) -> Result<Module> {
        compile(self.inputs(), self.outputs(), device)?.bind(self.weights())
    }

    /// Whether the `inputs` of a call hold the values that the graph was built for.
    #[doc(hidden)]
    pub fn has_values_of(&self, inputs: &[NdArray]) -> bool {
        self.inputs().iter().zip(inputs).all(|(input, array)| {
            let pinned = self.imported.pinned.get(input.name());
            pinned.is_none_or(|values| array.host().is_ok_and(|given| given.bytes() == values.bytes()))
        })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "onnx::Model({})", list(self.0.model.required_inputs()))
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("sizes", &self.0.sizes)
            .field("tensors", &self.0.tensors)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "onnx::Graph{:?} -> {:?}", self.inputs(), self.outputs())
    }
}
