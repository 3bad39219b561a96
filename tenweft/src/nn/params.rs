//! A model's named parameters, and their values on a device.

use std::fmt;

use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use rand::SeedableRng;
use tenweft_abi::{HostArray, ensure};
use tenweft_te::IntoShape;

use super::checkpoint;
use super::init::{Generator, Init};
use super::layers::Statistics;
use crate::Element;
use crate::build::owned;
use crate::dist::Group;
use crate::prelude::*;

/// A model's `f32` parameters and running statistics, by name, with their values on one device.
pub struct Params {
    pub(super) device: Device,
    /// Only ever appended to, so a step refers to them by position.
    pub(super) entries: Vec<Entry>,
    /// One for each batch normalization.
    pub(super) statistics: Vec<Statistics>,
    /// The ranks among which some are local.
    pub(super) group: Option<Group>,
    generator: Generator,
}

pub(super) struct Entry {
    pub tensor: Tensor,
    pub value: NdArray,
    /// Saved with the rest, but not moved by an optimizer.
    pub is_buffer: bool,
    pub is_frozen: bool,
    /// Each rank has its own.
    pub is_local: bool,
}

impl Params {
    /// No parameters yet. Their initial values will depend only on `seed` and on the order in which they are added.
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
        self.insert(&tensor, value, false).map(|_| tensor)
    }

    /// Gives the new entry's position.
    pub(super) fn insert(&mut self, tensor: &Tensor, value: HostArray, is_buffer: bool) -> Result<usize> {
        let name = tensor.name();
        ensure!(self.names().all(|taken| taken != name), "there is a parameter named `{name}` already");
        ensure!(!checkpoint::reserves(name), "the name `{name}` is reserved for checkpoints");
        let value = NdArray::from_host(value).moved_to(&self.device)?;
        self.entries.push(Entry { tensor: tensor.clone(), value, is_buffer, is_frozen: false, is_local: false });
        Ok(self.entries.len() - 1)
    }

    /// The names, in the order in which they were added.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.tensor.name())
    }

    /// A copy of a parameter's values.
    pub fn get(&self, name: &str) -> Result<ArrayD<f32>> {
        converted(&self.entries[self.position(name)?].value, DType::F32)?.to_ndarray()
    }

    /// Replaces a parameter's values with those of an array of its shape, which are converted to its dtype.
    pub fn set<S: Data<Elem: Element>, D: Dimension>(&mut self, name: &str, array: &ArrayBase<S, D>) -> Result<()> {
        let position = self.position(name)?;
        let value = &mut self.entries[position].value;
        *value = replacement(name, value, &NdArray::from_ndarray(array)?)?;
        Ok(())
    }

    /// Keeps the steps that are made from now on from changing a parameter, or all of a layer: `fc1.bias`, or `fc1`.
    ///
    /// A frozen [`BatchNorm2d`](super::BatchNorm2d) normalizes by its running statistics in training too.
    pub fn freeze(&mut self, name: &str) -> Result<()> {
        self.edit(name, |entry| entry.is_frozen = true)
    }

    /// Makes a parameter, or all of a layer, this rank's own among those of a group, in the steps that are made from now on.
    ///
    /// A [data-parallel](super::TrainStep::data_parallel) step neither broadcasts nor averages it: its gradient is that of the
    /// sum of the ranks' losses. Its sizes may differ from rank to rank. All ranks must then call `save`, and the file holds each rank's.
    pub fn keep_local(&mut self, name: &str, group: &Group) -> Result<()> {
        ensure!(self.group.as_ref().is_none_or(|own| own == group), "other parameters are local in another group");
        self.edit(name, |entry| entry.is_local = true)?;
        self.group = Some(group.clone());
        Ok(())
    }

    fn edit(&mut self, name: &str, edit: impl FnMut(&mut Entry)) -> Result<()> {
        let covers = |own: &str| own.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        if !self.names().any(covers) {
            return Err(self.unknown(name));
        }
        self.entries.iter_mut().filter(|entry| covers(entry.tensor.name())).for_each(edit);
        Ok(())
    }

    /// A module for inference, with a copy of the present values. Batch normalization uses its running statistics.
    pub fn compile(
        &self,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    ) -> Result<Module> {
        let (inputs, outputs) = (owned(inputs), owned(outputs));
        self.check_owns(&inputs, &outputs)?;
        let off = self.device.zeros((), DType::Bool)?;
        let switches = self.statistics.iter().map(|statistics| (statistics.is_training.name(), &off));
        compile(inputs, outputs, &self.device)?.bind(self.named_values().chain(switches))
    }

    /// [`check_gradients`](crate::check_gradients) for `inputs` and then the parameters, with batch normalization as in training.
    pub fn check_gradients(
        &self,
        y: impl AsRef<Tensor>,
        inputs: impl IntoIterator<Item = (impl AsRef<Tensor>, impl AsRef<NdArray>)>,
    ) -> Result<crate::GradientCheck> {
        let (inputs, on): (Vec<_>, _) = (inputs.into_iter().collect(), self.device.upload(&ndarray::arr0(true))?);
        let given = inputs.iter().map(|(tensor, array)| (AsRef::<Tensor>::as_ref(tensor), AsRef::as_ref(array)));
        let own = self.entries.iter().map(|entry| (&entry.tensor, &entry.value));
        let switches = self.statistics.iter().map(|statistics| (&statistics.is_training, &on));
        crate::check_gradients(y, given.chain(own).chain(switches), &self.device)
    }

    /// Checks that no param of another model, which might share a name with one here, is needed for `outputs`.
    pub(super) fn check_owns(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
        let switches = self.statistics.iter().map(|statistics| &statistics.is_training);
        let own: rustc_hash::FxHashSet<_> = self.entries.iter().map(|entry| &entry.tensor).chain(switches).collect();
        let graph = tenweft_te::ir::Graph::new(inputs, outputs)?;
        graph.params.iter().find(|param| !own.contains(param)).map_or(Ok(()), |param| {
            let error = Error::invalid(format!("the outputs depend on {param}, which is not of these `Params`"));
            Err(error.help("make it with `Params::add`, or list it among the inputs"))
        })
    }

    pub(super) fn named_values(&self) -> impl Iterator<Item = (&str, &NdArray)> {
        self.entries.iter().map(|entry| (entry.tensor.name(), &entry.value))
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.names().position(|own| own == name).ok_or_else(|| self.unknown(name))
    }

    fn unknown(&self, name: &str) -> Error {
        Error::invalid(format!("there is no parameter named `{name}`")).suggest(name, self.names())
    }
}

/// `new`, with the dtype and on the device of `old`, whose shape it must have.
pub(super) fn replacement(name: &str, old: &NdArray, new: &NdArray) -> Result<NdArray> {
    ensure!(new.shape() == old.shape(), "`{name}` must have the shape {:?}, not {:?}", old.shape(), new.shape());
    converted(new, old.dtype())?.moved_to(old.location())
}

/// A copy on the host.
fn converted(array: &NdArray, dtype: DType) -> Result<NdArray> {
    let array = array.host()?;
    if array.dtype() == dtype {
        return array.try_clone().map(NdArray::from_host);
    }
    let mut copy = HostArray::zeros(array.shape(), dtype)?;
    (0..array.shape().iter().product()).for_each(|position| copy.set(position, array.get(position)));
    Ok(NdArray::from_host(copy))
}

impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.named_values()).finish()
    }
}
