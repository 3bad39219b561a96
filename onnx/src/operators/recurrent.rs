//! `RNN`, `GRU` and `LSTM`, each a loop over tensors for each direction.

use super::elementwise::hard_sigmoid;
use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    many("RNN", "activation_alpha activation_beta activations clip direction hidden_size layout", |node| {
        network(node, &Cell { activations: &["Tanh"], state_count: 1, step: simple_step })
    }),
    many(
        "GRU",
        "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        |node| network(node, &Cell { activations: &["Sigmoid", "Tanh"], state_count: 1, step: gru_step }),
    ),
    many(
        "LSTM",
        "activation_alpha activation_beta activations clip direction hidden_size layout input_forget",
        |node| network(node, &Cell { activations: &["Sigmoid", "Tanh", "Tanh"], state_count: 2, step: lstm_step }),
    ),
];

/// The position of the first initial state among the inputs, and that of an LSTM's peepholes.
const FIRST_STATE: usize = 5;
const PEEPHOLES: usize = 7;

struct Cell {
    /// The default activations of one direction.
    activations: &'static [&'static str],
    state_count: usize,
    /// Gives the next states, from the states and one row of the input.
    step: fn(&Direction<'_>, &[Tensor], &Tensor) -> Result<Vec<Tensor>>,
}

type Activation = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

/// The weights and activations of one direction.
struct Direction<'a> {
    node: &'a Node<'a>,
    number: usize,
    input_weight: Tensor,
    state_weight: Tensor,
    input_bias: Tensor,
    state_bias: Tensor,
    activations: &'a [Activation],
}

fn network(node: &Node<'_>, cell: &Cell) -> Result<Vec<Tensor>> {
    let runs_backwards: &[bool] = node
        .choice("direction", &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])])?;
    let is_batch_first = node.flag("layout")?;
    let batch_second = |x: Tensor| if is_batch_first { move_axis(&x, 0, 1) } else { Ok(x) };
    let x = batch_second(node.input(0)?)?;
    let [_, batch, _] = x.dims()?;
    let [_, _, width] = node.input(2)?.dims()?;
    let activations = activations(node, cell.activations, runs_backwards.len())?;

    let mut outputs = vec![Vec::new(); 1 + cell.state_count];
    for (number, &is_backwards) in runs_backwards.iter().enumerate() {
        let direction = Direction::new(node, number, &activations[number * cell.activations.len()..])?;
        let mut initial = Vec::new();
        for position in FIRST_STATE..FIRST_STATE + cell.state_count {
            initial.push(match node.optional_input(position)? {
                Some(states) => topi::broadcast_to(row(&batch_second(states)?, number)?, (&batch, &width))?,
                None => topi::full((&batch, &width), 0, x.dtype())?,
            });
        }
        let mut options = te::LoopOptions::new().reverse(is_backwards);
        if let Some(lengths) = node.optional_input(4)? {
            options = options.row_lengths(lengths);
        }
        let results = te::recur_with("network", initial, [&x], options, |states, rows| {
            let next = (cell.step)(&direction, states, &rows[0])?;
            Ok(te::Step::new(next.clone(), [next[0].clone()]))
        })?;
        for (of_directions, result) in outputs.iter_mut().zip(results.outputs.into_iter().chain(results.states)) {
            of_directions.push(result);
        }
    }

    // Each result has the directions just before the batch, or just after it if the batch is first.
    let joined = |of_directions: &Vec<Tensor>| {
        let joined = topi::stack(of_directions, -3)?;
        if is_batch_first { move_axis(&joined, joined.rank() - 2, 0) } else { Ok(joined) }
    };
    outputs.iter().map(joined).collect()
}

/// The activations of all directions. Each takes its parameters from the front of the lists that are left.
fn activations(node: &Node<'_>, defaults: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let names: Vec<&str> = match node.optional_attribute::<&[String]>("activations")? {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => defaults.repeat(directions),
    };
    ensure!(names.len() >= defaults.len() * directions, "it has too few activations");
    let mut alphas = node.attribute_or::<&[f64]>("activation_alpha", &[])?.iter().copied();
    let mut betas = node.attribute_or::<&[f64]>("activation_beta", &[])?.iter().copied();
    let mut activations: Vec<Activation> = Vec::new();
    for name in names {
        let mut alpha = |default: f64| alphas.next().unwrap_or(default);
        let mut beta = |default: f64| betas.next().unwrap_or(default);
        let with = |alpha: f64, beta: f64, function: fn(&Tensor, f64, f64) -> Result<Tensor>| -> Activation {
            Box::new(move |x| function(x, alpha, beta))
        };
        activations.push(match name.to_lowercase().as_str() {
            "sigmoid" => Box::new(|x| topi::sigmoid(x)),
            "tanh" => Box::new(|x| topi::tanh(x)),
            "relu" => Box::new(|x| topi::relu(x)),
            "softsign" => Box::new(|x| topi::softsign(x)),
            "softplus" => Box::new(|x| topi::softplus(x)),
            "leakyrelu" => with(alpha(0.01), 0.0, |x, slope, _| topi::leaky_relu(x, slope)),
            "thresholdedrelu" => with(alpha(1.0), 0.0, |x, threshold, _| topi::threshold(x, threshold, 0)),
            "elu" => with(alpha(1.0), 0.0, |x, scale, _| topi::elu(x, scale)),
            "hardsigmoid" => with(alpha(0.2), beta(0.5), hard_sigmoid),
            "affine" => with(alpha(1.0), beta(0.0), |x, scale, shift| map(x, |x| x * scale + shift)),
            "scaledtanh" => with(alpha(1.0), beta(1.0), |x, outer, inner| map(x, |x| (x * inner).tanh() * outer)),
            _ => bail!("the activation `{name}` is not supported"),
        });
    }
    Ok(activations)
}

