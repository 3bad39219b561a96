//! Times calls of a module.

use std::fmt;
use std::time::{Duration, Instant};

use tenweft::prelude::*;

const MIN_SAMPLES: usize = 5;
/// A sample is a batch of calls that lasts at least this long, so that reading the clock does not count.
const MIN_SAMPLE: Duration = Duration::from_micros(10);
/// The same on a GPU, where a sample's events and its first launch take about 10 µs.
const MIN_GPU_SAMPLE: Duration = Duration::from_millis(1);

pub struct Timing {
    /// Microseconds for one call, in each sample, sorted.
    samples: Vec<f64>,
    calls: usize,
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| "expected a number of seconds".to_owned())
}

pub fn measure(module: &Module, device: &Device, inputs: &[NdArray], duration: Duration) -> Result<Timing> {
    let mut outputs = module.run(inputs)?;
    let mut time = |calls: usize| device.time(|| (0..calls).try_for_each(|_| module.run_into(inputs, &mut outputs)));
    // The second call with the same arrays may record a graph.
    time(2)?;
    let mut batch = 1;
    while time(batch)? < if device.target().is_gpu() { MIN_GPU_SAMPLE } else { MIN_SAMPLE } {
        batch *= 2;
    }
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < MIN_SAMPLES || start.elapsed() < duration {
        samples.push(time(batch)?.as_secs_f64() * 1e6 / batch as f64);
    }
    samples.sort_by(f64::total_cmp);
    Ok(Timing { calls: samples.len() * batch, samples })
}

impl Timing {
    fn median(&self) -> f64 {
        self.samples[self.samples.len() / 2]
    }

    pub fn json(&self) -> String {
        serde_json::json!({ "median_us": self.median(), "min_us": self.samples[0], "calls": self.calls }).to_string()
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "median {:.2} µs, fastest {:.2} µs, over {} calls", self.median(), self.samples[0], self.calls)
    }
}
