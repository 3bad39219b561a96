//! Saving and loading. A checkpoint is a state dict with further arrays: its version, and the optimizer's state.
//!
//! The arrays of a parameter that is local are there for each rank, as `rank0/NAME` and so on.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use ndarray::arr0;
use tenweft_abi::{count, ensure};
use tenweft_runtime::{Location, files};

use super::optimizer::check_amount;
use super::params::replacement;
use super::{Params, TrainStep};
use crate::dist::Group;
use crate::prelude::*;

/// What is written. Every later release must still read each earlier version.
const VERSION: i64 = 1;
const VERSION_NAME: &str = "format_version";
const STATE_PREFIX: &str = "optimizer.";
const RATE_NAME: &str = "optimizer.learning_rate";

/// Whether a checkpoint may use this name for something other than a parameter.
pub(super) fn reserves(name: &str) -> bool {
    name == VERSION_NAME || name.starts_with(STATE_PREFIX) || owner(name).is_some()
}

/// The rank that a local array is of, and its plain name.
fn owner(name: &str) -> Option<(usize, &str)> {
    let (rank, plain) = name.strip_prefix("rank")?.split_once('/')?;
    Some((rank.parse().ok()?, plain))
}

impl Params {
    /// Writes a state dict, with PyTorch's names and layouts, to a `.safetensors` file. A failure leaves the file as it was.
    ///
    /// If any are [local](Self::keep_local), all ranks must call it, and the first writes the file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(
            path.as_ref(),
            self.named_values().map(|(name, array)| (name.to_owned(), array)),
            self.group.as_ref(),
        )
    }

    /// Reads the values from a state dict or a checkpoint, which must have the same names and shapes. A failure changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let values = Contents::read(path.as_ref(), self, |contents| contents.take_params(self))?;
        self.replace_all(values);
        Ok(())
    }

    /// Whether an array of a file is a local parameter, or the state for one.
    fn is_local(&self, name: &str) -> bool {
        let of_state = name.strip_prefix(STATE_PREFIX).and_then(|rest| Some(rest.rsplit_once('.')?.0));
        self.entries.iter().any(|entry| entry.is_local && entry.tensor.name() == of_state.unwrap_or(name))
    }

    /// With a group, its first rank writes the shared arrays, and every rank's local ones.
    fn write<'a>(
        &self,
        path: &Path,
        arrays: impl Iterator<Item = (String, &'a NdArray)>,
        group: Option<&Group>,
    ) -> Result<()> {
        let Some(group) = group else { return self.device.save(path, arrays) };
        let (local, shared): (Vec<_>, Vec<_>) = arrays.partition(|(name, _)| self.is_local(name));
        let mut parts = Vec::new();
        for (name, array) in local {
            let own = group.agree(&format!("saving `{name}`"), array.host())?;
            let each = group.collect(&own)?.into_iter().enumerate();
            parts.extend(each.map(|(rank, part)| (format!("rank{rank}/{name}"), NdArray::from_host(part))));
        }
        let arrays = shared.into_iter().chain(parts.iter().map(|(name, part)| (name.clone(), part)));
        group.agree("writing a file", if group.rank() == 0 { self.device.save(path, arrays) } else { Ok(()) })
    }

    /// Of a file's arrays: the shared ones, and this rank's local ones under their plain names.
    fn own_arrays(&self, arrays: BTreeMap<String, NdArray>) -> Result<BTreeMap<String, NdArray>> {
        let (rank, size) = self.group.as_ref().map_or((0, 1), |group| (group.rank(), group.size()));
        let owners = || arrays.keys().filter_map(|name| owner(name));
        let help = "call `Params::keep_local` with a group of as many ranks, or pick from the file with `Device::load`";
        if let Some((_, name)) = owners().find(|(_, name)| !self.is_local(name)) {
            return Err(
                Error::invalid(format!("it has a `{name}` for each rank, and here that is not local")).help(help)
            );
        }
        if let Some(last) = owners().map(|(rank, _)| rank).max().filter(|&last| last != size - 1) {
            let message =
                format!("it has the local parameters of ranks 0 to {last}, and the group has {}", count(size, "rank"));
            return Err(Error::invalid(message).help(help));
        }
        let own = |(name, array): (String, _)| match owner(&name) {
            Some((own, plain)) => (own == rank).then(|| (plain.to_owned(), array)),
            None => Some((name, array)),
        };
        Ok(arrays.into_iter().filter_map(own).collect())
    }

    fn replace_all(&mut self, values: Vec<NdArray>) {
        self.entries.iter_mut().zip(values).for_each(|(entry, value)| entry.value = value);
    }
}

impl TrainStep {
    /// Writes a checkpoint: the parameters, the optimizer's state and the learning rate. The file is replaced atomically.
    ///
    /// If the step is data-parallel or has local parameters, all ranks must call it. The first writes the file, and all return once it has.
    pub fn save(&self, params: &Params, path: impl AsRef<Path>) -> Result<()> {
        agreed(self.group.as_ref(), "a checkpoint", self.check(params))?;
        let version = NdArray::from_ndarray(&arr0(VERSION))?;
        let rate = NdArray::from_ndarray(&arr0(self.learning_rate))?;
        let plain = params.named_values().chain([(VERSION_NAME, &version), (RATE_NAME, &rate)]);
        let arrays = plain.map(|(name, array)| (name.to_owned(), array)).chain(self.named_state());
        params.write(path.as_ref(), arrays, self.group.as_ref())
    }

