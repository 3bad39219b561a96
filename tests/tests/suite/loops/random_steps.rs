//! A loop with a random step agrees with the same step unrolled, in values and in first and second gradients.
//!
//! `GRAPHS` and `SEED` in the environment override the number of steps that are tried, and the seed.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenweft::prelude::*;
use tenweft::te::{LoopOptions, Step};
use tenweft_tests::{gpus, present, setting};

use super::{arrays_for, evaluate, fault, input, run};

const KINDS: u8 = 14;

#[derive(Clone, Debug)]
struct Problem {
    /// For each operation, its kind and the choices of its two operands.
    operations: Vec<[u8; 3]>,
    /// The choices of the two next states and of the output.
    results: [u8; 3],
    length: usize,
    batch: usize,
    width: usize,
    is_reversed: bool,
}

/// Given the states and a row, gives the next states and then an output.
type StepFunction<'a> = &'a dyn Fn(&[Tensor], &Tensor) -> Result<Vec<Tensor>>;

/// A loop, or its unrolled form. Gives the last states, and then the stacked output.
type Looper = fn(&[Tensor], &Tensor, bool, StepFunction<'_>) -> Result<Vec<Tensor>>;

fn looped(states: &[Tensor], sequence: &Tensor, is_reversed: bool, step: StepFunction<'_>) -> Result<Vec<Tensor>> {
    let options = LoopOptions::new().reverse(is_reversed);
    let results = te::recur_with("loop", states, [sequence], options, |states, rows| {
        let mut next = step(states, &rows[0])?;
        let output = next.pop();
        Ok(Step::new(next, output))
    })?;
    Ok([results.states, results.outputs].concat())
}

fn unrolled(states: &[Tensor], sequence: &Tensor, is_reversed: bool, step: StepFunction<'_>) -> Result<Vec<Tensor>> {
    let length = sequence.shape()[0].as_usize().unwrap();
    let mut states = states.to_vec();
    let mut outputs = vec![None; length];
    for count in 0..length {
        let position = if is_reversed { length - 1 - count } else { count };
        let row = te::compute("row", &sequence.shape()[1..], |[i, j]| sequence.at((position, i, j)))?;
        states = step(&states, &row)?;
        outputs[position] = states.pop();
    }
    states.push(if length == 0 { sequence.clone() } else { topi::stack(outputs.into_iter().flatten(), 0)? });
    Ok(states)
}

/// Every tensor of a step has the shape `[batch, width]`.
fn operate(kind: u8, a: &Tensor, b: &Tensor, weights: &[Tensor; 3], looper: Looper) -> Result<Tensor> {
    let [square, wide, bias] = weights;
    match kind {
        0 => topi::add(a, b),
        1 => topi::multiply(topi::sin(a)?, b),
        2 => topi::tanh(a),
        3 => topi::tanh(topi::matmul(a, square)?),
        4 => topi::sigmoid(topi::dense(topi::concatenate([a, b], 1)?, wide, Some(bias))?),
        5 => topi::multiply(a, bias),
        6 => topi::softmax(a, 1),
        7 => topi::subtract(a, topi::mean(b, 0, true)?),
        8 => topi::sin(topi::cumsum(a, 1)? * 0.3),
        9 => topi::flip(a, 0),
        10 => te::compute("lookup", a.shape(), |[i, j]| square.at((a.at((i, j)).greater(-99.0).cast(DType::I32), j))),
        11 => topi::broadcast_to(bias, a.shape()),
        12 => te::compute("choice", a.shape(), |[i, j]| a.at((i, j)).when(j.greater(0), b.at((i, j)).cos())),
        _ => {
            let inner = |states: &[Tensor], row: &Tensor| {
                let next = topi::tanh(topi::matmul(&states[0], square)? * 0.3 + row * b)?;
                Ok(vec![next.clone(), next * row])
            };
            let results = looper(std::slice::from_ref(a), &topi::stack([b, a], 0)?, true, &inner)?;
            topi::add(&results[0], topi::mean(&results[1], 0, false)?)
        }
    }
}

fn loss(tensors: &[Tensor]) -> Result<Tensor> {
    let mut sums = Vec::new();
    for tensor in tensors {
        sums.push(topi::sum(topi::sin(tensor * 0.3)?, .., false)?);
    }
    topi::stack(sums, 0)
}

impl Problem {
    /// The inputs and the outputs, for a sequence of `length`.
    fn graph(&self, length: Size, looper: Looper) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let Self { batch, width, .. } = *self;
        let states = [input("first", (batch, width)), input("second", (batch, width))];
        let sequence = input("sequence", (length, batch, width));
        let weights = [input("square", (width, width)), input("wide", (width, 2 * width)), input("bias", width)];
        let step = |states: &[Tensor], row: &Tensor| {
            let mut tensors = [states, std::slice::from_ref(row)].concat();
            let pick = |tensors: &[Tensor], choice: u8| tensors[usize::from(choice) % tensors.len()].clone();
            for &[kind, a, b] in &self.operations {
                tensors.push(operate(kind % KINDS, &pick(&tensors, a), &pick(&tensors, b), &weights, looper)?);
            }
            // The later tensors are the results, so that few operations are dead.
            let latest = &tensors[tensors.len() - 4..];
            Ok(self.results.map(|choice| pick(latest, choice)).to_vec())
        };
        let mut outputs = looper(&states, &sequence, self.is_reversed, &step)?;
        let inputs = [&states[..], &[sequence], &weights].concat();
        let gradients = te::grad(loss(&outputs)?, &inputs)?;
        let second_gradients = te::grad(loss(&gradients)?, &inputs)?;
        outputs.extend(gradients);
        outputs.extend(second_gradients);
        Ok((inputs, outputs))
    }

    fn fault_on(&self, device: &Device) -> Result<Option<String>> {
        let (inputs, outputs) = self.graph(self.length.into(), unrolled)?;
        let arrays = arrays_for(&inputs, self.length, self.batch);
        let want = evaluate(&inputs, &outputs, &arrays)?;
        let (inputs, outputs) = self.graph(te::var("T"), looped)?;
        Ok(fault(&run(&compile(&inputs, &outputs, device)?, &arrays, device)?, &want))
    }
}

fn check(devices: &[Device], cases: u32) {
    let sizes = (0..4_usize, 1..4_usize, prop::sample::select(vec![2, 9, 16]), any::<bool>());
    let strategy = (prop::collection::vec(any::<[u8; 3]>(), 1..6), any::<[u8; 3]>(), sizes).prop_map(
        |(operations, results, (length, batch, width, is_reversed))| Problem {
            operations,
            results,
            length,
            batch,
            width,
            is_reversed,
        },
    );
    for device in devices {
        let rng_seed = RngSeed::Fixed(setting("SEED", 1));
        let config = Config {
            cases: setting("GRAPHS", cases),
            rng_seed,
            failure_persistence: None,
            max_shrink_iters: 50,
            ..Config::default()
        };
        let result = TestRunner::new(config).run(&strategy, |problem| {
            let fault = problem.fault_on(device).unwrap();
            prop_assert!(fault.is_none(), "on {device}: {}", fault.unwrap());
            Ok(())
        });
        result.unwrap_or_else(|failure| panic!("{failure}"));
    }
}

#[test]
fn on_the_evaluator() {
    check(&present("random steps", &["reference"]), 100);
}

#[test]
fn on_the_cpu() {
    check(&present("random steps", &["cpu"]), 8);
}

#[test]
fn on_a_gpu() {
    check(&gpus("random steps", &["cuda"]), 3);
}
