//! The arrays that candidates run on, the check of their results, and their times side by side.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};
use tenweft_abi::{HostArray, Scalar, ensure};
use tenweft_te::ir::Graph;

use super::Tuning;
use crate::nn::Generator;
use crate::prelude::*;

/// Long against the clock, and short against the changes in a shared machine's speed.
const ROUND: Duration = Duration::from_millis(3);

pub(super) struct Bench<'a> {
    device: &'a Device,
    inputs: Vec<NdArray>,
    params: Vec<(String, Arc<NdArray>)>,
    /// What the default schedule gives.
    expected: Vec<NdArray>,
    outputs: Vec<NdArray>,
    /// The calls in a round.
    calls: usize,
}

impl<'a> Bench<'a> {
    pub fn new(graph: &Graph, default: &Module, device: &'a Device, tuning: &Tuning) -> Result<Self> {
        let given = || graph.inputs.iter().chain(&graph.params);
        let mut sizes = tuning.sizes.clone();
        for name in sizes.keys() {
            let is_known = given().flat_map(Graph::sizes_given_by).any(|size| *size == **name);
            ensure!(is_known, "tune: no input has a run-time size `{name}`");
        }
        for (name, array) in &tuning.arrays {
            let tensor = given().find(|tensor| tensor.name() == name);
            let tensor = tensor.ok_or_else(|| Error::invalid(format!("tune: there is no input or param `{name}`")))?;
            sizes.extend(tensor.shape().iter().map(Size::to_string).zip(array.shape().iter().copied()));
        }
        let mut generator = Generator::seed_from_u64(0);
        let mut array = |tensor: &Tensor| match tuning.arrays.get(tensor.name()) {
            Some(array) => Ok(array.clone()),
            None => random(tensor, &|name| sizes.get(name).copied(), &mut generator).map(Arc::new),
        };
        let inputs = graph.inputs.iter().map(|input| array(input)?.to_device(device)).collect::<Result<_>>()?;
        let params =
            graph.params.iter().map(|param| Ok((param.name().to_owned(), array(param)?))).collect::<Result<_>>()?;
        let mut bench = Self { device, inputs, params, expected: Vec::new(), outputs: Vec::new(), calls: 1 };
        let default = bench.bind(default)?;
        (bench.expected, bench.outputs) = (default.run(&bench.inputs)?, default.run(&bench.inputs)?);
        while bench.round(&default)? < ROUND.as_secs_f64() / bench.calls as f64 {
            bench.calls *= 2;
        }
        Ok(bench)
    }

    pub fn bind(&self, module: &Module) -> Result<Module> {
        module.bind(self.params.iter().map(|(name, array)| (name, &**array)))
    }

    /// An error unless `module` gives what the default does, but for the order of its sums.
    pub fn check(&self, module: &Module) -> Result<()> {
        for (number, (got, want)) in module.run(&self.inputs)?.iter().zip(&self.expected).enumerate() {
            ensure!(is_close(&*got.host()?, &*want.host()?), "output {number} differs from the default schedule's");
        }
        Ok(())
    }

    /// The time of `old` over that of `new` in each round, least first. `None` if the `deadline` came first.
    pub fn race(
        &mut self,
        [old, new]: [&Module; 2],
        rounds: usize,
        deadline: Option<Instant>,
    ) -> Result<Option<Vec<f64>>> {
        let mut ratios = Vec::new();
        for round in 0..rounds {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(None);
            }
            let mut seconds = [0.0; 2];
            for side in [round % 2, 1 - round % 2] {
                seconds[side] = self.round([old, new][side])?;
            }
            ratios.push(seconds[0] / seconds[1].max(1e-12));
        }
        ratios.sort_by(f64::total_cmp);
        Ok(Some(ratios))
    }

    /// The seconds of one call.
    fn round(&mut self, module: &Module) -> Result<f64> {
        let mut call = || module.run_into(&self.inputs, &mut self.outputs);
        // The other module has had the caches. One that is far slower than the default needs no more calls.
        let first = self.device.time(&mut call)?;
        let calls = if first > ROUND { 1 } else { self.calls };
        Ok(self.device.time(|| (0..calls).try_for_each(|_| call()))?.as_secs_f64() / calls as f64)
    }
}

/// Floats are small, so that a deep network's values stay finite. Integers are 0, which is a valid index.
fn random(tensor: &Tensor, size: &dyn Fn(&str) -> Option<usize>, generator: &mut Generator) -> Result<NdArray> {
    let extents = tensor.extents();
    if let Some(name) = extents.iter().flat_map(|extent| extent.sizes()).find(|name| size(name).is_none()) {
        let error = Error::invalid(format!("tune: the size `{name}` of {tensor} has no value"));
        return Err(error.help(format!("give the one that matters most: `Tuning::size(\"{name}\", 64)`")));
    }
    let value = |name: &str| size(name).unwrap_or(0) as i128;
    let shape: Vec<usize> = extents
        .iter()
        .map(|it| usize::try_from(it.with_sizes(value).constant().max(0)).unwrap_or(usize::MAX))
        .collect();
    let mut array = HostArray::zeros(&shape, tensor.dtype())?;
    let (count, scale) = (shape.iter().product(), (shape.iter().copied().fold(1, usize::max) as f64).sqrt().recip());
    for position in (0..count).filter(|_| tensor.dtype().is_float()) {
        array.set(position, Scalar::Float(generator.random_range(-scale..scale)));
    }
    Ok(NdArray::from_host(array))
}

fn is_close(got: &HostArray, want: &HostArray) -> bool {
    let tolerance = match want.dtype() {
        _ if got.bytes() == want.bytes() => return true,
        DType::F64 => 1e-11,
        DType::F32 => 1e-4,
        DType::F16 | DType::BF16 => 2e-2,
        _ => return false,
    };
    let pairs = || (0..want.shape().iter().product()).map(|at| (got.get(at).to_f64(), want.get(at).to_f64()));
    let peak = pairs().map(|(_, want)| want.abs()).filter(|it| it.is_finite()).fold(0.0, f64::max);
    pairs().all(|(got, want)| got == want || got.is_nan() && want.is_nan() || (got - want).abs() <= tolerance * peak)
}
