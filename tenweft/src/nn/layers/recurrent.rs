//! Recurrent networks: layers of [`cells`](super::cells), each of which one loop runs over a sequence of any length.

use tenweft_abi::ensure;
use tenweft_te::{LoopOptions, Step, same_size};

use super::Dropout;
use super::cells::{CellLayout, GruCell, LltmCell, LstmCell};
use crate::nn::Params;
use crate::prelude::*;

/// The options of [`Lstm::new_with`], [`Gru::new_with`] and [`Lltm::new_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RecurrentOptions {
    layers: usize,
    bidirectional: bool,
    batch_first: bool,
    bias: bool,
    dropout: f64,
}

impl Default for RecurrentOptions {
    fn default() -> Self {
        Self { layers: 1, bidirectional: false, batch_first: false, bias: true, dropout: 0.0 }
    }
}

impl RecurrentOptions {
    /// The default options: one layer, one direction, biases, no dropout, and the batch as the second axis.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of layers, each of which reads the hidden states of the layer before it.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Sets whether each layer has a second cell, which goes from the end of the sequence to its start.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { bidirectional, ..self }
    }

    /// Sets whether sequences are `[batch, length, width]`. The shape of a state stays as it is.
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self { batch_first, ..self }
    }

    /// Sets whether the cells have biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Sets the probability of dropout between layers, in training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}

/// A long short-term memory network, like PyTorch's `LSTM`.
#[derive(Clone, Debug)]
pub struct Lstm(Network);

impl Lstm {
    /// Adds the parameters of [`LstmCell`], with `_l0` at the end of their names.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::new_with(params, name, inputs, hidden, RecurrentOptions::new())
    }

    /// Like [`Self::new`], with options. Further layers' parameters end in `_l1` and so on, and those of the second
    /// direction in `_l0_reverse`.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        inputs: usize,
        hidden: usize,
        options: RecurrentOptions,
    ) -> Result<Self> {
        let new_cell: NewCell = |params, layout| LstmCell::with_layout(params, layout).map(Cell::Lstm);
        Network::new(params, name, inputs, hidden, options, new_cell).map(Self)
    }

    /// Runs over `x: [length, batch, inputs]` from a state of zeros.
    ///
    /// Gives the last layer's hidden states, which are `[length, batch, directions * hidden]`, and the last state.
    /// That is `[h, c]`, each of the shape `[layers * directions, batch, hidden]`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<(Tensor, [Tensor; 2])> {
        self.forward_with(x, None, None)
    }

    /// Like [`Self::forward`], from a given `state`, and with a length for each sequence of the batch.
    ///
    /// As with PyTorch's packed sequences, what lies past a sequence's length is ignored, and its outputs there are zeros.
    pub fn forward_with(
        &self,
        x: impl AsRef<Tensor>,
        state: Option<&[Tensor; 2]>,
        lengths: Option<&Tensor>,
    ) -> Result<(Tensor, [Tensor; 2])> {
        let (outputs, last) = self.0.forward(x.as_ref(), state.map(|state| &state[..]), lengths)?;
        Ok((outputs, [last[0].clone(), last[1].clone()]))
    }
}

/// A network of gated recurrent units, like PyTorch's `GRU`.
#[derive(Clone, Debug)]
pub struct Gru(Network);

impl Gru {
    /// Adds the parameters of [`GruCell`], with `_l0` at the end of their names.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::new_with(params, name, inputs, hidden, RecurrentOptions::new())
    }

    /// Like [`Self::new`], with options. Further layers' parameters end in `_l1` and so on, and those of the second
    /// direction in `_l0_reverse`.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        inputs: usize,
        hidden: usize,
        options: RecurrentOptions,
    ) -> Result<Self> {
        let new_cell: NewCell = |params, layout| GruCell::with_layout(params, layout).map(Cell::Gru);
        Network::new(params, name, inputs, hidden, options, new_cell).map(Self)
    }

    /// Runs over `x: [length, batch, inputs]` from a state of zeros.
    ///
    /// Gives the last layer's hidden states, which are `[length, batch, directions * hidden]`, and the last state.
    /// That has the shape `[layers * directions, batch, hidden]`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<(Tensor, Tensor)> {
        self.forward_with(x, None, None)
    }

    /// Like [`Self::forward`], from a given `state`, and with a length for each sequence of the batch.
    ///
    /// As with PyTorch's packed sequences, what lies past a sequence's length is ignored, and its outputs there are zeros.
    pub fn forward_with(
        &self,
        x: impl AsRef<Tensor>,
        state: Option<&Tensor>,
        lengths: Option<&Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let (outputs, last) = self.0.forward(x.as_ref(), state.map(std::slice::from_ref), lengths)?;
        Ok((outputs, last[0].clone()))
    }
}