impl<'a> Direction<'a> {
    fn new(node: &'a Node<'a>, number: usize, activations: &'a [Activation]) -> Result<Self> {
        let input_weight = row(&node.input(1)?, number)?;
        let [gate_width, _] = input_weight.dims()?;
        let biases = match node.optional_input(3)? {
            Some(biases) => row(&biases, number)?,
            None => topi::full(&gate_width * 2, 0, input_weight.dtype())?,
        };
        Ok(Self {
            node,
            number,
            input_weight,
            state_weight: row(&node.input(2)?, number)?,
            input_bias: part(&biases, 0, 0, &gate_width)?,
            state_bias: part(&biases, 0, &gate_width, &gate_width)?,
            activations,
        })
    }

    /// What all gates get from the input and the state, side by side.
    fn gate_inputs(&self, state: &Tensor, x: &Tensor) -> Result<Tensor> {
        let bias = topi::add(&self.input_bias, &self.state_bias)?;
        topi::add(topi::dense(x, &self.input_weight, Some(&bias))?, topi::dense(state, &self.state_weight, None)?)
    }

    /// The activation with this `number` of a gate's input, once that is clipped.
    fn activate(&self, number: usize, input: Tensor) -> Result<Tensor> {
        let limit = self.node.optional_attribute::<f64>("clip")?;
        self.activations[number](&limit.map_or(Ok(input.clone()), |limit| topi::clip(input, -limit, limit))?)
    }
}

fn simple_step(direction: &Direction<'_>, states: &[Tensor], x: &Tensor) -> Result<Vec<Tensor>> {
    Ok(vec![direction.activate(0, direction.gate_inputs(&states[0], x)?)?])
}

/// The gates are in the order update, reset, candidate.
fn gru_step(direction: &Direction<'_>, states: &[Tensor], x: &Tensor) -> Result<Vec<Tensor>> {
    let state = &states[0];
    let of_input = topi::split(topi::dense(x, &direction.input_weight, Some(&direction.input_bias))?, 3, 1)?;
    let of_state = topi::split(topi::dense(state, &direction.state_weight, Some(&direction.state_bias))?, 3, 1)?;
    let update = direction.activate(0, topi::add(&of_input[0], &of_state[0])?)?;
    let reset = direction.activate(0, topi::add(&of_input[1], &of_state[1])?)?;
    let remembered = if direction.node.flag("linear_before_reset")? {
        topi::multiply(reset, &of_state[2])?
    } else {
        let weight = topi::split(&direction.state_weight, 3, 0)?;
        let bias = topi::split(&direction.state_bias, 3, 0)?;
        topi::dense(topi::multiply(reset, state)?, &weight[2], Some(&bias[2]))?
    };
    let candidate = direction.activate(1, topi::add(&of_input[2], remembered)?)?;
    Ok(vec![zip([&update, &candidate, state], |[update, candidate, old]| candidate + update * (old - candidate))?])
}

/// The gates are in the order input, output, forget, candidate. The peepholes are in the order of the first three.
fn lstm_step(direction: &Direction<'_>, states: &[Tensor], x: &Tensor) -> Result<Vec<Tensor>> {
    let node = direction.node;
    let inputs = topi::split(direction.gate_inputs(&states[0], x)?, 4, 1)?;
    let peepholes =
        node.optional_input(PEEPHOLES)?.map(|all| topi::split(row(&all, direction.number)?, 3, 0)).transpose()?;
    let gate = |number: usize, cell: &Tensor| {
        let Some(peepholes) = &peepholes else { return direction.activate(0, inputs[number].clone()) };
        direction.activate(0, topi::add(&inputs[number], topi::multiply(&peepholes[number], cell)?)?)
    };
    let input_gate = gate(0, &states[1])?;
    let forget_gate = if node.flag("input_forget")? { topi::subtract(1, &input_gate)? } else { gate(2, &states[1])? };
    let candidate = direction.activate(1, inputs[3].clone())?;
    let cell = topi::add(topi::multiply(forget_gate, &states[1])?, topi::multiply(input_gate, candidate)?)?;
    Ok(vec![topi::multiply(gate(1, &cell)?, direction.activations[2](&cell)?)?, cell])
}
