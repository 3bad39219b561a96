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
//! A local parameter and its state are stored once for each rank, as `rank0/NAME`, `rank1/NAME` and so on.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use ndarray::arr0;
use tenweft_abi::{bail, count, ensure};
use tenweft_runtime::{Location, files};

use super::optimizer::check_amount;
use super::params::replacement;
use super::step::STEP_COUNT;
use super::{Params, TrainStep};
use crate::dist::Group;
use crate::prelude::*;

/// The version that this release writes. Every later release must still read each earlier version.
const VERSION: i64 = 1;
const VERSION_NAME: &str = "format_version";
const STATE_PREFIX: &str = "optimizer.";
const RATE_NAME: &str = "optimizer.learning_rate";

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

impl Params {
    /// Writes a state dict, with PyTorch's names and layouts, to a `.safetensors` file. A failure leaves the file as it
    /// was.
    ///
    /// If any parameter is [local](Self::keep_local), all ranks must call `save`, and the first rank writes the file.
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

    fn state_dict(&self) -> Vec<(String, &NdArray)> {
        self.named_values().map(|(name, array)| (name.to_owned(), array)).collect()
    }

    /// Whether an array of a file is a local parameter, or is part of the optimizer's state for a local parameter.
    fn is_local(&self, array_name: &str) -> bool {
        let param_name = param_name_of(array_name);
        self.entries.iter().any(|entry| entry.is_local && entry.tensor.name() == param_name)
    }

    /// Writes a file. With a group, the first rank writes the shared arrays and every rank's local arrays.
    fn write(&self, path: &Path, arrays: Vec<(String, &NdArray)>, group: Option<&Group>) -> Result<()> {
        let Some(group) = group else { return self.device.save(path, arrays) };
        let mut to_write = Vec::new();
        let mut gathered = Vec::new();
        for (name, array) in arrays {
            if !self.is_local(&name) {
                to_write.push((name, array));
                continue;
            }
            let on_host = group.agree(&format!("saving `{name}`"), array.host())?;
            for (rank, rank_array) in group.gather_on_first(&on_host)?.into_iter().enumerate() {
                gathered.push((format!("rank{rank}/{name}"), NdArray::from_host(rank_array)));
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
            if !self.is_local(plain_name) {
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
    /// Writes a checkpoint: the parameters, the optimizer's state and the learning rate. The file is replaced
    /// atomically.
    ///
    /// If the step is data-parallel or has local parameters, all ranks must call `save`. The first rank writes the
    /// file, and all ranks return once the file is written.
    pub fn save(&self, params: &Params, path: impl AsRef<Path>) -> Result<()> {
        self.agree("a checkpoint", self.check_params(params))?;
        let version = NdArray::from_ndarray(&arr0(VERSION))?;
        let rate = NdArray::from_ndarray(&arr0(self.learning_rate))?;
        let mut arrays = params.state_dict();
        arrays.push((VERSION_NAME.to_owned(), &version));
        arrays.push((RATE_NAME.to_owned(), &rate));
        arrays.extend(self.named_state());
        params.write(path.as_ref(), arrays, self.group.as_ref())
    }

    /// Resumes from a checkpoint. If the file is a plain state dict, the optimizer starts afresh. A failure changes
    /// nothing.
    ///
    /// All ranks that would call [`Self::save`] must call `load`, and each rank reads the file. If any rank fails, all
    /// ranks fail.
    pub fn load(&mut self, params: &mut Params, path: impl AsRef<Path>) -> Result<()> {
        let outcome = self.read_checkpoint(params, path.as_ref());
        // The ranks of a data-parallel step must stay copies of each other, so they compare what they have read.
        let mut hasher = DefaultHasher::new();
        if self.is_data_parallel
            && let Ok(checkpoint) = &outcome
        {
            checkpoint.hash_shared_values(params, &mut hasher)?;
        }
        let checkpoint = self.agree(&format!("loading values whose hash is {:x}", hasher.finish()), outcome)?;

        self.set_learning_rate(checkpoint.optimizer.learning_rate)?;
        params.replace_all(checkpoint.param_values);
        for (array, value) in self.state.iter_mut().zip(checkpoint.optimizer.state) {
            array.value = value;
        }
        Ok(())
    }

    fn read_checkpoint(&self, params: &Params, path: &Path) -> Result<Checkpoint> {
        self.check_params(params)?;
        Contents::read(path, params, |contents| {
            let param_values = contents.take_params(params)?;
            let optimizer = contents.take_optimizer(self)?;
            Ok(Checkpoint { param_values, optimizer })
        })
    }

    /// The optimizer's arrays, under the names that they have in a file.
    fn named_state(&self) -> impl Iterator<Item = (String, &NdArray)> {
        self.state.iter().map(|array| (format!("{STATE_PREFIX}{}", array.name), &array.value))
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
    /// The arrays are in the order of [`TrainStep::state`].
    state: Vec<NdArray>,
    learning_rate: f64,
}

impl Checkpoint {
    /// Hashes the parameters that are not local, and the number of steps.
    fn hash_shared_values(&self, params: &Params, hasher: &mut DefaultHasher) -> Result<()> {
        for (value, entry) in self.param_values.iter().zip(&params.entries) {
            if !entry.is_local {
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
        ensure!(version == VERSION, "the checkpoint has format version {version}, and this release reads {VERSION}");
        Ok(Self { arrays, is_checkpoint: true })
    }

    /// Takes the array `name`, which must have the shape of `old`. The result has the dtype and the device of `old`.
    fn take(&mut self, name: &str, old: &NdArray) -> Result<NdArray> {
        let Some(new) = self.arrays.remove(name) else {
            let error = Error::invalid(format!("there is no array `{name}`"));
            return Err(error.suggest(name, self.arrays.keys().map(String::as_str)));
        };
        replacement(name, old, &new)
    }

    /// Takes each parameter's value. Only a checkpoint's further arrays may be left over.
    fn take_params(&mut self, params: &Params) -> Result<Vec<NdArray>> {
        let mut values = Vec::new();
        for (name, old) in params.named_values() {
            values.push(self.take(name, old)?);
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
    fn take_optimizer(&mut self, step: &TrainStep) -> Result<OptimizerValues> {
        if !self.is_checkpoint {
            let mut state = Vec::new();
            for array in &step.state {
                state.push(NdArray::zeros(array.value.shape(), array.value.dtype(), array.value.location())?);
            }
            return Ok(OptimizerValues { state, learning_rate: step.learning_rate });
        }
        let help =
            "resume with the same optimizer and frozen parameters, or take the weights alone with `Params::load`";
        let optimizer = self.take_stored_optimizer(step).map_err(|error| error.help(help))?;
        let steps = optimizer.state[STEP_COUNT].item::<i64>()?;
        ensure!(steps >= 0, "the number of steps is {steps}");
        check_amount("learning rate", optimizer.learning_rate)?;
        Ok(optimizer)
    }

    /// Takes the step's state and the learning rate. No array may be left over.
    fn take_stored_optimizer(&mut self, step: &TrainStep) -> Result<OptimizerValues> {
        let mut state = Vec::new();
        for (name, old) in step.named_state() {
            state.push(self.take(&name, old)?);
        }
        let one_float = NdArray::zeros(&[], DType::F64, Location::Host)?;
        let learning_rate = self.take(RATE_NAME, &one_float)?.item()?;
        if let Some(name) = self.arrays.keys().next() {
            bail!("`{name}` is not a part of this step's state");
        }
        Ok(OptimizerValues { state, learning_rate })
    }
}