/// A network of [`LltmCell`]s, which is used as an [`Lstm`] is.
#[derive(Clone, Debug)]
pub struct Lltm(Network);

impl Lltm {
    /// Adds the parameters of [`LltmCell`], with `_l0` at the end of their names.
    pub fn new(params: &mut Params, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::new_with(params, name, inputs, hidden, RecurrentOptions::new())
    }

    /// Like [`Self::new`], with options. Further layers' parameters end in `_l1` and so on, and those of the second
    /// direction in `_l0_reverse`.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        inputs: usize,
        hidden: usize,
        options: RecurrentOptions,
    ) -> Result<Self> {
        let new_cell: NewCell = |params, layout| LltmCell::with_layout(params, layout).map(Cell::Lltm);
        Network::new(params, name, inputs, hidden, options, new_cell).map(Self)
    }

    /// Runs over `x: [length, batch, inputs]` from a state of zeros.
    ///
    /// Gives the last layer's hidden states, which are `[length, batch, directions * hidden]`, and the last state.
    /// That is `[h, c]`, each of the shape `[layers * directions, batch, hidden]`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<(Tensor, [Tensor; 2])> {
        self.forward_with(x, None, None)
    }

    /// Like [`Self::forward`], from a given `state`, and with a length for each sequence of the batch.
    ///
    /// As with PyTorch's packed sequences, what lies past a sequence's length is ignored, and its outputs there are zeros.
    pub fn forward_with(
        &self,
        x: impl AsRef<Tensor>,
        state: Option<&[Tensor; 2]>,
        lengths: Option<&Tensor>,
    ) -> Result<(Tensor, [Tensor; 2])> {
        let (outputs, last) = self.0.forward(x.as_ref(), state.map(|state| &state[..]), lengths)?;
        Ok((outputs, [last[0].clone(), last[1].clone()]))
    }
}

#[derive(Clone, Debug)]
enum Cell {
    Lstm(LstmCell),
    Gru(GruCell),
    Lltm(LltmCell),
}

