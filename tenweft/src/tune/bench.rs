//! Runs the tuner's candidates: holds the arrays that they run on, checks their results, and times them side by side.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};
use tenweft_abi::{HostArray, Scalar, bail, ensure};
use tenweft_te::ir::Graph;

use super::Tuning;
use crate::nn::Generator;
use crate::prelude::*;

/// How long one module is timed for in a round. This is long against the clock's resolution, and short against the
/// changes in a shared machine's speed.
const ROUND: Duration = Duration::from_millis(3);
/// A measured time counts as at least this many seconds, so that a ratio of times is finite.
const MIN_SECONDS: f64 = 1e-12;

pub(super) struct Bench<'a> {
    device: &'a Device,
    inputs: Vec<NdArray>,
    params: Vec<(String, Arc<NdArray>)>,
    /// The outputs of the default schedule.
    expected: Vec<NdArray>,
    /// The arrays that timed calls write to.
    outputs: Vec<NdArray>,
    calls_per_round: usize,
}

/// The result of a race: for each round, the time of the old module divided by the time of the new module.
pub(super) struct Speedups {
    sorted: Vec<f64>,
}

impl Speedups {
    pub fn median(&self) -> f64 {
        self.sorted[self.sorted.len() / 2]
    }

    /// The number of rounds in which the new module was not faster.
    pub fn losses(&self) -> usize {
        self.sorted.iter().filter(|&&speedup| speedup <= 1.0).count()
    }
}

impl<'a> Bench<'a> {
    /// Makes the arrays, and runs the unbound module of the `default` schedule on them.
    pub fn new(graph: &Graph, default: &Module, device: &'a Device, tuning: &Tuning) -> Result<Self> {
        let sizes = size_values(graph, tuning)?;
        let mut generator = Generator::seed_from_u64(0);
        let mut inputs = Vec::new();
        for input in &graph.inputs {
            inputs.push(array_for(input, tuning, &sizes, &mut generator)?.to_device(device)?);
        }
        let mut params = Vec::new();
        for param in &graph.params {
            params.push((param.name().to_owned(), array_for(param, tuning, &sizes, &mut generator)?));
        }

        let mut bench = Self { device, inputs, params, expected: Vec::new(), outputs: Vec::new(), calls_per_round: 1 };
        let default = bench.bind(default)?;
        bench.expected = default.run(&bench.inputs)?;
        bench.outputs = default.run(&bench.inputs)?;
        while bench.seconds_per_call(&default)? < ROUND.as_secs_f64() / bench.calls_per_round as f64 {
            bench.calls_per_round *= 2;
        }
        Ok(bench)
    }

    pub fn bind(&self, module: &Module) -> Result<Module> {
        module.bind(self.params.iter().map(|(name, array)| (name, &**array)))
    }

    /// Checks that a bound module gives the default schedule's outputs, apart from the order of its sums.
    pub fn check(&self, module: &Module) -> Result<()> {
        let outputs = module.run(&self.inputs)?;
        for (number, (actual, expected)) in outputs.iter().zip(&self.expected).enumerate() {
            ensure!(
                is_close(&*actual.host()?, &*expected.host()?),
                "output {number} differs from the default schedule's"
            );
        }
        Ok(())
    }

    /// Times two bound modules in turns. Gives `None` if the `deadline` comes before the last round.
    pub fn race(
        &mut self,
        old: &Module,
        new: &Module,
        rounds: usize,
        deadline: Option<Instant>,
    ) -> Result<Option<Speedups>> {
        let mut speedups = Vec::new();
        for round in 0..rounds {
            if has_passed(deadline) {
                return Ok(None);
            }
            // The modules take turns at going first.
            let old_seconds;
            let new_seconds;
            if round % 2 == 0 {
                old_seconds = self.seconds_per_call(old)?;
                new_seconds = self.seconds_per_call(new)?;
            } else {
                new_seconds = self.seconds_per_call(new)?;
                old_seconds = self.seconds_per_call(old)?;
            }
            speedups.push(old_seconds / new_seconds.max(MIN_SECONDS));
        }
        speedups.sort_by(f64::total_cmp);
        Ok(Some(Speedups { sorted: speedups }))
    }

