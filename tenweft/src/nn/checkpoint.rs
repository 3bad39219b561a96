//! Saves and loads parameters and checkpoints.
//!
//! A state dict has one array for each parameter. A checkpoint is a state dict with further arrays:
//!
//! ```text
//! fc.weight                      a parameter
//! format_version                 the version of this format
//! optimizer.learning_rate
//! optimizer.step                 the number of steps so far
//! optimizer.fc.weight.exp_avg    an array of the optimizer's state for `fc.weight`
//! ```
//!
//! Version 2 adds these arrays, each only if the step has a use for it. A checkpoint without them is written as version 1.
//!
//! ```text
//! optimizer.random_state           the first seed that is still unused
//! optimizer.group_learning_rates   the learning rate of each parameter group
//! optimizer.accumulated_batches    the number of batches since the last update, if there are any
//! optimizer.fc.weight.grad         the sum of those batches' gradients for `fc.weight`
//! ```
//!
//! A local parameter and its state are stored once for each rank, as `rank0/NAME`, `rank1/NAME` and so on. A split
//! parameter and its state are stored whole.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use ndarray::{arr0, arr1};
use tenweft_abi::{bail, count, ensure};
use tenweft_runtime::files;

use super::placement::{Placement, converted};
use super::state::{Role, STEP_COUNT, StateArray};
use super::{Params, TrainStep};
use crate::dist::Group;
use crate::prelude::*;

/// The latest version. Every later release must still read each earlier version.
const VERSION: i64 = 2;
const VERSION_NAME: &str = "format_version";
const STATE_PREFIX: &str = "optimizer.";
const RATE_NAME: &str = "optimizer.learning_rate";
const GROUP_RATES_NAME: &str = "optimizer.group_learning_rates";
const RANDOM_STATE_NAME: &str = "optimizer.random_state";
const ACCUMULATED_BATCHES_NAME: &str = "optimizer.accumulated_batches";

/// Whether a checkpoint may use this name for something other than a parameter.
pub(super) fn is_reserved(name: &str) -> bool {
    name == VERSION_NAME || name.starts_with(STATE_PREFIX) || LocalName::parse(name).is_some()
}

/// The parts of a name such as `rank1/fc.weight`.
struct LocalName<'a> {
    rank: usize,
    plain_name: &'a str,
}

impl<'a> LocalName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (rank, plain_name) = name.strip_prefix("rank")?.split_once('/')?;
        Some(Self { rank: rank.parse().ok()?, plain_name })
    }
}

/// The parameter that an array belongs to. That is `fc.weight` for both `fc.weight` and `optimizer.fc.weight.exp_avg`.
fn param_name_of(array_name: &str) -> &str {
    if let Some(state_name) = array_name.strip_prefix(STATE_PREFIX)
        && let Some((param_name, _)) = state_name.rsplit_once('.')
    {
        return param_name;
    }
    array_name
}

/// An array that is to be written.
struct Saved<'a> {
    name: String,
    array: &'a NdArray,
    placement: Placement,
}

impl<'a> Saved<'a> {
    fn shared(name: &str, array: &'a NdArray) -> Self {
        Self { name: name.to_owned(), array, placement: Placement::Shared }
    }
}

fn name_in_file(array: &StateArray) -> String {
    format!("{STATE_PREFIX}{}", array.name)
}

