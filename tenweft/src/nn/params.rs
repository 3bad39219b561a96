//! A model's named parameters, and their values on a device.

use std::fmt;

use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use rand::SeedableRng;
use rustc_hash::FxHashSet;
use tenweft_abi::{HostArray, ensure};
use tenweft_te::IntoShape;
use tenweft_te::ir::Graph;
use tenweft_te::ir::owned;

use super::checkpoint;
use super::init::{Generator, Init};
use super::layers::Statistics;
use crate::Element;
use crate::dist::Group;
use crate::prelude::*;

/// A model's `f32` parameters and running statistics, by name, with their values on one device.
pub struct Params {
    pub(super) device: Device,
    /// Entries are only ever appended, so a step can refer to an entry by its position.
    pub(super) entries: Vec<Entry>,
    /// The running statistics of each batch normalization.
    pub(super) statistics: Vec<Statistics>,
    /// The group that was given to `keep_local`, if any parameter is local.
    pub(super) group: Option<Group>,
    generator: Generator,
}

/// A parameter or a buffer: the tensor that stands for it in graphs, and its present value.
pub(super) struct Entry {
    pub tensor: Tensor,
    pub value: NdArray,
    /// A buffer is saved with the parameters, but an optimizer does not change it.
    pub is_buffer: bool,
    pub is_frozen: bool,
    /// A local parameter has a separate value on each rank.
    pub is_local: bool,
}

impl Entry {
    fn new(tensor: Tensor, value: HostArray) -> Self {
        Self { tensor, value: NdArray::from_host(value), is_buffer: false, is_frozen: false, is_local: false }
    }
}

impl Params {
    /// Makes an empty set of parameters. Initial values depend only on `seed` and on the order in which the parameters
    /// are added.
    pub fn new(device: &Device, seed: u64) -> Self {
        let generator = Generator::seed_from_u64(seed);
        Self { device: device.clone(), entries: Vec::new(), statistics: Vec::new(), group: None, generator }
    }

    /// Adds a parameter, and gives the tensor that stands for it in a graph.
    pub fn add(&mut self, name: &str, shape: impl IntoShape, init: Init) -> Result<Tensor> {
        let tensor = te::param(name, shape, DType::F32)?;
        let shape: Option<Vec<usize>> = tensor.shape().iter().map(Size::as_usize).collect();
        let shape = shape.ok_or_else(|| Error::invalid(format!("the sizes of parameter {tensor} must be numbers")))?;
        let value = init.array(&shape, &mut self.generator).map_err(|error| error.context(format!("`{name}`")))?;
        self.insert(Entry::new(tensor.clone(), value))?;
        Ok(tensor)
    }

    /// Adds a buffer, and gives the buffer's position.
    pub(super) fn add_buffer(&mut self, name: &str, value: HostArray) -> Result<usize> {
        let tensor = te::param(name, value.shape(), value.dtype())?;
        self.insert(Entry { is_buffer: true, ..Entry::new(tensor, value) })?;
        Ok(self.entries.len() - 1)
    }

    /// Appends an entry if its name is free, and moves the entry's value to the device.
    fn insert(&mut self, mut entry: Entry) -> Result<()> {
        let name = entry.tensor.name();
        ensure!(self.names().all(|taken| taken != name), "there is a parameter named `{name}` already");
        ensure!(!checkpoint::is_reserved(name), "the name `{name}` is reserved for checkpoints");
        entry.value = entry.value.moved_to(&self.device)?;
        self.entries.push(entry);
        Ok(())
    }

