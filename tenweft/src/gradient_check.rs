//! Compares [`te::grad`](crate::te::grad) with finite differences.

use ndarray::{ArrayD, Dimension};
use tenweft_abi::{DType, HostArray, Result, Scalar, ensure};
use tenweft_runtime::NdArray;
use tenweft_te::ir::Graph;
use tenweft_te::{Tensor, grad};

use crate::{Device, Module, compile};

/// The gradients of one tensor, computed both by `te::grad` and by finite differences. [`check_gradients`] makes them.
#[derive(Clone, Debug)]
pub struct GradientCheck {
    names: Vec<String>,
    analytic: Vec<ArrayD<f64>>,
    numerical: Vec<ArrayD<f64>>,
}

/// Computes the gradient of the sum of `y` with respect to each of the `inputs` that holds floats, both by `te::grad`
/// and by central differences.
///
/// `inputs` must have every placeholder and param that `y` needs, with its value. The check computes `y` twice for each
/// element of the inputs. The differences are good to about 1e-9 in `f64` and to 1e-3 in `f32`, unless an element is
/// near a kink.
///
/// ```
/// use tenweft::ndarray::array;
/// use tenweft::prelude::*;
///
/// let cpu = Device::open("cpu")?;
/// let x = te::placeholder("x", 3, DType::F64)?;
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
    let mut tensors = Vec::new();
    let mut arrays = Vec::new();
    for (tensor, array) in inputs {
        tensors.push(tensor.as_ref().clone());
        arrays.push(array.as_ref().to_device(device)?);
    }
    compute_both_ways(y.as_ref(), &tensors, arrays, device)
}

/// `arrays` holds the value of each of the `tensors`, on the device.
fn compute_both_ways(y: &Tensor, tensors: &[Tensor], arrays: Vec<NdArray>, device: &Device) -> Result<GradientCheck> {
    Graph::check_is_local(std::slice::from_ref(y), "a gradient check")?;
    let float_inputs: Vec<usize> = (0..tensors.len()).filter(|&input| tensors[input].dtype().is_float()).collect();

    let gradients = grad(y, float_inputs.iter().map(|&input| &tensors[input]))?;
    let gradient_arrays = compile(tensors, gradients, device)?.run(&arrays)?;
    let analytic = gradient_arrays.iter().map(widened).collect::<Result<_>>()?;

    let mut differences = Differences { forward: compile(tensors, [y], device)?, arrays, device };
    let mut names = Vec::new();
    let mut numerical = Vec::new();
    for input in float_inputs {
        names.push(tensors[input].name().to_owned());
        numerical.push(differences.gradient(input)?);
    }
    Ok(GradientCheck { names, analytic, numerical })
}

/// Estimates gradients by moving one element of one input at a time.
struct Differences<'a> {
    /// The module that computes `y`.
    forward: Module,
    /// The inputs of `forward`.
    arrays: Vec<NdArray>,
    device: &'a Device,
}

/// The value of `y` for one value of the element that is moved.
struct Sample {
    /// The element's value, after rounding to its dtype.
    x: f64,
    y: ArrayD<f64>,
}

impl Differences<'_> {
    /// The gradient for the input at this position. The input has its old values again afterwards.
    fn gradient(&mut self, input: usize) -> Result<ArrayD<f64>> {
        let mut values = self.arrays[input].host()?.try_clone()?;
        let mut slopes = ArrayD::zeros(values.shape());
        for (element, slope) in slopes.iter_mut().enumerate() {
            let middle = values.get(element).to_f64();
            let step = relative_step(values.dtype()) * middle.abs().max(1.0);
            let above = self.sample(input, &mut values, element, middle + step)?;
            let below = self.sample(input, &mut values, element, middle - step)?;
            *slope = total_change(&below.y, &above.y) / (above.x - below.x);
            values.set(element, Scalar::Float(middle));
        }
        self.arrays[input] = NdArray::from_host(values).moved_to(self.device)?;
        Ok(slopes)
    }

    /// Sets one element of `values` to `x`, and computes `y` with `values` as the input at this position.
    fn sample(&mut self, input: usize, values: &mut HostArray, element: usize, x: f64) -> Result<Sample> {
        values.set(element, Scalar::Float(x));
        self.arrays[input] = NdArray::from_host(values.try_clone()?).moved_to(self.device)?;
        let outputs = self.forward.run(&self.arrays)?;
        Ok(Sample { x: values.get(element).to_f64(), y: widened(&outputs[0])? })
    }
}

/// The step is about the cube root of the dtype's precision, which balances the errors of rounding and of curvature.
fn relative_step(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-5,
        DType::F32 => 5e-3,
        _ => 0.1,
    }
}

/// The change in an array's sum. The change is taken element by element, so that a large or infinite element that
/// stays the same does not swallow the changes of the other elements.
fn total_change(from: &ArrayD<f64>, to: &ArrayD<f64>) -> f64 {
    let changed = from.iter().zip(to).filter(|(old, new)| old != new);
    changed.map(|(old, new)| new - old).sum()
}

/// Copies an array to the host, as `f64`.
fn widened(array: &NdArray) -> Result<ArrayD<f64>> {
    let host = array.host()?;
    let mut wide = ArrayD::zeros(array.shape());
    for (position, value) in wide.iter_mut().enumerate() {
        *value = host.get(position).to_f64();
    }
    Ok(wide)
}

impl GradientCheck {
    /// The gradients that `te::grad` gives, one for each input that holds floats.
    pub fn analytic(&self) -> &[ArrayD<f64>] {
        &self.analytic
    }

    /// The gradients that the differences give, one for each input that holds floats.
    pub fn numerical(&self) -> &[ArrayD<f64>] {
        &self.numerical
    }

    /// Checks that the analytic and the numerical gradients differ nowhere by more than `tolerance * (1 +
    /// |numerical|)`. The error names the first element where they do.
    pub fn require(&self, tolerance: f64) -> Result<()> {
        for (input, name) in self.names.iter().enumerate() {
            for ((index, analytic), numerical) in self.analytic[input].indexed_iter().zip(&self.numerical[input]) {
                let is_close = (analytic - numerical).abs() <= tolerance * (1.0 + numerical.abs());
                let index = index.slice();
                ensure!(
                    is_close,
                    "the gradient of `{name}` at {index:?} is {analytic}, and differences give {numerical}"
                );
            }
        }
        Ok(())
    }
}