    /// Resumes from a checkpoint. Given a plain state dict, it starts the optimizer afresh. A failure changes nothing.
    ///
    /// All ranks that would call [`Self::save`] must call it, and each reads the file. If any fails, all do.
    pub fn load(&mut self, params: &mut Params, path: impl AsRef<Path>) -> Result<()> {
        let take = |contents: &mut Contents| Ok((contents.take_params(params)?, contents.take_state(self)?));
        let read = self.check(params).and_then(|()| Contents::read(path.as_ref(), params, take));
        // The ranks must stay copies of each other.
        let mut hasher = DefaultHasher::new();
        if let Some((values, (state, _))) = read.as_ref().ok().filter(|_| self.is_parallel) {
            let shared =
                values.iter().zip(&params.entries).filter(|(_, entry)| !entry.is_local).map(|(value, _)| value);
            shared.chain(&state[..1]).try_for_each(|array| array.host().map(|it| hasher.write(it.bytes())))?;
        }
        let what = format!("loading values whose hash is {:x}", hasher.finish());
        let (values, (state, learning_rate)) = agreed(self.group.as_ref(), &what, read)?;
        self.set_learning_rate(learning_rate)?;
        params.replace_all(values);
        self.state.iter_mut().zip(state).for_each(|((_, array), value)| *array = value);
        Ok(())
    }

    fn named_state(&self) -> impl Iterator<Item = (String, &NdArray)> {
        self.state.iter().map(|(name, array)| (format!("{STATE_PREFIX}{name}"), array))
    }
}

fn agreed<T>(group: Option<&Group>, what: &str, outcome: Result<T>) -> Result<T> {
    if let Some(group) = group { group.agree(what, outcome) } else { outcome }
}

/// The arrays of a file that are not yet taken.
struct Contents {
    arrays: BTreeMap<String, NdArray>,
    is_checkpoint: bool,
}

impl Contents {
    /// Puts the path before the errors of `take`.
    fn read<T>(path: &Path, params: &Params, take: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let arrays = files::open(path)?.into_iter().map(|(name, stored)| Ok((name, stored?.load()?)));
        let contents = params.own_arrays(arrays.collect::<Result<_>>()?).and_then(Self::new);
        contents.and_then(|mut contents| take(&mut contents)).map_err(|error| error.context(path.display()))
    }

    fn new(mut arrays: BTreeMap<String, NdArray>) -> Result<Self> {
        let version = arrays.remove(VERSION_NAME).map(|version| version.item::<i64>());
        let version = version.transpose().map_err(|error| error.context(format!("`{VERSION_NAME}`")))?;
        if let Some(version) = version {
            ensure!(
                version == VERSION,
                "the checkpoint has format version {version}, and this release reads {VERSION}"
            );
        }
        Ok(Self { arrays, is_checkpoint: version.is_some() })
    }

    fn take(&mut self, name: &str, old: &NdArray) -> Result<NdArray> {
        let new = self.arrays.remove(name).ok_or_else(|| {
            Error::invalid(format!("there is no array `{name}`")).suggest(name, self.arrays.keys().map(String::as_str))
        })?;
        replacement(name, old, &new)
    }

    fn take_params(&mut self, params: &Params) -> Result<Vec<NdArray>> {
        let values = params.named_values().map(|(name, old)| self.take(name, old)).collect::<Result<_>>()?;
        match self.arrays.keys().find(|name| !(self.is_checkpoint && reserves(name))) {
            Some(name) => Err(Error::invalid(format!("`{name}` is not among the parameters"))
                .help("to load a part of a file, use `Device::load` and `Params::set`")),
            None => Ok(values),
        }
    }

    /// The optimizer's state, and the learning rate. The parameters must have been taken.
    fn take_state(&mut self, step: &TrainStep) -> Result<(Vec<NdArray>, f64)> {
        if !self.is_checkpoint {
            let zeros = step.state.iter().map(|(_, old)| NdArray::zeros(old.shape(), old.dtype(), old.location()));
            return Ok((zeros.collect::<Result<_>>()?, step.learning_rate));
        }
        let mut take_all = || {
            let state = step.named_state().map(|(name, old)| self.take(&name, old)).collect::<Result<Vec<_>>>()?;
            let rate = self.take(RATE_NAME, &NdArray::zeros(&[], DType::F64, Location::Host)?)?.item()?;
            match self.arrays.keys().next() {
                Some(name) => Err(Error::invalid(format!("`{name}` is not a part of this step's state"))),
                None => Ok((state, rate)),
            }
        };
        let help =
            "resume with the same optimizer and frozen parameters, or take the weights alone with `Params::load`";
        let (state, rate) = take_all().map_err(|error| error.help(help))?;
        let steps = state[0].item::<i64>()?;
        ensure!(steps >= 0, "the number of steps is {steps}");
        check_amount("learning rate", rate).map(|()| (state, rate))
    }
}