impl Params {
    /// Writes a state dict, with PyTorch's names and layouts, to a `.safetensors` file. A failure leaves the file as it
    /// was.
    ///
    /// If any parameter is [local](Self::keep_local) or [split](super::StepOptions::sharded), all ranks must call `save`,
    /// and the first rank writes the file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(path.as_ref(), self.state_dict(), self.group.as_ref())
    }

    /// Reads the values from a state dict or a checkpoint, which must have the same names and shapes as the parameters.
    /// A failure changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let values = Contents::read(path.as_ref(), self, |contents| contents.take_params(self))?;
        self.replace_all(values);
        Ok(())
    }

    fn state_dict(&self) -> Vec<Saved<'_>> {
        let mut arrays = Vec::new();
        for entry in &self.entries {
            arrays.push(Saved {
                name: entry.tensor.name().to_owned(),
                array: &entry.value,
                placement: entry.placement,
            });
        }
        arrays
    }

    /// Whether a file may hold this array once for each rank: the array is a local parameter, is part of the state for a
    /// local parameter, or is the random state.
    fn may_be_local(&self, array_name: &str) -> bool {
        let param_name = param_name_of(array_name);
        array_name == RANDOM_STATE_NAME
            || self.entries.iter().any(|entry| entry.placement == Placement::Local && entry.tensor.name() == param_name)
    }

    /// Writes a file. With a group, the first rank writes the shared arrays, all of each split array, and every rank's
    /// local arrays.
    fn write(&self, path: &Path, arrays: Vec<Saved<'_>>, group: Option<&Group>) -> Result<()> {
        let Some(group) = group else {
            return self.device.save(path, arrays.into_iter().map(|saved| (saved.name, saved.array)));
        };
        let mut to_write = Vec::new();
        let mut gathered = Vec::new();
        for Saved { name, array, placement } in arrays {
            if placement == Placement::Local {
                let on_host = group.agree(&format!("saving `{name}`"), array.host())?;
                for (rank, rank_array) in group.gather_on_first(&on_host)?.into_iter().enumerate() {
                    gathered.push((format!("rank{rank}/{name}"), NdArray::from_host(rank_array)));
                }
                continue;
            }
            let whole = self.gathered(&name, array, placement)?;
            if group.rank() == 0 {
                match whole {
                    Some(whole) => gathered.push((name, whole)),
                    None => to_write.push((name, array)),
                }
            }
        }
        for (name, array) in &gathered {
            to_write.push((name.clone(), array));
        }
        let outcome = if group.rank() == 0 { self.device.save(path, to_write) } else { Ok(()) };
        group.agree("writing a file", outcome)
    }

    /// Keeps a file's shared arrays, and this rank's local arrays under their plain names.
    fn arrays_of_this_rank(&self, arrays: BTreeMap<String, NdArray>) -> Result<BTreeMap<String, NdArray>> {
        self.check_local_arrays(&arrays)?;
        let rank = self.group.as_ref().map_or(0, Group::rank);
        let mut kept = BTreeMap::new();
        for (name, array) in arrays {
            let plain_name = match LocalName::parse(&name) {
                Some(local) if local.rank == rank => local.plain_name,
                Some(_) => continue,
                None => &name,
            };
            kept.insert(plain_name.to_owned(), array);
        }
        Ok(kept)
    }

    /// Checks that a file's local arrays are local here too, and come from as many ranks as the group has.
    fn check_local_arrays(&self, arrays: &BTreeMap<String, NdArray>) -> Result<()> {
        let help = "call `Params::keep_local` with a group of as many ranks, or pick from the file with `Device::load`";
        let local_names: Vec<LocalName<'_>> = arrays.keys().filter_map(|name| LocalName::parse(name)).collect();
        for LocalName { plain_name, .. } in &local_names {
            if !self.may_be_local(plain_name) {
                let message = format!("it has a `{plain_name}` for each rank, and here that is not local");
                return Err(Error::invalid(message).help(help));
            }
        }
        let group_size = self.group.as_ref().map_or(1, Group::size);
        if let Some(last_rank) = local_names.iter().map(|local| local.rank).max()
            && last_rank != group_size - 1
        {
            let ranks = count(group_size, "rank");
            let message = format!("it has the local parameters of ranks 0 to {last_rank}, and the group has {ranks}");
            return Err(Error::invalid(message).help(help));
        }
        Ok(())
    }

    fn replace_all(&mut self, values: Vec<NdArray>) {
        for (entry, value) in self.entries.iter_mut().zip(values) {
            entry.value = value;
        }
    }
}

impl TrainStep {
    /// Writes a checkpoint: the parameters, the optimizer's state, the learning rates, the random state, and any
    /// gradients that have accumulated. The file is replaced atomically.
    ///
    /// If the step is data-parallel or sharded, or has local parameters, all ranks must call `save`. The first rank
    /// writes the file, and all ranks return once the file is written.
    pub fn save(&self, params: &Params, path: impl AsRef<Path>) -> Result<()> {
        let is_accumulating =
            self.agree("a checkpoint", self.known_params.check(params).and(self.is_accumulating()))?;
        let rate = NdArray::from_ndarray(&arr0(self.learning_rate()))?;
        let group_rates = NdArray::from_ndarray(&arr1(&self.learning_rates()[1..]))?;
        let mut arrays = params.state_dict();
        arrays.push(Saved::shared(RATE_NAME, &rate));
        let mut needs_version_2 = self.learning_rates().len() > 1;
        if needs_version_2 {
            arrays.push(Saved::shared(GROUP_RATES_NAME, &group_rates));
        }
        for array in &self.updater.state {
            if array.role != Role::Accumulation || is_accumulating {
                arrays.push(Saved { name: name_in_file(array), array: &array.value, placement: array.placement });
                needs_version_2 |= array.role != Role::Optimizer;
            }
        }
        let version = NdArray::from_ndarray(&arr0(if needs_version_2 { 2_i64 } else { 1 }))?;
        arrays.push(Saved::shared(VERSION_NAME, &version));
        params.write(path.as_ref(), arrays, self.group.as_ref())
    }