    /// The names of the parameters, in the order in which the parameters were added.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.tensor.name())
    }

    /// Gives a copy of a parameter's values.
    pub fn get(&self, name: &str) -> Result<ArrayD<f32>> {
        let position = self.position(name)?;
        converted(&self.entries[position].value, DType::F32)?.to_ndarray()
    }

    /// Replaces a parameter's values. The array must have the parameter's shape, and is converted to the parameter's
    /// dtype.
    pub fn set<S: Data<Elem: Element>, D: Dimension>(&mut self, name: &str, array: &ArrayBase<S, D>) -> Result<()> {
        let position = self.position(name)?;
        let value = &mut self.entries[position].value;
        *value = replacement(name, value, &NdArray::from_ndarray(array)?)?;
        Ok(())
    }

    /// Freezes a parameter, such as `fc1.bias`, or a whole layer, such as `fc1`. A step that is made afterwards does
    /// not change frozen parameters.
    ///
    /// A frozen [`BatchNorm2d`](super::BatchNorm2d) normalizes by its running statistics in training too.
    pub fn freeze(&mut self, name: &str) -> Result<()> {
        for position in self.positions_under(name)? {
            self.entries[position].is_frozen = true;
        }
        Ok(())
    }

    /// Makes a parameter, or a whole layer, local: in the steps that are made afterwards, each rank of `group` has a
    /// separate value.
    ///
    /// A [data-parallel](super::TrainStep::data_parallel) step neither broadcasts nor averages a local parameter. The
    /// parameter's gradient is that of the sum of the ranks' losses, and its sizes may differ from rank to rank. With
    /// local parameters all ranks must call `save`, and the file holds each rank's values.
    pub fn keep_local(&mut self, name: &str, group: &Group) -> Result<()> {
        ensure!(
            self.group.as_ref().is_none_or(|earlier| earlier == group),
            "other parameters are local in another group"
        );
        for position in self.positions_under(name)? {
            self.entries[position].is_local = true;
        }
        self.group = Some(group.clone());
        Ok(())
    }

    /// The position of the parameter `name`, or the positions of all parameters of the layer `name`.
    fn positions_under(&self, name: &str) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        for (position, full_name) in self.names().enumerate() {
            if full_name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')) {
                positions.push(position);
            }
        }
        if positions.is_empty() {
            return Err(self.unknown(name));
        }
        Ok(positions)
    }

    /// Compiles a module for inference, with a copy of the parameters' present values. Batch normalization uses its
    /// running statistics.
    pub fn compile(
        &self,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    ) -> Result<Module> {
        let inputs = owned(inputs);
        let outputs = owned(outputs);
        self.check_owns(&inputs, &outputs)?;
        let not_training = self.device.zeros((), DType::Bool)?;
        let switches = self.statistics.iter().map(|statistics| (statistics.is_training.name(), &not_training));
        compile(inputs, outputs, &self.device)?.bind(self.named_values().chain(switches))
    }

    /// Calls [`check_gradients`](crate::check_gradients) for `inputs` and then the parameters. Batch normalization
    /// works as in training.
    pub fn check_gradients(
        &self,
        y: impl AsRef<Tensor>,
        inputs: impl IntoIterator<Item = (impl AsRef<Tensor>, impl AsRef<NdArray>)>,
    ) -> Result<crate::GradientCheck> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let training = self.device.upload(&ndarray::arr0(true))?;
        let mut values: Vec<(&Tensor, &NdArray)> = Vec::new();
        for (tensor, array) in &inputs {
            values.push((tensor.as_ref(), array.as_ref()));
        }
        for entry in &self.entries {
            values.push((&entry.tensor, &entry.value));
        }
        for statistics in &self.statistics {
            values.push((&statistics.is_training, &training));
        }
        crate::check_gradients(y, values, &self.device)
    }

    /// Checks that `outputs` need no param of another model. Such a param might share its name with a parameter here.
    pub(super) fn check_owns(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
        let switches = self.statistics.iter().map(|statistics| &statistics.is_training);
        let known: FxHashSet<&Tensor> = self.entries.iter().map(|entry| &entry.tensor).chain(switches).collect();
        for param in &Graph::new(inputs, outputs)?.params {
            if !known.contains(param) {
                let error = Error::invalid(format!("the outputs depend on {param}, which is not of these `Params`"));
                return Err(error.help("make it with `Params::add`, or list it among the inputs"));
            }
        }
        Ok(())
    }

    pub(super) fn tensor(&self, position: usize) -> &Tensor {
        &self.entries[position].tensor
    }

    pub(super) fn named_values(&self) -> impl Iterator<Item = (&str, &NdArray)> {
        self.entries.iter().map(|entry| (entry.tensor.name(), &entry.value))
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.names().position(|known| known == name).ok_or_else(|| self.unknown(name))
    }

    fn unknown(&self, name: &str) -> Error {
        Error::invalid(format!("there is no parameter named `{name}`")).suggest(name, self.names())
    }
}

/// Copies `new` to the dtype and the device of `old`. The two arrays must have the same shape.
pub(super) fn replacement(name: &str, old: &NdArray, new: &NdArray) -> Result<NdArray> {
    ensure!(new.shape() == old.shape(), "`{name}` must have the shape {:?}, not {:?}", old.shape(), new.shape());
    converted(new, old.dtype())?.moved_to(old.location())
}

/// Copies an array to the host, and converts the elements to `dtype`.
fn converted(array: &NdArray, dtype: DType) -> Result<NdArray> {
    let array = array.host()?;
    if array.dtype() == dtype {
        return array.try_clone().map(NdArray::from_host);
    }
    let mut copy = HostArray::zeros(array.shape(), dtype)?;
    for position in 0..array.shape().iter().product() {
        copy.set(position, array.get(position));
    }
    Ok(NdArray::from_host(copy))
}

impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.named_values()).finish()
    }
}
