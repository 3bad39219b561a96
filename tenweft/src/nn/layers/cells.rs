//! Recurrent cells, which take one step. Each part of a cell's state has the shape `[batch, hidden]`.
//!
//! [`recurrent`](super::recurrent) runs the cells over whole sequences.

use tenweft_abi::ensure;
use tenweft_te::same_size;

use super::member;
use crate::nn::{Init, Params};
use crate::prelude::*;

/// What a cell's parameters are called, and which sizes they have.
pub(super) struct CellLayout<'a> {
    pub name: &'a str,
    /// What each parameter's name ends with, such as `_l0` in the first layer of a network.
    pub suffix: &'a str,
    pub inputs: usize,
    pub hidden: usize,
    pub has_bias: bool,
}

impl<'a> CellLayout<'a> {
    fn alone(name: &'a str, inputs: usize, hidden: usize) -> Self {
        Self { name, suffix: "", inputs, hidden, has_bias: true }
    }

    /// Adds a weight with `hidden` rows for each of the `gates`.
    fn weight(&self, params: &mut Params, name: &str, gates: usize, columns: usize) -> Result<Tensor> {
        self.add(params, name, &[self.hidden.saturating_mul(gates), columns])
    }

    fn bias(&self, params: &mut Params, name: &str, gates: usize) -> Result<Option<Tensor>> {
        if self.has_bias { self.add(params, name, &[self.hidden.saturating_mul(gates)]).map(Some) } else { Ok(None) }
    }

    fn add(&self, params: &mut Params, name: &str, shape: &[usize]) -> Result<Tensor> {
        params.add(&member(self.name, &format!("{name}{}", self.suffix)), shape, Init::for_fan_in(self.hidden as f64))
    }
}

/// A long short-term memory cell, like PyTorch's `LSTMCell`. Its state is `[h, c]`: the hidden state and the cell state.
#[derive(Clone, Debug)]
pub struct LstmCell {
    weight_ih: Tensor,
    weight_hh: Tensor,
    /// The sum of PyTorch's two biases, which is computed once for all steps.
    bias: Option<Tensor>,
    hidden: usize,
}

impl LstmCell {
    /// Adds the parameters `name.weight_ih`, `name.weight_hh`, `name.bias_ih` and `name.bias_hh`.
    ///
    /// The rows of each parameter are those of the input, forget, cell and output gates, in that order.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::with_layout(params, &CellLayout::alone(name, inputs, hidden))
    }

    pub(super) fn with_layout(params: &mut Params, layout: &CellLayout<'_>) -> Result<Self> {
        let weight_ih = layout.weight(params, "weight_ih", 4, layout.inputs)?;
        let weight_hh = layout.weight(params, "weight_hh", 4, layout.hidden)?;
        let biases = layout.bias(params, "bias_ih", 4)?.zip(layout.bias(params, "bias_hh", 4)?);
        Ok(Self { weight_ih, weight_hh, bias: biases.map(|(ih, hh)| ih + hh), hidden: layout.hidden })
    }

    /// The state before the first step, which is all zeros.
    pub fn zero_state(&self, batch: impl Into<Size>) -> Result<[Tensor; 2]> {
        let zeros = zeros(batch.into(), self.hidden)?;
        Ok([zeros.clone(), zeros])
    }

    /// Takes one step: gives the state that follows `state` after the input `x: [batch, inputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>, state: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        check_state(x.as_ref(), state, self.hidden)?;
        let [h, c] = state;
        let from_input = topi::dense(x, &self.weight_ih, self.bias.as_ref())?;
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

/// A gated recurrent unit, like PyTorch's `GRUCell`. Its state is the hidden state alone.
#[derive(Clone, Debug)]
pub struct GruCell {
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Option<Tensor>,
    bias_hh: Option<Tensor>,
    hidden: usize,
}

