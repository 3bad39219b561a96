//! The initial values of parameters.

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::StandardNormal;
use tenweft_abi::{HostArray, Result, ensure};

/// Unlike `StdRng`, it gives the same numbers in every release and on every machine.
pub(crate) type Generator = Xoshiro256PlusPlus;

/// How a parameter is filled. Fans are PyTorch's, for a shape `[out, in, kernel...]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f64),
    /// Uniform from the first number to the second.
    Uniform(f64, f64),
    /// Normal, with this mean and standard deviation.
    Normal(f64, f64),
    /// Uniform within `±sqrt(6 / fan_in)`, for a weight before a ReLU.
    KaimingUniform,
    /// Uniform within `±sqrt(6 / (fan_in + fan_out))`.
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

    pub(super) fn array(self, shape: &[usize], generator: &mut Generator) -> Result<HostArray> {
        let fill =
            |next: &mut dyn FnMut() -> f64| HostArray::from_elements(shape, std::iter::repeat_with(|| next() as f32));
        match self {
            Self::Constant(value) => fill(&mut || value),
            Self::Uniform(low, high) => {
                ensure!(low <= high && (high - low).is_finite(), "{self:?} needs finite bounds, the lower one first");
                fill(&mut || low + (high - low) * generator.random::<f64>())
            }
            Self::Normal(mean, deviation) => {
                let is_valid = mean.is_finite() && deviation.is_finite() && deviation >= 0.0;
                ensure!(is_valid, "{self:?} needs a finite mean, and a finite deviation from 0 up");
                fill(&mut || mean + deviation * generator.sample::<f64, _>(StandardNormal))
            }
            Self::KaimingUniform | Self::XavierUniform => {
                ensure!(shape.len() >= 2, "{self:?} needs a shape [out, in, ...], not {shape:?}");
                let channels = shape[1] as f64 + if self == Self::XavierUniform { shape[0] as f64 } else { 0.0 };
                let fan = shape[2..].iter().fold(channels, |fan, &size| fan * size as f64);
                Self::within((6.0 / fan.max(1.0)).sqrt()).array(shape, generator)
            }
        }
    }
}
