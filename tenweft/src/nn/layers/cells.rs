//! Recurrent cells. A cell's state is `[h, c]`: the hidden state and the cell state, each of the shape
//! `[batch, hidden]`. To process a sequence, call `forward` in a loop.

use tenweft_abi::ensure;
use tenweft_te::same_size;

use super::member;
use crate::nn::{Init, Params};
use crate::prelude::*;

/// A long short-term memory cell, like PyTorch's `LSTMCell`.
#[derive(Clone, Debug)]
pub struct LstmCell {
    weight_ih: Tensor,
    weight_hh: Tensor,
    /// The sum of PyTorch's two biases, which is computed once for all steps.
    bias: Tensor,
    hidden: usize,
}

impl LstmCell {
    /// Adds the parameters `name.weight_ih`, `name.weight_hh`, `name.bias_ih` and `name.bias_hh`.
    ///
    /// The rows of each parameter are those of the input, forget, cell and output gates, in that order.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        let rows = hidden.saturating_mul(4);
        let init = Init::for_fan_in(hidden as f64);
        let weight_ih = params.add(&member(name, "weight_ih"), (rows, inputs), init)?;
        let weight_hh = params.add(&member(name, "weight_hh"), (rows, hidden), init)?;
        let bias_ih = params.add(&member(name, "bias_ih"), rows, init)?;
        let bias_hh = params.add(&member(name, "bias_hh"), rows, init)?;
        Ok(Self { weight_ih, weight_hh, bias: bias_ih + bias_hh, hidden })
    }

    /// The state before the first step, which is all zeros.
    pub fn zero_state(&self, batch: impl Into<Size>) -> Result<[Tensor; 2]> {
        zero_state(batch.into(), self.hidden)
    }

    /// Takes one step: gives the state that follows `state` after the input `x: [batch, inputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>, state: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        check_state(x.as_ref(), state, self.hidden)?;
        let [h, c] = state;
        let from_input = topi::dense(x, &self.weight_ih, Some(&self.bias))?;
        let from_state = topi::dense(h, &self.weight_hh, None)?;
        let gates = topi::split(topi::add(from_input, from_state)?, 4, 1)?;
        let forget_gate = topi::sigmoid(&gates[1])?;
        let remembered = forget_gate * c;
        let input_gate = topi::sigmoid(&gates[0])?;
        let candidate = topi::tanh(&gates[2])?;
        let next_c = remembered + input_gate * candidate;
        let output_gate = topi::sigmoid(&gates[3])?;
        let next_h = output_gate * topi::tanh(&next_c)?;
        Ok([next_h, next_c])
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
    /// Adds the parameters `name.weights: [3 * hidden, hidden + inputs]` and `name.bias`.
    ///
    /// The rows of each parameter are those of the input gate, the output gate and the candidate, in that order.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        let rows = hidden.saturating_mul(3);
        let init = Init::for_fan_in(hidden as f64);
        let weights = params.add(&member(name, "weights"), (rows, hidden.saturating_add(inputs)), init)?;
        let bias = params.add(&member(name, "bias"), rows, init)?;
        Ok(Self { weights, bias, hidden })
    }

    /// The state before the first step, which is all zeros.
    pub fn zero_state(&self, batch: impl Into<Size>) -> Result<[Tensor; 2]> {
        zero_state(batch.into(), self.hidden)
    }

    /// Takes one step: gives the state that follows `state` after the input `x: [batch, inputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>, state: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        check_state(x.as_ref(), state, self.hidden)?;
        let [h, c] = state;
        let joined = topi::concatenate([h, x.as_ref()], 1)?;
        let gates = topi::split(topi::dense(joined, &self.weights, Some(&self.bias))?, 3, 1)?;
        let candidate = topi::elu(&gates[2], 1.0)?;
        let input_gate = topi::sigmoid(&gates[0])?;
        let next_c = c + candidate * input_gate;
        let activation = topi::tanh(&next_c)?;
        let output_gate = topi::sigmoid(&gates[1])?;
        Ok([activation * output_gate, next_c])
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
