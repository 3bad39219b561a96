//! What the suites and the benchmarks share: devices, seeded data, and comparison with the evaluator.

pub mod conformance;
pub mod fuzz;
pub mod models;

use std::io::Write;
use std::process::{Command, Stdio};

use ndarray::{Array, Dimension, ShapeBuilder};
use tenweft::prelude::*;
use tenweft_abi::{HostArray, Scalar};

/// Every backend's name, and the CPU at each vector width.
pub const BACKENDS: [&str; 9] =
    ["llvm", "cpu:avx2", "cpu:portable", "nvptx", "cuda", "opencl", "metal", "vulkan", "rocm"];

/// The devices among `names` that are here. The rest are reported as skipped.
pub fn present(test: &str, names: &[&str]) -> Vec<Device> {
    let (mut devices, mut absent) = (Vec::new(), Vec::new());
    for name in names {
        match Device::open(name) {
            Err(error) if error.is_unavailable() => absent.push(*name),
            other => devices.push(other.unwrap()),
        }
    }
    if !absent.is_empty() {
        report(&format!("{test}: skipped on {}", absent.join(", ")));
    }
    for name in absent {
        let kind = name.split(':').next().unwrap();
        assert!(
            !["cpu", "llvm", "reference"].contains(&name) && (kind == "cpu" || !is_required(kind)),
            "{name} is required, and absent"
        );
    }
    devices
}

/// Those of the `usual` GPUs that are here. `GPUS` in the environment lists others, since software devices are too slow for all tests.
pub fn gpus(test: &str, usual: &[&str]) -> Vec<Device> {
    std::env::var("GPUS")
        .map_or_else(|_| present(test, usual), |names| present(test, &names.split(',').collect::<Vec<_>>()))
}

/// Whether `TENWEFT_TEST_REQUIRE` lists it. CI sets that, so that there a suite cannot be skipped.
pub fn is_required(what: &str) -> bool {
    std::env::var("TENWEFT_TEST_REQUIRE").is_ok_and(|required| required.split(',').any(|name| name == what))
}

/// Prints a line that the test harness does not hide.
pub fn report(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// A number from the environment, for runs that are longer than CI's.
pub fn setting<T: std::str::FromStr<Err: std::fmt::Debug>>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Runs `body` alone: the test `name` starts again with these variables, in an empty folder that is also its cache.
pub fn in_own_process(name: &str, variables: &[(&str, &str)], body: impl FnOnce() -> Result<()>) -> Result<()> {
    const IS_INSIDE: &str = "TENWEFT_TEST_IS_INSIDE";
    if std::env::var_os(IS_INSIDE).is_some() {
        return body();
    }
    let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(std::env::current_exe().unwrap()));
    command.args(["--exact", name]).current_dir(&folder).env(IS_INSIDE, "1").env("TENWEFT_CACHE_DIR", folder.path());
    let output = command.envs(variables.iter().copied()).stderr(Stdio::inherit()).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("1 passed"), "{}: {printed}", output.status);
    Ok(())
}

/// A line of this process's status in bytes, such as `RssAnon`, or `VmHWM` for the peak of all that was resident.
pub fn status_bytes(key: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')?.split_whitespace().next());
    value.unwrap().parse::<usize>().unwrap() << 10
}

/// The evaluator, the CPU at its widest and narrowest vectors, and any CUDA GPU.
pub fn usual_devices(test: &str) -> Vec<Device> {
    let mut devices = present(test, &["reference", "llvm", "cpu:portable"]);
    devices.extend(gpus(test, &["cuda"]));
    devices
}

/// The outputs of a program that takes its types from `arrays`.
pub fn run_program(text: &str, arrays: &[(&str, NdArray)], device: &Device) -> Result<Vec<NdArray>> {
    let named = || arrays.iter().map(|(name, array)| (*name, array));
    let graph = Program::parse(text)?.graph_with(named())?;
    let find = |input: &Tensor| named().find(|(name, _)| *name == input.name()).unwrap().1.to_device(device);
    let inputs = graph.inputs().iter().map(find).collect::<Result<Vec<_>>>()?;
    compile(graph.inputs(), graph.outputs(), device)?.bind(named())?.run(inputs)
}

/// An `f32` array whose elements repeat `values`.
pub fn floats(shape: &[usize], values: &[f64]) -> NdArray {
    filled(shape, DType::F32, |position| Scalar::Float(values[position % values.len()]))
}

/// The CPU.
pub fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

/// A number from -1 to 1 that depends only on the arguments.
fn noise(seed: u64, position: usize) -> f64 {
    let mix = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(seed + 1) + position as u64)) >> 40) as f64 / f64::from(1 << 23) - 1.0
}

/// Seeded values from `-scale` to `scale`.
pub fn random<D: Dimension>(shape: impl ShapeBuilder<Dim = D>, seed: u64, scale: f32) -> Array<f32, D> {
    let mut array = Array::zeros(shape);
    array.iter_mut().enumerate().for_each(|(position, value)| *value = noise(seed, position) as f32 * scale);
    array
}

/// An array whose element at each row-major position is `value(position)`, cast to `dtype`.
pub fn filled(shape: &[usize], dtype: DType, value: impl Fn(usize) -> Scalar) -> NdArray {
    let mut array = HostArray::zeros(shape, dtype).unwrap();
    (0..shape.iter().product()).for_each(|position| array.set(position, value(position)));
    NdArray::from_host(array)
}

