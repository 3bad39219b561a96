//! The tuner. It tries other values for the default rules' parameters, one at a time, and records those that are faster.

mod bench;
mod records;
mod search;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tenweft_abi::ensure;
use tenweft_te::ir::Graph;

use crate::prelude::*;
pub(crate) use records::Records;

type Observer = Arc<dyn Fn(&TuningProgress) + Send + Sync>;

/// The options of [`tune`].
#[derive(Clone)]
pub struct Tuning {
    trials: usize,
    time: Duration,
    sizes: BTreeMap<String, usize>,
    arrays: BTreeMap<String, Arc<NdArray>>,
    observer: Option<Observer>,
    reuse: Option<bool>,
    stop: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Default for Tuning {
    fn default() -> Self {
        let (sizes, arrays, observer, reuse, stop) = Default::default();
        Self { trials: 100, time: Duration::MAX, sizes, arrays, observer, reuse, stop }
    }
}

impl Tuning {
    /// 100 trials, however long they take, on seeded data.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most candidates to try.
    pub fn trials(self, trials: usize) -> Self {
        Self { trials, ..self }
    }

    /// The time after which no more is tried. A compiler that is running is let finish.
    pub fn time(self, time: Duration) -> Self {
        Self { time, ..self }
    }

    /// The value of a run-time size to tune for. The module still takes any.
    pub fn size(mut self, name: &str, value: usize) -> Self {
        self.sizes.insert(name.to_owned(), value);
        self
    }

    /// The values of an input or a param to tune on. Without them floats are random, and integers 0.
    pub fn array(mut self, name: &str, array: NdArray) -> Self {
        self.arrays.insert(name.to_owned(), Arc::new(array));
        self
    }

    /// With `true`, nothing is searched if a search that also set this has finished as many trials of the program. With
    /// `false`, what was recorded for it is dropped first. If it is not set, the search goes on from the records.
    pub fn reuse(self, reuse: bool) -> Self {
        Self { reuse: Some(reuse), ..self }
    }

    /// Is asked before each trial, and ends the search if it says so.
    pub fn stop_when(self, stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { stop: Some(Arc::new(stop)), ..self }
    }

    /// Is called after each trial, as for a progress bar.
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

/// How far [`tune`] has come. It prints as one line.
#[derive(Clone, Copy, Debug)]
pub struct TuningProgress {
    trials: usize,
    failures: usize,
    speedup: f64,
}

impl TuningProgress {
    /// The candidates so far.
    pub fn trials(&self) -> usize {
        self.trials
    }

    /// Those of them that could not be built, or gave another result.
    pub fn failures(&self) -> usize {
        self.failures
    }

    /// The default schedule's time over that of the best so far, measured side by side.
    pub fn speedup(&self) -> f64 {
        self.speedup
    }
}

impl fmt::Display for TuningProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let trials = tenweft_abi::count(self.trials, "trial");
        write!(f, "{:.2} times as fast as the default, after {trials}", self.speedup)?;
        if self.failures > 0 { write!(f, ", of which {} failed", self.failures) } else { Ok(()) }
    }
}

/// [`compile`], after a search on the device for faster tiles, loop orders, packing and fusion.
///
/// Each gain is recorded as soon as it is confirmed, so an interrupted search keeps it. From then on `compile` uses it for
/// stages of that code and those shapes on that hardware, in any program. A tuned module may sum in another order than the default one.
pub fn tune(
    inputs: impl IntoIterator<Item: AsRef<Tensor>>,
    outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    device: &Device,
    tuning: &Tuning,
) -> Result<Module> {
    ensure!(device.toolchain().is_some(), "the evaluator has no schedule to tune");
    let (inputs, outputs) = (crate::build::owned(inputs), crate::build::owned(outputs));
    Graph::check_is_local(&outputs, "the tuner")?;
    search::run(&Graph::new(&inputs, &outputs)?, device, tuning)?;
    compile(inputs, outputs, device)
}
