//! Compares [`te::grad`](crate::te::grad) with finite differences.

use ndarray::ArrayD;
use tenweft_abi::{DType, Error, HostArray, Result, Scalar};
use tenweft_runtime::NdArray;
use tenweft_te::{Tensor, grad};

use crate::{Device, compile};

/// The gradients of one tensor, both ways. [`check_gradients`] makes it.
#[derive(Clone, Debug)]
pub struct GradientCheck {
    names: Vec<String>,
    analytic: Vec<ArrayD<f64>>,
    numerical: Vec<ArrayD<f64>>,
}

/// Computes the gradient of the sum of `y` with respect to each of the `inputs` that holds floats: by `te::grad`, and by central differences.
///
/// `inputs` must have every placeholder and param that `y` needs, with its value. It takes two calls for each element. In
/// `f64` the differences are good to about 1e-9, and in `f32` to 1e-3, unless an element is near a kink.
///
/// ```
/// use tenweft::ndarray::array;
/// use tenweft::prelude::*;
///
/// let (cpu, x) = (Device::open("cpu")?, te::placeholder("x", 3, DType::F64)?);
/// let y = te::compute("y", 2, |[i]| x.at(i) * x.at(i + 1).sin())?;
/// let check = tenweft::check_gradients(&y, [(&x, cpu.upload(&array![0.5, 1.0, 2.0])?)], &cpu)?;
/// check.require(1e-7)?;
/// assert!((check.numerical()[0][0] - 1.0_f64.sin()).abs() < 1e-7);
/// # Ok::<(), Error>(())
/// ```
pub fn check_gradients(
    y: impl AsRef<Tensor>,
    inputs: impl IntoIterator<Item = (impl AsRef<Tensor>, impl AsRef<NdArray>)>,
    device: &Device,
) -> Result<GradientCheck> {
    let own = |(tensor, array): (_, _)| {
        Ok((Tensor::clone(AsRef::as_ref(&tensor)), NdArray::to_device(AsRef::as_ref(&array), device)?))
    };
    let (tensors, mut arrays): (Vec<Tensor>, Vec<NdArray>) = inputs.into_iter().map(own).collect::<Result<_>>()?;
    tenweft_te::ir::Graph::check_is_local(std::slice::from_ref(y.as_ref()), "a gradient check")?;
    let floats: Vec<usize> = (0..tensors.len()).filter(|&position| tensors[position].dtype().is_float()).collect();
    let gradients = grad(&y, floats.iter().map(|&position| &tensors[position]))?;
    let analytic = compile(&tensors, gradients, device)?.run(&arrays)?.iter().map(widened).collect::<Result<_>>()?;

    let (forward, mut numerical) = (compile(&tensors, [y], device)?, Vec::new());
    for &position in &floats {
        let (mut values, mut slopes) = (arrays[position].host()?.try_clone()?, widened(&arrays[position])?);
        // About the cube root of the precision, which balances the errors of rounding and of curvature.
        let step = match values.dtype() {
            DType::F64 => 1e-5,
            DType::F32 => 5e-3,
            _ => 0.1,
        };
        for (element, slope) in slopes.iter_mut().enumerate() {
            let middle = values.get(element).to_f64();
            let mut sample = |values: &mut HostArray, sign: f64| -> Result<(f64, ArrayD<f64>)> {
                values.set(element, Scalar::Float(middle + sign * step * middle.abs().max(1.0)));
                arrays[position] = NdArray::from_host(values.try_clone()?).moved_to(device)?;
                Ok((values.get(element).to_f64(), widened(&forward.run(&arrays)?[0])?))
            };
            let ((above, high), (below, low)) = (sample(&mut values, 1.0)?, sample(&mut values, -1.0)?);
            // Element by element, so that a large or infinite one that does not change swallows nothing.
            let rise: f64 = high.iter().zip(&low).filter(|(high, low)| high != low).map(|(high, low)| high - low).sum();
            *slope = rise / (above - below);
            values.set(element, Scalar::Float(middle));
        }
        arrays[position] = NdArray::from_host(values).moved_to(device)?;
        numerical.push(slopes);
    }
    Ok(GradientCheck {
        names: floats.iter().map(|&position| tensors[position].name().to_owned()).collect(),
        analytic,
        numerical,
    })
}

fn widened(array: &NdArray) -> Result<ArrayD<f64>> {
    let (host, mut wide) = (array.host()?, ArrayD::zeros(array.shape()));
    wide.iter_mut().enumerate().for_each(|(position, value)| *value = host.get(position).to_f64());
    Ok(wide)
}

impl GradientCheck {
    /// What `te::grad` gives, for each input that holds floats.
    pub fn analytic(&self) -> &[ArrayD<f64>] {
        &self.analytic
    }

    /// What the differences give, for each input that holds floats.
    pub fn numerical(&self) -> &[ArrayD<f64>] {
        &self.numerical
    }

    /// An error that names the first element where the two differ by more than `tolerance * (1 + |numerical|)`, if there is one.
    pub fn require(&self, tolerance: f64) -> Result<()> {
        for ((name, analytic), numerical) in self.names.iter().zip(&self.analytic).zip(&self.numerical) {
            let is_close = |own: f64, other: f64| (own - other).abs() <= tolerance * (1.0 + other.abs());
            if let Some(((index, own), other)) =
                analytic.indexed_iter().zip(numerical).find(|&((_, &own), &other)| !is_close(own, other))
            {
                let index = ndarray::Dimension::slice(&index).to_vec();
                return Err(Error::invalid(format!(
                    "the gradient of `{name}` at {index:?} is {own}, and differences give {other}"
                )));
            }
        }
        Ok(())
    }
}
