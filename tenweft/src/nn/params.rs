//! A model's named parameters, and their values on a device.

use std::fmt;

use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use rand::{RngExt, SeedableRng};
use rustc_hash::FxHashSet;
use tenweft_abi::{HostArray, bail, ensure};
use tenweft_te::IntoShape;
use tenweft_te::ir::Graph;
use tenweft_te::ir::owned;

use super::checkpoint;
use super::init::{Generator, Init};
use super::layers::Statistics;
use super::mode::Mode;
use super::placement::{Placement, converted};
use super::updates::needed_for;
use crate::Element;
use crate::dist::{Group, Splits};
use crate::prelude::*;

/// A model's `f32` parameters and running statistics, by name, with their values on one device.
pub struct Params {
    pub(super) device: Device,
    /// Entries are only ever appended, so a step can refer to an entry by its position.
    pub(super) entries: Vec<Entry>,
    /// The running statistics of each batch normalization.
    pub(super) statistics: Vec<Statistics>,
    /// The ranks over which any parameter is local or split.
    pub(super) group: Option<Group>,
    pub(super) mode: Mode,
    /// The value of the first seed in inference.
    pub(super) first_fixed_seed: i64,
    /// Draws the first seed of each training step. It is separate, so that making a step changes no initial values.
    pub(super) seed_generator: Generator,
    /// Draws the initial values.
    generator: Generator,
}

/// A parameter or a buffer: the tensor that stands for it in graphs, and its present value.
pub(super) struct Entry {
    pub tensor: Tensor,
    /// Of a split parameter, this is only the rank's part.
    pub value: NdArray,
    /// A buffer is saved with the parameters, but an optimizer does not change it.
    pub is_buffer: bool,
    pub is_frozen: bool,
    pub placement: Placement,
}

impl Entry {
    fn new(tensor: Tensor, value: HostArray) -> Self {
        Self {
            tensor,
            value: NdArray::from_host(value),
            is_buffer: false,
            is_frozen: false,
            placement: Placement::Shared,
        }
    }
}

impl Params {
    /// Makes an empty set of parameters. Initial values depend only on `seed` and on the order in which the parameters
    /// are added. The seed also decides the random numbers of training, such as those of dropout.
    pub fn new(device: &Device, seed: u64) -> Self {
        let mut seed_generator = Generator::seed_from_u64(!seed);
        Self {
            device: device.clone(),
            entries: Vec::new(),
            statistics: Vec::new(),
            group: None,
            mode: Mode::new(),
            first_fixed_seed: seed_generator.random(),
            seed_generator,
            generator: Generator::seed_from_u64(seed),
        }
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

    /// The tensor that stands for a parameter in a graph, for tying weights or adding a penalty to the loss.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        Ok(self.tensor_at(self.position(name)?).clone())
    }

    /// Gives a copy of a parameter's values. A [split](super::StepOptions::sharded) parameter is gathered, so all ranks
    /// must ask for it.
    pub fn get(&self, name: &str) -> Result<ArrayD<f32>> {
        let entry = &self.entries[self.position(name)?];
        let gathered = self.gathered(name, &entry.value, entry.placement)?;
        NdArray::from_host(converted(gathered.as_ref().unwrap_or(&entry.value), DType::F32)?).to_ndarray()
    }

    /// Replaces a parameter's values. The array must have the parameter's shape, and is converted to the parameter's
    /// dtype. Of a split parameter, this rank keeps its part.
    pub fn set<S: Data<Elem: Element>, D: Dimension>(&mut self, name: &str, array: &ArrayBase<S, D>) -> Result<()> {
        let position = self.position(name)?;
        let entry = &self.entries[position];
        let value = self.replacement(name, &entry.value, entry.placement, &NdArray::from_ndarray(array)?)?;
        self.entries[position].value = value;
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
        ensure!(self.splits().is_none(), "no parameter can be local, since a sharded step has split some");
        ensure!(
            self.group.as_ref().is_none_or(|earlier| earlier == group),
            "other parameters are local in another group"
        );
        for position in self.positions_under(name)? {
            self.entries[position].placement = Placement::Local;
        }
        self.group = Some(group.clone());
        Ok(())
    }

    /// The position of the parameter `name`, or the positions of all parameters of the layer `name`.
    pub(super) fn positions_under(&self, name: &str) -> Result<Vec<usize>> {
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

    /// Compiles a module for inference, with a copy of the parameters' present values. Dropout does nothing, and batch
    /// normalization uses its running statistics. An [`EvalStep`](super::EvalStep) follows the values as they change.
    ///
    /// If any parameter is split, all ranks must call `compile`, and each gets a module with the whole model.
    pub fn compile(
        &self,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    ) -> Result<Module> {
        let inputs = owned(inputs);
        let outputs = owned(outputs);
        self.check_owns(&inputs, &outputs)?;
        let module = compile(&inputs, self.for_inference(&inputs, &outputs)?, &self.device)?;
        let gathered = self.gather_all()?;
        module.bind(self.whole_values(&gathered).map(|(tensor, value)| (tensor.name(), value)))
    }

    /// Calls [`check_gradients`](crate::check_gradients) for `inputs` and then the parameters. The layers work as in
    /// training, with the same random numbers throughout.
    pub fn check_gradients(
        &self,
        y: impl AsRef<Tensor>,
        inputs: impl IntoIterator<Item = (impl AsRef<Tensor>, impl AsRef<NdArray>)>,
    ) -> Result<crate::GradientCheck> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let gathered = self.gather_all()?;
        let training = self.device.upload(&ndarray::arr0(true))?;
        let mut seeds = Vec::new();
        for (seed, value) in self.fixed_seeds(&owned([&y])) {
            seeds.push((seed, self.device.upload(&ndarray::arr0(value))?));
        }
        let mut values: Vec<(&Tensor, &NdArray)> = Vec::new();
        for (tensor, array) in &inputs {
            values.push((tensor.as_ref(), array.as_ref()));
        }
        values.extend(self.whole_values(&gathered));
        values.extend(self.switches().map(|switch| (switch, &training)));
        values.extend(seeds.iter().map(|(seed, value)| (seed, value)));
        crate::check_gradients(y, values, &self.device)
    }

