//! Recurrent cells. A state is `[h, c]`, each `[batch, hidden]`; a sequence is a loop over `forward`.

use tenweft_abi::ensure;
use tenweft_te::same_size;

use super::member;
use crate::nn::{Init, Params};
use crate::prelude::*;

/// A long short-term memory cell, as PyTorch's `LSTMCell`.
#[derive(Clone, Debug)]
pub struct LstmCell {
    weight_ih: Tensor,
    weight_hh: Tensor,
    /// PyTorch's two, added once for all steps.
    bias: Tensor,
    hidden: usize,
}

impl LstmCell {
    /// Adds `name.weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`. Their rows are the input, forget, cell and output gates.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        let (rows, init) = (hidden.saturating_mul(4), Init::for_fan_in(hidden as f64));
        let mut add = |own, shape: &[usize]| params.add(&member(name, own), shape, init);
        let (weight_ih, weight_hh) = (add("weight_ih", &[rows, inputs])?, add("weight_hh", &[rows, hidden])?);
        Ok(Self { weight_ih, weight_hh, bias: add("bias_ih", &[rows])? + add("bias_hh", &[rows])?, hidden })
    }

    /// The state before the first step.
    pub fn zero_state(&self, batch: impl Into<Size>) -> Result<[Tensor; 2]> {
        zero_state(batch.into(), self.hidden)
    }

    /// The state after `x: [batch, inputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>, state: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        check_state(x.as_ref(), state, self.hidden)?;
        let [h, c] = state;
        let sums =
            topi::add(topi::dense(x, &self.weight_ih, Some(&self.bias))?, topi::dense(h, &self.weight_hh, None)?)?;
        let gates = topi::split(sums, 4, 1)?;
        let c = topi::sigmoid(&gates[1])? * c + topi::sigmoid(&gates[0])? * topi::tanh(&gates[2])?;
        Ok([topi::sigmoid(&gates[3])? * topi::tanh(&c)?, c])
    }
}

/// The cell of PyTorch's extension tutorial: an LSTM without a forget gate, whose candidate goes through an ELU.
#[derive(Clone, Debug)]
pub struct LltmCell {
    weights: Tensor,
    bias: Tensor,
    hidden: usize,
}

impl LltmCell {
    /// Adds `name.weights: [3 * hidden, hidden + inputs]` and `name.bias`. Their rows are the input gate, output gate and candidate.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        let (rows, init) = (hidden.saturating_mul(3), Init::for_fan_in(hidden as f64));
        let weights = params.add(&member(name, "weights"), (rows, hidden.saturating_add(inputs)), init)?;
        Ok(Self { weights, bias: params.add(&member(name, "bias"), rows, init)?, hidden })
    }

    /// The state before the first step.
    pub fn zero_state(&self, batch: impl Into<Size>) -> Result<[Tensor; 2]> {
        zero_state(batch.into(), self.hidden)
    }

    /// The state after `x: [batch, inputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>, state: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        check_state(x.as_ref(), state, self.hidden)?;
        let [h, c] = state;
        let joined = topi::concatenate([h, x.as_ref()], 1)?;
        let gates = topi::split(topi::dense(joined, &self.weights, Some(&self.bias))?, 3, 1)?;
        let c = c + topi::elu(&gates[2], 1.0)? * topi::sigmoid(&gates[0])?;
        Ok([topi::tanh(&c)? * topi::sigmoid(&gates[1])?, c])
    }
}

fn zero_state(batch: Size, hidden: usize) -> Result<[Tensor; 2]> {
    let zeros = topi::full((batch, hidden), 0.0, DType::F32)?;
    Ok([zeros.clone(), zeros])
}

/// Checks that the state fits `x`, so that the cells' `+` and `*` cannot panic.
fn check_state(x: &Tensor, state: &[Tensor; 2], hidden: usize) -> Result<()> {
    let [batch, _] = x.dims()?;
    for part in state {
        let mismatch = || format!("for the input {x}, the state {part} must have the shape [{batch}, {hidden}]");
        ensure!(part.rank() == 2, "{}", mismatch());
        same_size(&part.shape()[0], &batch, mismatch)?;
        same_size(&part.shape()[1], &hidden.into(), mismatch)?;
    }
    Ok(())
}
