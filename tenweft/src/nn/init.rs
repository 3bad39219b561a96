//! The initial values of parameters.

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::StandardNormal;
use tenweft_abi::{HostArray, Result, bail, ensure};

/// The source of random numbers. Unlike `StdRng`, this generator gives the same numbers in every release and on every
/// machine.
pub(crate) type Generator = Xoshiro256PlusPlus;

/// How a parameter is filled. `fan_in` and `fan_out` are defined as in PyTorch, for a shape `[out, in, kernel...]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element has this value.
    Constant(f64),
    /// The elements are uniform from the first number to the second.
    Uniform(f64, f64),
    /// The elements are normal, with this mean and standard deviation.
    Normal(f64, f64),
    /// The elements are uniform within `±sqrt(6 / fan_in)`, which suits a weight before a ReLU.
    KaimingUniform,
    /// The elements are uniform within `±sqrt(6 / (fan_in + fan_out))`.
    XavierUniform,
}

impl Init {
    /// PyTorch's default for a layer that sums over `fan_in` values.
    pub(super) fn for_fan_in(fan_in: f64) -> Self {
        Self::within(fan_in.max(1.0).sqrt().recip())
    }

    fn within(bound: f64) -> Self {
        Self::Uniform(-bound, bound)
    }

    /// Makes an `f32` array, drawing its elements from `generator` in row-major order.
    pub(super) fn array(self, shape: &[usize], generator: &mut Generator) -> Result<HostArray> {
        match self {
            Self::Constant(value) => filled(shape, &mut || value),
            Self::Uniform(low, high) => {
                ensure!(low <= high && (high - low).is_finite(), "{self:?} needs finite bounds, the lower one first");
                filled(shape, &mut || low + (high - low) * generator.random::<f64>())
            }
            Self::Normal(mean, deviation) => {
                let is_valid = mean.is_finite() && deviation.is_finite() && deviation >= 0.0;
                ensure!(is_valid, "{self:?} needs a finite mean, and a finite deviation from 0 up");
                filled(shape, &mut || mean + deviation * generator.sample::<f64, _>(StandardNormal))
            }
            Self::KaimingUniform | Self::XavierUniform => {
                let [outputs, inputs, kernel @ ..] = shape else {
                    bail!("{self:?} needs a shape [out, in, ...], not {shape:?}");
                };
                let mut fan = *inputs as f64;
                if self == Self::XavierUniform {
                    fan += *outputs as f64;
                }
                for &size in kernel {
                    fan *= size as f64;
                }
                Self::within((6.0 / fan.max(1.0)).sqrt()).array(shape, generator)
            }
        }
    }
}

fn filled(shape: &[usize], next_value: &mut dyn FnMut() -> f64) -> Result<HostArray> {
    HostArray::from_elements(shape, std::iter::repeat_with(|| next_value() as f32))
}
