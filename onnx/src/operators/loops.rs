//! `Loop` and `Scan`, as loops over tensors.
//!
//! The step of such a loop has one set of shapes. A `Loop` whose shapes change, or that carries a sequence, is written out
//! step by step instead, which needs its number of steps.

use tenweft_te::ir::Known;

use super::prelude::*;
use crate::file::Graph;

/// The bound of a loop that only its condition stops. No call lives to reach it.
const ENDLESS: i64 = 1 << 40;
/// A loop that can stop early gets room for up to this many rows of outputs. With a larger bound, its steps are counted first.
const MAX_RESERVED_ROWS: usize = 1 << 12;
/// The most steps that are written out.
const MAX_UNROLLED_STEPS: i64 = 1024;

pub(super) const TABLE: &[Operator] = &[
    values("Loop", "body", general_loop),
    many(
        "Scan",
        "body num_scan_inputs directions scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        scan,
    ),
];

fn as_values(tensors: &[Tensor]) -> Vec<Value> {
    tensors.iter().cloned().map(Value::Tensor).collect()
}

fn as_tensors(values: &[Value]) -> Result<Vec<Tensor>> {
    values.iter().map(Value::tensor).collect()
}

/// The value of a condition, if that is the same in every call.
fn certain_truth(node: &Node<'_>, condition: &Tensor) -> Option<bool> {
    let elements = node.shapes().certain_elements(condition)?;
    if let [Some(Known::Number(truth))] = &elements[..] { Some(truth.is_true()) } else { None }
}

/// What one run of a `Loop`'s body gives.
struct Iteration {
    goes_on: Tensor,
    carried: Vec<Value>,
    rows: Vec<Tensor>,
}

struct Loop<'a> {
    node: &'a Node<'a>,
    body: &'a Graph,
    initial: &'a [Value],
}

fn general_loop(node: &Node<'_>) -> Result<Vec<Value>> {
    let definition = Loop { node, body: node.attribute("body")?, initial: node.inputs.get(2..).unwrap_or_default() };
    let advice = "a loop whose shapes change, or that carries a sequence, needs a known number of steps: fix the dimension \
                  that gives that number, or supply arrays for the inputs";
    definition.repeated().or_else(|error| definition.unrolled()?.ok_or_else(|| error.help(advice)))
}