/// Seeded values of any dtype: floats from -1 to 1, and small integers.
pub fn random_array(shape: &[usize], dtype: DType, seed: u64) -> NdArray {
    filled(shape, dtype, |position| match dtype {
        DType::Bool => (noise(seed, position) > 0.0).into(),
        _ if dtype.is_float() => Scalar::Float(noise(seed, position)),
        _ => Scalar::Int((noise(seed, position) * 20.0) as i64),
    })
}

/// What is wrong with `got`, if anything. Floats may differ by `tolerance * (|want| + floor)`.
pub fn difference(got: &NdArray, want: &NdArray, tolerance: f64, floor: f64) -> Option<String> {
    if (got.dtype(), got.shape()) != (want.dtype(), want.shape()) {
        return Some(format!("is {got:?}, not {want:?}"));
    }
    let (got, want) = match (got.host(), want.host()) {
        (Ok(got), Ok(want)) => (got, want),
        (Err(error), _) | (_, Err(error)) => return Some(error.to_string()),
    };
    let is_wrong = |&position: &usize| match (got.get(position), want.get(position)) {
        (Scalar::Float(got), Scalar::Float(want)) if want.is_finite() => {
            got.is_nan() || (got - want).abs() > tolerance * (want.abs() + floor)
        }
        (Scalar::Float(got), Scalar::Float(want)) => got != want && !(got.is_nan() && want.is_nan()),
        (got, want) => got != want,
    };
    let position = (0..got.shape().iter().product()).find(is_wrong)?;
    Some(format!("{:?} at {position} is {}, not {}", *got, got.get(position), want.get(position)))
}

/// [`difference`], with the size of `want`'s largest finite element as the floor, or 1 if that is less.
///
/// An element that is a sum may cancel, so its error is relative to its neighbours. A floor of 1 for all would pass
/// any error in an output whose elements are all small, such as a wide softmax.
pub fn scaled_difference(got: &NdArray, want: &NdArray, tolerance: f64) -> Option<String> {
    let values = want.host().unwrap();
    let sizes = (0..want.shape().iter().product()).map(|position| values.get(position).to_f64().abs());
    difference(got, want, tolerance, sizes.filter(|size| size.is_finite()).fold(0.0, f64::max).min(1.0))
}

/// A program's tensors, with seeded arrays for its inputs and params.
pub struct Problem {
    /// The program's graph.
    pub graph: tenweft::Graph,
    /// By name.
    pub arrays: Vec<(String, NdArray)>,
}

impl Problem {
    /// `text` must declare its inputs. `sizes` has a value for each run-time size.
    pub fn new(text: &str, sizes: &[(&str, usize)]) -> Self {
        let graph = Program::parse(text).unwrap().graph().unwrap();
        let value = |name: &str| sizes.iter().find(|size| size.0 == name).unwrap().1 as i128;
        let array = |(seed, tensor): (u64, &Tensor)| {
            let shape: Vec<usize> =
                tensor.extents().iter().map(|size| size.with_sizes(value).constant() as usize).collect();
            (tensor.name().to_owned(), random_array(&shape, tensor.dtype(), seed))
        };
        Self { arrays: (0..).zip(graph.inputs().iter().chain(graph.params())).map(array).collect(), graph }
    }

    /// The arrays that a call takes.
    pub fn inputs(&self) -> Vec<&NdArray> {
        self.arrays[..self.graph.inputs().len()].iter().map(|(_, array)| array).collect()
    }

    /// Copies of them on a device.
    pub fn inputs_on(&self, device: &Device) -> Vec<NdArray> {
        self.inputs().into_iter().map(|array| array.to_device(device).unwrap()).collect()
    }

    /// The schedule, built and bound.
    pub fn module(&self, schedule: &Schedule, device: &Device) -> Module {
        build(schedule, self.graph.inputs(), device)
            .unwrap()
            .bind(self.arrays.iter().map(|(name, array)| (name, array)))
            .unwrap()
    }

    /// The default schedule.
    pub fn auto(&self, device: &Device) -> Schedule {
        schedule::auto(self.graph.outputs(), device.target()).unwrap()
    }

    /// What the schedule gets wrong, by the evaluator, if anything.
    pub fn fault(&self, schedule: &Schedule, device: &Device, tolerance: f64) -> Option<String> {
        self.fault_in(&self.module(schedule, device).run(self.inputs_on(device)).unwrap(), tolerance)
    }

    /// What is wrong with these outputs, by the evaluator, if anything.
    pub fn fault_in(&self, got: &[NdArray], tolerance: f64) -> Option<String> {
        let plain = Schedule::new(self.graph.outputs()).unwrap();
        let want = self.module(&plain, &Device::open("reference").unwrap()).run(self.inputs()).unwrap();
        got.iter().zip(&want).find_map(|(got, want)| scaled_difference(got, want, tolerance))
    }
}

/// Asserts that the default schedule of `text` agrees with the evaluator at every vector width.
#[track_caller]
pub fn assert_matches_evaluator(text: &str, sizes: &[(&str, usize)]) {
    let problem = Problem::new(text, sizes);
    for device in present("vector widths", &BACKENDS[..3]) {
        if let Some(fault) = problem.fault(&problem.auto(&device), &device, 1e-4) {
            panic!("on {device}, with {sizes:?}: {fault}\n{text}");
        }
    }
}

/// Runs the Rust code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/deploy.md")]
#[doc = include_str!("../../docs/distributed.md")]
#[doc = include_str!("../../docs/gpu.md")]
#[doc = include_str!("../../docs/operators.md")]
#[doc = include_str!("../../docs/schedules.md")]
#[doc = include_str!("../../docs/training.md")]
#[doc = include_str!("../../docs/tuning.md")]
struct Manual;