type NewCell = fn(&mut Params, &CellLayout<'_>) -> Result<Cell>;

impl Cell {
    /// The number of tensors in the state. The first is the hidden state.
    fn state_parts(&self) -> usize {
        if matches!(self, Self::Gru(_)) { 1 } else { 2 }
    }

    fn step(&self, x: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
        let pair = || [state[0].clone(), state[1].clone()];
        Ok(match self {
            Self::Lstm(cell) => cell.forward(x, &pair())?.to_vec(),
            Self::Gru(cell) => vec![cell.forward(x, &state[0])?],
            Self::Lltm(cell) => cell.forward(x, &pair())?.to_vec(),
        })
    }
}

#[derive(Clone, Debug)]
struct Network {
    /// The name of the loops.
    name: String,
    /// The cells by layer, and within a layer by direction.
    cells: Vec<Cell>,
    directions: usize,
    inputs: usize,
    hidden: usize,
    batch_first: bool,
    dropout: Dropout,
}

impl Network {
    fn new(
        params: &mut Params,
        name: &str,
        inputs: usize,
        hidden: usize,
        options: RecurrentOptions,
        new_cell: NewCell,
    ) -> Result<Self> {
        ensure!(options.layers > 0, "`{name}`: a recurrent network needs at least one layer");
        let dropout = Dropout::new(params, options.dropout).map_err(|error| error.context(format!("`{name}`")))?;
        let endings: &[&str] = if options.bidirectional { &["", "_reverse"] } else { &[""] };
        let mut cells = Vec::new();
        for layer in 0..options.layers {
            let inputs = if layer == 0 { inputs } else { hidden.saturating_mul(endings.len()) };
            for ending in endings {
                let suffix = &format!("_l{layer}{ending}");
                cells.push(new_cell(params, &CellLayout { name, suffix, inputs, hidden, has_bias: options.bias })?);
            }
        }
        let name = if name.is_empty() { "rnn" } else { name }.to_owned();
        Ok(Self { name, cells, directions: endings.len(), inputs, hidden, batch_first: options.batch_first, dropout })
    }

    fn forward(&self, x: &Tensor, state: Option<&[Tensor]>, lengths: Option<&Tensor>) -> Result<(Tensor, Vec<Tensor>)> {
        let mut sequence = self.by_steps(x, lengths)?;
        let batch = sequence.shape()[1].clone();
        let mut last_states = Vec::new();
        for (layer, cells) in self.cells.chunks(self.directions).enumerate() {
            if layer > 0 {
                sequence = self.dropout.forward(sequence)?;
            }
            let mut outputs = Vec::new();
            for (direction, cell) in cells.iter().enumerate() {
                let initial = self.initial_state(layer * self.directions + direction, &batch, state)?;
                let mut options = LoopOptions::new().reverse(direction == 1);
                if let Some(lengths) = lengths {
                    options = options.row_lengths(lengths);
                }
                let results = te::recur_with(&self.name, initial, [&sequence], options, |state, rows| {
                    let next = cell.step(&rows[0], state)?;
                    Ok(Step::new(next.clone(), [next[0].clone()]))
                })?;
                outputs.extend(results.outputs);
                last_states.push(results.states);
            }
            sequence = if outputs.len() == 1 { outputs.remove(0) } else { topi::concatenate(outputs, 2)? };
        }

        let mut last = Vec::new();
        for part in 0..self.cells[0].state_parts() {
            last.push(topi::stack(last_states.iter().map(|state| &state[part]), 0)?);
        }
        Ok((if self.batch_first { topi::transpose(sequence, [1, 0, 2])? } else { sequence }, last))
    }

    /// `x` as `[length, batch, inputs]`, with zeros past the `lengths`, so that no padding can spoil a gradient.
    fn by_steps(&self, x: &Tensor, lengths: Option<&Tensor>) -> Result<Tensor> {
        let axes = if self.batch_first { "batch, length" } else { "length, batch" };
        let mismatch = || format!("`{}`: the input {x} must be f32[{axes}, {}]", self.name, self.inputs);
        ensure!(x.rank() == 3 && x.dtype() == DType::F32, "{}", mismatch());
        same_size(&x.shape()[2], &self.inputs.into(), mismatch)?;
        let sequence = if self.batch_first { topi::transpose(x, [1, 0, 2])? } else { x.clone() };
        let Some(lengths) = lengths else { return Ok(sequence) };

        let mismatch = || format!("`{}`: {lengths} must have a length for each sequence of {x}", self.name);
        ensure!(lengths.rank() == 1, "{}", mismatch());
        same_size(&lengths.shape()[0], &sequence.shape()[1], mismatch)?;
        te::compute("unpadded", sequence.shape(), |[position, row, feature]| {
            sequence.at((position, row, feature)).when(lengths.at(row).greater(position), 0.0)
        })
    }

    /// The state that the cell with this `number` starts from: its part of `given`, or else zeros.
    fn initial_state(&self, number: usize, batch: &Size, given: Option<&[Tensor]>) -> Result<Vec<Tensor>> {
        let Some(given) = given else {
            return Ok(vec![topi::full((batch, self.hidden), 0.0, DType::F32)?; self.cells[number].state_parts()]);
        };
        let wanted = [self.cells.len().into(), batch.clone(), self.hidden.into()];
        let mut state = Vec::new();
        for part in given {
            let mismatch = || format!("`{}`: the state {part} must be f32{wanted:?}", self.name);
            ensure!(part.rank() == 3 && part.dtype() == DType::F32, "{}", mismatch());
            let mut rows = batch.clone();
            for (size, wanted_size) in part.shape().iter().zip(&wanted) {
                rows = rows.checked_with(&same_size(size, wanted_size, mismatch)?);
            }
            state.push(te::compute(part.name(), (rows, self.hidden), |[row, unit]| part.at((number, row, unit)))?);
        }
        Ok(state)
    }
}
