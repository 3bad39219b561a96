//! `tenweft bench`, which times calls of a module.

use std::fmt;
use std::time::{Duration, Instant};

use tenweft::prelude::*;

use crate::arguments::Job;
use crate::job::Call;

const MIN_SAMPLES: usize = 5;
/// A sample is a batch of calls that lasts at least this long, so that reading the clock does not count.
const MIN_SAMPLE: Duration = Duration::from_micros(10);
/// The least length of a sample on a GPU, where a sample's events and its first launch take about 10 µs.
const MIN_GPU_SAMPLE: Duration = Duration::from_millis(1);

struct Timing {
    /// The microseconds that one call took in each sample, in increasing order.
    samples: Vec<f64>,
    /// The number of calls in all samples together.
    calls: usize,
}

/// Measures for about `duration`, and gives the report.
pub fn run(job: &Job, duration: Duration, as_json: bool, with_profile: bool) -> Result<String> {
    let (graph, inputs) = job.read()?;
    let Call { module, device, inputs } = job.prepare_call(&graph, inputs)?;
    // A file aligns its arrays less well than memory does, which would show in the times.
    let inputs = inputs.into_iter().map(|array| array.held_on(&device)).collect::<Result<Vec<_>>>()?;
    let timing = measure(&module, &device, &inputs, duration)?;
    let mut report = if as_json { timing.json() } else { timing.to_string() };
    report.push('\n');
    if with_profile {
        report += &module.profile(&inputs, duration)?.to_string();
    }
    Ok(report)
}

fn measure(module: &Module, device: &Device, inputs: &[NdArray], duration: Duration) -> Result<Timing> {
    let mut outputs = module.run(inputs)?;
    let mut time_calls = |calls: usize| {
        device.time(|| {
            for _ in 0..calls {
                module.run_into(inputs, &mut outputs)?;
            }
            Ok(())
        })
    };
    // Two calls warm up, since the second call with the same arrays may record a graph of launches.
    time_calls(2)?;
    let min_sample = if device.target().is_gpu() { MIN_GPU_SAMPLE } else { MIN_SAMPLE };
    let mut calls_per_sample = 1;
    while time_calls(calls_per_sample)? < min_sample {
        calls_per_sample *= 2;
    }

    let start = Instant::now();
    let mut samples = Vec::new();
    while samples.len() < MIN_SAMPLES || start.elapsed() < duration {
        samples.push(time_calls(calls_per_sample)?.as_secs_f64() * 1e6 / calls_per_sample as f64);
    }
    samples.sort_by(f64::total_cmp);
    Ok(Timing { calls: samples.len() * calls_per_sample, samples })
}

impl Timing {
    fn median(&self) -> f64 {
        self.samples[self.samples.len() / 2]
    }

    fn json(&self) -> String {
        serde_json::json!({ "median_us": self.median(), "min_us": self.samples[0], "calls": self.calls }).to_string()
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "median {:.2} µs, fastest {:.2} µs, over {} calls", self.median(), self.samples[0], self.calls)
    }
}