    /// Each parameter with all of its values, given what [`Self::gather_all`] gave.
    fn whole_values<'a>(&'a self, gathered: &'a [Option<NdArray>]) -> impl Iterator<Item = (&'a Tensor, &'a NdArray)> {
        self.entries.iter().zip(gathered).map(|(entry, whole)| (&entry.tensor, whole.as_ref().unwrap_or(&entry.value)))
    }

    /// Checks that `outputs` need no param of another model. Such a param might share its name with a parameter here.
    pub(super) fn check_owns(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
        let seeds = self.mode.seeds();
        let mut known: FxHashSet<&Tensor> = self.entries.iter().map(|entry| &entry.tensor).collect();
        known.extend(self.switches().chain(seeds.iter()));
        for param in &Graph::new(inputs, outputs)?.params {
            if known.contains(param) {
                continue;
            }
            let may_be_part = known.iter().any(|whole| whole.name() == param.name() && whole.shape() != param.shape());
            let help = if may_be_part {
                "to train what `shard` split, use `StepOptions::sharded` with the outputs that were given to `shard`"
            } else {
                "make it with `Params::add`, or list it among the inputs"
            };
            let error = Error::invalid(format!("the outputs depend on {param}, which is not of these `Params`"));
            return Err(error.help(help));
        }
        Ok(())
    }

    /// The positions of the parameters that `results` depend on.
    pub(super) fn positions_needed_for(&self, results: &[Tensor]) -> Vec<usize> {
        let needed = needed_for(results);
        (0..self.entries.len()).filter(|&position| needed.contains(self.tensor_at(position))).collect()
    }

    /// The parameters that are split, if there are any.
    pub(super) fn splits(&self) -> Option<Splits> {
        let mut axes = Vec::new();
        for entry in &self.entries {
            if let Placement::Split(axis) = entry.placement {
                axes.push((entry.tensor.clone(), axis));
            }
        }
        if axes.is_empty() { None } else { Some(Splits { group: self.group.clone()?, axes }) }
    }

    pub(super) fn tensor_at(&self, position: usize) -> &Tensor {
        &self.entries[position].tensor
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.names().position(|known| known == name).ok_or_else(|| self.unknown(name))
    }

    fn unknown(&self, name: &str) -> Error {
        Error::invalid(format!("there is no parameter named `{name}`")).suggest(name, self.names())
    }
}

impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.entries.iter().map(|entry| (entry.tensor.name(), &entry.value))).finish()
    }
}

/// The parameters as they were when a step was compiled.
#[derive(Clone)]
pub(super) struct KnownParams(Vec<KnownParam>);

#[derive(Clone)]
struct KnownParam {
    tensor: Tensor,
    is_frozen: bool,
    placement: Placement,
}

impl KnownParams {
    pub fn of(params: &Params) -> Self {
        let mut known = Vec::new();
        for Entry { tensor, is_frozen, placement, .. } in &params.entries {
            known.push(KnownParam { tensor: tensor.clone(), is_frozen: *is_frozen, placement: *placement });
        }
        Self(known)
    }

    /// Checks that `params` are the same parameters, and are split in the same way.
    pub fn check_values_fit(&self, params: &Params) -> Result<()> {
        for (position, known) in self.0.iter().enumerate() {
            let entry = match params.entries.get(position) {
                Some(entry) if entry.tensor == known.tensor => entry,
                _ => bail!("the step was made for other `Params`"),
            };
            match (known.placement, entry.placement) {
                (before, now) if before == now => {}
                (_, Placement::Split(_)) => return Err(known.outdated("split")),
                (Placement::Split(_), _) => return Err(known.outdated("made whole")),
                _ => {}
            }
        }
        Ok(())
    }

    /// Like [`Self::check_values_fit`], and also checks what decides how each parameter is trained.
    pub fn check(&self, params: &Params) -> Result<()> {
        self.check_values_fit(params)?;
        for (known, entry) in self.0.iter().zip(&params.entries) {
            if entry.is_frozen != known.is_frozen {
                return Err(known.outdated("frozen"));
            }
            if entry.placement != known.placement {
                return Err(known.outdated("kept local"));
            }
        }
        Ok(())
    }
}

impl KnownParam {
    fn outdated(&self, change: &str) -> Error {
        Error::invalid(format!("{} was {change} after the step was made", self.tensor)).help("make a new step")
    }
}