    /// Times a module for one round.
    fn seconds_per_call(&mut self, module: &Module) -> Result<f64> {
        // The first call does not count, since the other module has had the caches.
        let first_call = self.time_calls(module, 1)?;
        // A module that is far slower than the default needs only one more call.
        let calls = if first_call > ROUND { 1 } else { self.calls_per_round };
        Ok(self.time_calls(module, calls)?.as_secs_f64() / calls as f64)
    }

    fn time_calls(&mut self, module: &Module, calls: usize) -> Result<Duration> {
        self.device.time(|| {
            for _ in 0..calls {
                module.run_into(&self.inputs, &mut self.outputs)?;
            }
            Ok(())
        })
    }
}

pub(super) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// The value of each run-time size that the user has given, directly or by the shape of an array.
fn size_values(graph: &Graph, tuning: &Tuning) -> Result<BTreeMap<String, usize>> {
    let arguments: Vec<&Tensor> = graph.inputs.iter().chain(&graph.params).collect();
    for name in tuning.sizes.keys() {
        let is_known = arguments.iter().copied().flat_map(Graph::sizes_given_by).any(|size| *size == **name);
        ensure!(is_known, "tune: no input has a run-time size `{name}`");
    }
    let mut sizes = tuning.sizes.clone();
    for (name, array) in &tuning.arrays {
        let Some(tensor) = arguments.iter().find(|tensor| tensor.name() == name) else {
            bail!("tune: there is no input or param `{name}`");
        };
        for (size, &value) in tensor.shape().iter().zip(array.shape()) {
            sizes.insert(size.to_string(), value);
        }
    }
    Ok(sizes)
}

/// The array that the user has given for a tensor, or else a random array.
fn array_for(
    tensor: &Tensor,
    tuning: &Tuning,
    sizes: &BTreeMap<String, usize>,
    generator: &mut Generator,
) -> Result<Arc<NdArray>> {
    if let Some(array) = tuning.arrays.get(tensor.name()) {
        return Ok(array.clone());
    }
    let array = random_array(&concrete_shape(tensor, sizes)?, tensor.dtype(), generator)?;
    Ok(Arc::new(NdArray::from_host(array)))
}

/// A tensor's shape, with the run-time sizes replaced by their values.
fn concrete_shape(tensor: &Tensor, sizes: &BTreeMap<String, usize>) -> Result<Vec<usize>> {
    let mut shape = Vec::new();
    for extent in tensor.extents() {
        for name in extent.sizes() {
            if !sizes.contains_key(&*name) {
                let error = Error::invalid(format!("tune: the size `{name}` of {tensor} has no value"));
                return Err(error.help(format!("give the one that matters most: `Tuning::size(\"{name}\", 64)`")));
            }
        }
        let value = extent.with_sizes(|name| sizes.get(name).copied().unwrap_or(0) as i128).constant();
        shape.push(usize::try_from(value.max(0)).unwrap_or(usize::MAX));
    }
    Ok(shape)
}

/// Floats are small, so that a deep network's values stay finite. Integers are 0, which is a valid index.
fn random_array(shape: &[usize], dtype: DType, generator: &mut Generator) -> Result<HostArray> {
    let mut array = HostArray::zeros(shape, dtype)?;
    if dtype.is_float() {
        let longest_axis = shape.iter().copied().fold(1, usize::max);
        let bound = (longest_axis as f64).sqrt().recip();
        for position in 0..shape.iter().product() {
            array.set(position, Scalar::Float(generator.random_range(-bound..bound)));
        }
    }
    Ok(array)
}

/// Whether two outputs agree. The tolerance for floats is relative to the largest finite element that is expected.
fn is_close(actual: &HostArray, expected: &HostArray) -> bool {
    if actual.bytes() == expected.bytes() {
        return true;
    }
    let relative_tolerance = match expected.dtype() {
        DType::F64 => 1e-11,
        DType::F32 => 1e-4,
        DType::F16 | DType::BF16 => 2e-2,
        _ => return false,
    };
    let count: usize = expected.shape().iter().product();
    let magnitudes = (0..count).map(|position| expected.get(position).to_f64().abs());
    let tolerance = relative_tolerance * magnitudes.filter(|magnitude| magnitude.is_finite()).fold(0.0, f64::max);
    (0..count).all(|position| {
        let a = actual.get(position).to_f64();
        let b = expected.get(position).to_f64();
        a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance
    })
}