    /// Whether any batch has run since the last update.
    fn is_accumulating(&self) -> Result<bool> {
        match self.updater.state.iter().find(|array| name_in_file(array) == ACCUMULATED_BATCHES_NAME) {
            Some(batches) => Ok(batches.value.item::<i64>()? > 0),
            None => Ok(false),
        }
    }

    /// Resumes from a checkpoint. If the file is a plain state dict, the optimizer starts afresh. A failure changes
    /// nothing.
    ///
    /// All ranks that would call [`Self::save`] must call `load`, and each rank reads the file. If any rank fails, all
    /// ranks fail.
    pub fn load(&mut self, params: &mut Params, path: impl AsRef<Path>) -> Result<()> {
        let outcome = self.read_checkpoint(params, path.as_ref());
        // The ranks of a joint step must stay copies of each other, so they compare what they have read.
        let mut hasher = DefaultHasher::new();
        if self.is_joint
            && let Ok(checkpoint) = &outcome
        {
            checkpoint.hash_shared_values(params, &mut hasher)?;
        }
        let checkpoint = self.agree(&format!("loading values whose hash is {:x}", hasher.finish()), outcome)?;

        self.set_learning_rates(&checkpoint.optimizer.learning_rates)?;
        params.replace_all(checkpoint.param_values);
        for (array, value) in self.updater.state.iter_mut().zip(checkpoint.optimizer.state) {
            array.value = value;
        }
        Ok(())
    }

    fn read_checkpoint(&self, params: &Params, path: &Path) -> Result<Checkpoint> {
        self.known_params.check(params)?;
        Contents::read(path, params, |contents| {
            let param_values = contents.take_params(params)?;
            let optimizer = contents.take_optimizer(params, self)?;
            Ok(Checkpoint { param_values, optimizer })
        })
    }

    /// The value that an array of the state had before the first step.
    fn initial_value(&self, array: &StateArray) -> Result<NdArray> {
        array.role.initial_value(array.value.shape(), array.value.dtype(), array.value.location(), self.first_seed)
    }

    /// Gives `outcome`. If the step has a group, a failure on one rank is an error on all ranks.
    fn agree<T>(&self, what: &str, outcome: Result<T>) -> Result<T> {
        match &self.group {
            Some(group) => group.agree(what, outcome),
            None => outcome,
        }
    }
}

/// The values of a file, checked and on the device, before they replace the present values.
struct Checkpoint {
    /// The values are in the order of the `Params`.
    param_values: Vec<NdArray>,
    optimizer: OptimizerValues,
}

struct OptimizerValues {
    /// The arrays are in the order of the step's state.
    state: Vec<NdArray>,
    learning_rates: Vec<f64>,
}

impl Checkpoint {
    /// Hashes the shared parameters, and the number of steps.
    fn hash_shared_values(&self, params: &Params, hasher: &mut DefaultHasher) -> Result<()> {
        for (value, entry) in self.param_values.iter().zip(&params.entries) {
            if entry.placement == Placement::Shared {
                hasher.write(value.host()?.bytes());
            }
        }
        hasher.write(self.optimizer.state[STEP_COUNT].host()?.bytes());
        Ok(())
    }
}

/// The arrays of a file that are not yet taken.
struct Contents {
    arrays: BTreeMap<String, NdArray>,
    /// A checkpoint has a format version, and a plain state dict does not.
    is_checkpoint: bool,
}

impl Contents {
    /// Reads a file, and calls `take` on this rank's arrays. An error about the arrays starts with the path.
    fn read<T>(path: &Path, params: &Params, take: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut arrays = BTreeMap::new();
        for (name, stored) in files::open(path)? {
            arrays.insert(name, stored?.load()?);
        }
        let with_path = |error: Error| error.context(path.display());
        let mut contents = Self::new(arrays, params).map_err(with_path)?;
        take(&mut contents).map_err(with_path)
    }