impl Loop<'_> {
    /// A step runs only while the condition holds, so the body is given `true` for it.
    fn iterate(&self, number: Tensor, carried: Vec<Value>) -> Result<Iteration> {
        let count = carried.len();
        let inputs = [as_values(&[number, topi::full((), true, DType::Bool)?]), carried].concat();
        let outputs = self.node.run_subgraph(self.body, inputs)?;
        ensure!(outputs.len() > count, "its body gives too few outputs");
        // A loop that is given no condition ignores that of its body.
        let goes_on = if self.node.has_input(1) { outputs[0].tensor()? } else { topi::full((), true, DType::Bool)? };
        let goes_on = topi::reshape(goes_on.cast(DType::Bool)?, ())?;
        Ok(Iteration { goes_on, carried: outputs[1..=count].to_vec(), rows: as_tensors(&outputs[count + 1..])? })
    }

    /// The most steps, which is 0 if the first condition is false.
    fn bound(&self) -> Result<Size> {
        let stated = self.node.optional_scalar(0)?.map_or(ENDLESS.into(), |stated| stated.min(ENDLESS).max(0));
        let starts = self.node.optional_scalar(1)?.unwrap_or_else(|| true.into());
        self.node.shapes().changing_size_from(stated.when(starts, 0), self.node.name)
    }

    /// Runs up to `bound` steps. Also gives whether the loop can stop sooner.
    fn recur(&self, bound: &Size, keeps_rows: bool) -> Result<(te::LoopResults, bool)> {
        let states = [vec![topi::full((), 0, DType::I64)?], as_tensors(self.initial)?].concat();
        let mut can_stop = false;
        let options = te::LoopOptions::new().length(bound);
        let results = te::recur_with("loop", states, [] as [Tensor; 0], options, |states, _| {
            let Iteration { goes_on, carried, rows } = self.iterate(states[0].clone(), as_values(&states[1..]))?;
            for (state, next) in states[1..].iter().zip(as_tensors(&carried)?) {
                let mut pairs = state.shape().iter().zip(next.shape());
                ensure!(pairs.all(|(old, new)| self.node.shapes().look_equal(old, new)), "{state} becomes {next}");
            }
            let next_states = [vec![topi::add(&states[0], 1)?], as_tensors(&carried)?].concat();
            let step = te::Step::new(next_states, if keeps_rows { rows } else { Vec::new() });
            can_stop = certain_truth(self.node, &goes_on) != Some(true);
            Ok(if can_stop { step.stop_if(topi::logical_not(goes_on)?) } else { step })
        })?;
        Ok((results, can_stop))
    }

    fn repeated(&self) -> Result<Vec<Value>> {
        let bound = self.bound()?;
        let has_rows = self.body.outputs.len() > self.initial.len() + 1;
        let has_room = bound.as_usize().is_some_and(|bound| bound <= MAX_RESERVED_ROWS);
        let (mut results, can_stop) = self.recur(&bound, has_room)?;
        if has_rows {
            let steps = results.steps.at(());
            let taken = if can_stop { self.node.shapes().changing_size_from(steps, self.node.name)? } else { bound };
            if !has_room {
                results = self.recur(&taken, true)?.0;
            }
            results.outputs = results.outputs.iter().map(|rows| part(rows, 0, 0, &taken)).collect::<Result<_>>()?;
        }
        Ok(as_values(&[&results.states[1..], &results.outputs].concat()))
    }

    /// `None` unless each condition is known.
    fn unrolled(&self) -> Result<Option<Vec<Value>>> {
        let node = self.node;
        let bound = if node.has_input(0) { node.integer(0).ok() } else { Some(ENDLESS) };
        let starts = if node.has_input(1) { node.integer(1).ok() } else { Some(1) };
        let (Some(bound), Some(starts)) = (bound, starts) else { return Ok(None) };
        let mut carried = self.initial.to_vec();
        let mut stacks = vec![Vec::new(); self.body.outputs.len().saturating_sub(carried.len() + 1)];
        for number in (0..bound).take_while(|_| starts != 0) {
            ensure!(
                number < MAX_UNROLLED_STEPS,
                "its shapes change from step to step, and it has more than {MAX_UNROLLED_STEPS} steps"
            );
            let iteration = self.iterate(topi::full((), number, DType::I64)?, carried)?;
            carried = iteration.carried;
            for (stack, row) in stacks.iter_mut().zip(iteration.rows) {
                stack.push(row);
            }
            let condition = node.shapes().condition(&iteration.goes_on)?;
            match condition.map(|condition| node.shapes().assume(&condition, node.name)).transpose()? {
                Some(true) => {}
                Some(false) => break,
                None => return Ok(None),
            }
        }
        let stacked: Vec<Tensor> = stacks.iter().map(|rows| topi::stack(rows, 0)).collect::<Result<_>>()?;
        Ok(Some([carried, as_values(&stacked)].concat()))
    }
}

fn scan(node: &Node<'_>) -> Result<Vec<Tensor>> {
    if node.is_at_least(9) {
        return scan_one(node, &node.inputs_from(0)?, "scan_input_directions");
    }
    // In opset 8 every input has a batch as its first axis.
    ensure!(!node.has_input(0), "`sequence_lens` is not supported");
    let each = |_: &[Tensor], inputs: &[Tensor]| Ok(te::Step::new([], scan_one(node, inputs, "directions")?));
    Ok(te::recur("batch", [] as [Tensor; 0], node.inputs_from(1)?, each)?.outputs)
}

fn scan_one(node: &Node<'_>, inputs: &[Tensor], input_directions: &str) -> Result<Vec<Tensor>> {
    let body = node.attribute("body")?;
    let Some(state_count) = inputs.len().checked_sub(node.attribute("num_scan_inputs")?) else {
        bail!("it has too few inputs")
    };
    let (states, scanned) = inputs.split_at(state_count);
    let listed = |name: &str, position: usize| -> Result<isize> {
        Ok(node.attribute_or::<Vec<i64>>(name, Vec::new())?.get(position).copied().unwrap_or(0) as isize)
    };
    let flipped_if = |rows: Tensor, direction: isize| if direction == 0 { Ok(rows) } else { topi::flip(rows, 0) };

    let mut sequences = Vec::new();
    for (n, sequence) in scanned.iter().enumerate() {
        let axis = position("scan", sequence, listed("scan_input_axes", n)?)?;
        sequences.push(flipped_if(move_axis(sequence, axis, 0)?, listed(input_directions, n)?)?);
    }
    let te::LoopResults { states: mut results, outputs, .. } = te::recur("scan", states, sequences, |states, rows| {
        let mut outputs = as_tensors(&node.run_subgraph(body, as_values(&[states, rows].concat()))?)?;
        let rows = outputs.split_off(state_count.min(outputs.len()));
        Ok(te::Step::new(outputs, rows))
    })?;
    for (n, rows) in outputs.into_iter().enumerate() {
        let axis = position("scan", &rows, listed("scan_output_axes", n)?)?;
        results.push(move_axis(&flipped_if(rows, listed("scan_output_directions", n)?)?, 0, axis)?);
    }
    Ok(results)
}