impl GruCell {
    /// Adds the parameters `name.weight_ih`, `name.weight_hh`, `name.bias_ih` and `name.bias_hh`.
    ///
    /// The rows of each parameter are those of the reset gate, the update gate and the candidate, in that order.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::with_layout(params, &CellLayout::alone(name, inputs, hidden))
    }

    pub(super) fn with_layout(params: &mut Params, layout: &CellLayout<'_>) -> Result<Self> {
        Ok(Self {
            weight_ih: layout.weight(params, "weight_ih", 3, layout.inputs)?,
            weight_hh: layout.weight(params, "weight_hh", 3, layout.hidden)?,
            bias_ih: layout.bias(params, "bias_ih", 3)?,
            bias_hh: layout.bias(params, "bias_hh", 3)?,
            hidden: layout.hidden,
        })
    }

    /// The state before the first step, which is all zeros.
    pub fn zero_state(&self, batch: impl Into<Size>) -> Result<Tensor> {
        zeros(batch.into(), self.hidden)
    }

    /// Takes one step: gives the state that follows `h` after the input `x: [batch, inputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>, h: impl AsRef<Tensor>) -> Result<Tensor> {
        let h = h.as_ref();
        check_state(x.as_ref(), std::slice::from_ref(h), self.hidden)?;
        let from_input = topi::split(topi::dense(x, &self.weight_ih, self.bias_ih.as_ref())?, 3, 1)?;
        let from_state = topi::split(topi::dense(h, &self.weight_hh, self.bias_hh.as_ref())?, 3, 1)?;
        let reset_gate = topi::sigmoid(&from_input[0] + &from_state[0])?;
        let update_gate = topi::sigmoid(&from_input[1] + &from_state[1])?;
        let candidate = topi::tanh(&from_input[2] + reset_gate * &from_state[2])?;
        Ok(&candidate + update_gate * (h - &candidate))
    }
}

/// The cell of PyTorch's extension tutorial: an LSTM without a forget gate, whose candidate goes through an ELU.
#[derive(Clone, Debug)]
pub struct LltmCell {
    weights: Tensor,
    bias: Option<Tensor>,
    hidden: usize,
}

impl LltmCell {
    /// Adds the parameters `name.weights: [3 * hidden, hidden + inputs]` and `name.bias`.
    ///
    /// The rows of each parameter are those of the input gate, the output gate and the candidate, in that order.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::with_layout(params, &CellLayout::alone(name, inputs, hidden))
    }

    pub(super) fn with_layout(params: &mut Params, layout: &CellLayout<'_>) -> Result<Self> {
        let weights = layout.weight(params, "weights", 3, layout.hidden.saturating_add(layout.inputs))?;
        Ok(Self { weights, bias: layout.bias(params, "bias", 3)?, hidden: layout.hidden })
    }

    /// The state before the first step, which is all zeros.
    pub fn zero_state(&self, batch: impl Into<Size>) -> Result<[Tensor; 2]> {
        let zeros = zeros(batch.into(), self.hidden)?;
        Ok([zeros.clone(), zeros])
    }

    /// Takes one step: gives the state that follows `state` after the input `x: [batch, inputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>, state: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        check_state(x.as_ref(), state, self.hidden)?;
        let [h, c] = state;
        let joined = topi::concatenate([h, x.as_ref()], 1)?;
        let gates = topi::split(topi::dense(joined, &self.weights, self.bias.as_ref())?, 3, 1)?;
        let candidate = topi::elu(&gates[2], 1.0)?;
        let input_gate = topi::sigmoid(&gates[0])?;
        let next_c = c + candidate * input_gate;
        let activation = topi::tanh(&next_c)?;
        let output_gate = topi::sigmoid(&gates[1])?;
        Ok([activation * output_gate, next_c])
    }
}

fn zeros(batch: Size, hidden: usize) -> Result<Tensor> {
    topi::full((batch, hidden), 0.0, DType::F32)
}

/// Checks that the state fits `x`, so that the cells' `+` and `*` cannot panic.
fn check_state(x: &Tensor, state: &[Tensor], hidden: usize) -> Result<()> {
    let [batch, _] = x.dims()?;
    for part in state {
        let mismatch = || format!("for the input {x}, the state {part} must have the shape [{batch}, {hidden}]");
        ensure!(part.rank() == 2, "{}", mismatch());
        same_size(&part.shape()[0], &batch, mismatch)?;
        same_size(&part.shape()[1], &hidden.into(), mismatch)?;
    }
    Ok(())
}