    fn new(arrays: BTreeMap<String, NdArray>, params: &Params) -> Result<Self> {
        let mut arrays = params.arrays_of_this_rank(arrays)?;
        let Some(version) = arrays.remove(VERSION_NAME) else { return Ok(Self { arrays, is_checkpoint: false }) };
        let version = version.item::<i64>().map_err(|error| error.context(format!("`{VERSION_NAME}`")))?;
        ensure!(
            (1..=VERSION).contains(&version),
            "the checkpoint has format version {version}, and this release reads 1 to {VERSION}"
        );
        Ok(Self { arrays, is_checkpoint: true })
    }

    fn take(&mut self, name: &str) -> Result<NdArray> {
        self.arrays.remove(name).ok_or_else(|| {
            Error::invalid(format!("there is no array `{name}`")).suggest(name, self.arrays.keys().map(String::as_str))
        })
    }

    /// Takes the numbers of an array, which must have this shape.
    fn take_numbers(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f64>> {
        let array = self.take(name)?;
        ensure!(array.shape() == shape, "`{name}` must have the shape {shape:?}, not {:?}", array.shape());
        converted(&array, DType::F64)?.to_vec()
    }

    /// Takes each parameter's value. Only a checkpoint's further arrays may be left over.
    fn take_params(&mut self, params: &Params) -> Result<Vec<NdArray>> {
        let mut values = Vec::new();
        for entry in &params.entries {
            let name = entry.tensor.name();
            values.push(params.replacement(name, &entry.value, entry.placement, &self.take(name)?)?);
        }
        for name in self.arrays.keys() {
            if !self.is_checkpoint || !is_reserved(name) {
                let error = Error::invalid(format!("`{name}` is not among the parameters"));
                return Err(error.help("to load a part of a file, use `Device::load` and `Params::set`"));
            }
        }
        Ok(values)
    }

    /// Takes the optimizer's values, or makes fresh values for a plain state dict. The parameters must have been taken.
    fn take_optimizer(&mut self, params: &Params, step: &TrainStep) -> Result<OptimizerValues> {
        if !self.is_checkpoint {
            let state = step.updater.state.iter().map(|array| step.initial_value(array)).collect::<Result<_>>()?;
            return Ok(OptimizerValues { state, learning_rates: step.learning_rates().to_vec() });
        }
        let help = "resume with the same optimizer, options and frozen parameters, or take the weights alone with \
                    `Params::load`";
        let optimizer = self.take_stored_optimizer(params, step).map_err(|error| error.help(help))?;
        for (array, value) in step.updater.state.iter().zip(&optimizer.state) {
            let is_count = array.role != Role::Random && value.dtype() == DType::I64;
            if is_count {
                let number = value.item::<i64>()?;
                ensure!(number >= 0, "`{}` is a count, and cannot be {number}", name_in_file(array));
            }
        }
        step.rates.check(&optimizer.learning_rates)?;
        Ok(optimizer)
    }

    /// Takes the step's state and the learning rates. What version 2 added starts afresh if the file lacks it.
    fn take_stored_optimizer(&mut self, params: &Params, step: &TrainStep) -> Result<OptimizerValues> {
        let has_accumulated = self.arrays.contains_key(ACCUMULATED_BATCHES_NAME);
        let mut state = Vec::new();
        for array in &step.updater.state {
            let name = name_in_file(array);
            let is_stored = match array.role {
                Role::Optimizer => true,
                Role::Accumulation => has_accumulated,
                Role::Random => self.arrays.contains_key(&name),
            };
            state.push(if is_stored {
                params.replacement(&name, &array.value, array.placement, &self.take(&name)?)?
            } else {
                step.initial_value(array)?
            });
        }
        let mut learning_rates = step.rates.in_proportion_to(self.take_numbers(RATE_NAME, &[])?[0]);
        if self.arrays.contains_key(GROUP_RATES_NAME) {
            let group_rates = self.take_numbers(GROUP_RATES_NAME, &[learning_rates.len() - 1])?;
            learning_rates[1..].copy_from_slice(&group_rates);
        }
        // A run may go on without dropout, so the random state alone may be left over.
        if let Some(name) = self.arrays.keys().find(|name| *name != RANDOM_STATE_NAME) {
            bail!("`{name}` is not a part of this step's state");
        }
        Ok(OptimizerValues { state, learning_rates })
    }
}
