//! The tuner. It tries other options for the default rules' parameters, one change at a time, and records the changes
//! that make the program faster.
//!
//! `search` chooses what to try and what to keep, `bench` checks and times the candidates, and `records` stores the
//! changes that were kept.

mod bench;
mod records;
mod search;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tenweft_abi::bail;
use tenweft_te::ir::Graph;
use tenweft_te::ir::owned;

use crate::prelude::*;
pub(crate) use records::Records;

type Observer = Arc<dyn Fn(&TuningProgress) + Send + Sync>;
type StopCondition = Arc<dyn Fn() -> bool + Send + Sync>;

const DEFAULT_TRIALS: usize = 100;

/// The options of [`tune`].
#[derive(Clone)]
pub struct Tuning {
    trials: usize,
    time: Duration,
    sizes: BTreeMap<String, usize>,
    arrays: BTreeMap<String, Arc<NdArray>>,
    observer: Option<Observer>,
    reuse: Option<bool>,
    stop: Option<StopCondition>,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            trials: DEFAULT_TRIALS,
            time: Duration::MAX,
            sizes: BTreeMap::new(),
            arrays: BTreeMap::new(),
            observer: None,
            reuse: None,
            stop: None,
        }
    }
}

impl Tuning {
    /// The default options: 100 trials, with no time limit, on seeded random data.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the largest number of candidates to try.
    pub fn trials(self, trials: usize) -> Self {
        Self { trials, ..self }
    }

    /// Sets the time after which no further candidate is tried. A compiler that is already running is allowed to
    /// finish.
    pub fn time(self, time: Duration) -> Self {
        Self { time, ..self }
    }

    /// Sets the value of a run-time size to tune for. The tuned module still accepts any value of that size.
    pub fn size(mut self, name: &str, value: usize) -> Self {
        self.sizes.insert(name.to_owned(), value);
        self
    }

    /// Sets the values of an input or a param to tune on. By default floats are random, and integers are 0.
    pub fn array(mut self, name: &str, array: NdArray) -> Self {
        self.arrays.insert(name.to_owned(), Arc::new(array));
        self
    }

    /// Sets what happens to the results of earlier searches. By default the search continues from their records.
    ///
    /// With `true`, the search is skipped if an earlier search that also called `reuse` has finished at least as many
    /// trials of this program. With `false`, the records for this program are dropped before the search starts.
    pub fn reuse(self, reuse: bool) -> Self {
        Self { reuse: Some(reuse), ..self }
    }

    /// Sets a function that is called before each trial. The search ends if the function returns `true`.
    pub fn stop_when(self, stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { stop: Some(Arc::new(stop)), ..self }
    }

    /// Sets a function that is called after each trial, for example to update a progress bar.
    pub fn on_trial(self, observer: impl Fn(&TuningProgress) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }
}

impl fmt::Debug for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Tuning");
        fields
            .field("trials", &self.trials)
            .field("time", &self.time)
            .field("sizes", &self.sizes)
            .finish_non_exhaustive()
    }
}

/// How far [`tune`] has come. The progress prints as one line.
#[derive(Clone, Copy, Debug)]
pub struct TuningProgress {
    trials: usize,
    failures: usize,
    speedup: f64,
}

impl TuningProgress {
    /// The number of candidates that have been tried.
    pub fn trials(&self) -> usize {
        self.trials
    }

    /// The number of tried candidates that could not be built, or that gave a different result than the default
    /// schedule.
    pub fn failures(&self) -> usize {
        self.failures
    }

    /// The default schedule's time divided by the time of the best schedule so far, measured side by side.
    pub fn speedup(&self) -> f64 {
        self.speedup
    }
}

impl fmt::Display for TuningProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let trials = tenweft_abi::count(self.trials, "trial");
        write!(f, "{:.2} times as fast as the default, after {trials}", self.speedup)?;
        if self.failures > 0 {
            write!(f, ", of which {} failed", self.failures)?;
        }
        Ok(())
    }
}

/// Searches on the device for faster tiles, loop orders, packing and fusion, and then calls [`compile`].
///
/// Each gain is recorded as soon as it is confirmed, so an interrupted search keeps its gains. From then on `compile`
/// uses the records in any program, for stages with the same code and shapes on the same hardware. A tuned module may
/// sum in another order than the default module.
pub fn tune(
    inputs: impl IntoIterator<Item: AsRef<Tensor>>,
    outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    device: &Device,
    tuning: &Tuning,
) -> Result<Module> {
    let Some(toolchain) = device.toolchain() else { bail!("the evaluator has no schedule to tune") };
    let inputs = owned(inputs);
    let outputs = owned(outputs);
    Graph::check_is_local(&outputs, "the tuner")?;
    search::run(&Graph::new(&inputs, &outputs)?, device, toolchain, tuning)?;
    compile(inputs, outputs, device)
}
