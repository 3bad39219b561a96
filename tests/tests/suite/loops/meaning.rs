//! Stopping, rows of different lengths, bad indices and wrong arguments.

use tenweft::ndarray::{arr0, array};
use tenweft::prelude::*;
use tenweft::te::{LoopOptions, Step};
use tenweft_tests::{BACKENDS, cpu, present};

use super::{input, run};

/// The simulated GPUs are there only for tests whose names have `gpu`.
fn devices(test: &str) -> Vec<Device> {
    present(test, &[&["reference", "cpu"], &BACKENDS[4..]].concat())
}

fn values(array: &NdArray) -> Vec<f32> {
    Vec::from_iter(array.to_ndarray::<f32>().unwrap())
}

/// Doubles `x` until it exceeds 20.
fn doubling(x: &Tensor, options: LoopOptions) -> Result<te::LoopResults> {
    te::recur_with("doubling", [x], None::<Tensor>, options, |states, _| {
        let doubled = &states[0] * 2.0;
        Ok(Step::new([doubled.clone()], [doubled.clone()]).stop_if(topi::greater(doubled, 20.0)?))
    })
}

#[test]
fn a_loop_stops_on_its_condition_on_cpus_and_gpus() -> Result<()> {
    let x = input("x", ());
    for device in devices("stopping") {
        let start = |value: f32| [cpu().upload(&arr0(value)).unwrap()];
        let results = doubling(&x, LoopOptions::new().length(5).reverse(true))?;
        let slope = te::grad(&results.states[0], [&x])?.remove(0);
        let module = compile([&x], [&results.states[0], &results.outputs[0], &slope, &results.steps], &device)?;
        let got = run(&module, &start(3.0), &device)?;
        assert_eq!(
            Vec::from_iter(got[..3].iter().flat_map(values)),
            [24.0, 0.0, 0.0, 24.0, 12.0, 6.0, 8.0],
            "{device}"
        );
        assert_eq!(got[3].item::<i64>()?, 3);
        assert_eq!(run(&module, &start(0.25), &device)?[3].item::<i64>()?, 5);

        // This would never end if the remaining steps were taken.
        let results = doubling(&x, LoopOptions::new().length(i64::MAX >> 8))?;
        let module = compile([&x], [&results.states[0], &results.steps], &device)?;
        let got = run(&module, &start(0.5_f32.powi(20)), &device)?;
        assert_eq!((got[0].item::<f32>()?, got[1].item::<i64>()?), (32.0, 25), "{device}");
    }
    Ok(())
}

#[test]
fn each_row_of_a_batch_may_have_its_own_length_on_cpus_and_gpus() -> Result<()> {
    let xs = input("xs", (te::var("T"), 3));
    let lengths = te::placeholder("lengths", 3, DType::I32)?;
    let ones = topi::full(3, 1.0, DType::F32)?;
    let options = LoopOptions::new().row_lengths(&lengths).reverse(true);
    let results = te::recur_with("product", [ones], [&xs], options, |states, rows| {
        let product = &states[0] * &rows[0];
        Ok(Step::new([product.clone()], [product]))
    })?;
    let slopes = te::grad(&results.states[0], [&xs])?;
    for device in devices("row lengths") {
        let module = compile([&xs, &lengths], [&results.states[0], &results.outputs[0], &slopes[0]], &device)?;
        let rows = cpu().upload(&array![[2.0_f32, 3.0, f32::NAN], [5.0, f32::INFINITY, 7.0]])?;
        let got = run(&module, &[rows.to_device(cpu())?, cpu().upload(&array![2, 1, 0])?], &device)?;
        assert_eq!(values(&got[0]), [10.0, 3.0, 1.0], "{device}");
        assert_eq!(values(&got[1]), [10.0, 3.0, 0.0, 5.0, 0.0, 0.0], "{device}");
        assert_eq!(values(&got[2]), [5.0, 1.0, 0.0, 2.0, 0.0, 0.0], "{device}");
        let error = run(&module, &[rows, cpu().upload(&array![2, 3, 0])?], &device).unwrap_err().to_string();
        assert!(error.contains("`lengths` holds 3"), "{error}");
    }
    Ok(())
}

#[test]
fn a_bad_index_fails_the_call_only_in_a_step_that_is_taken_on_cpus_and_gpus() -> Result<()> {
    let links = te::placeholder("links", 4, DType::I32)?;
    let start = topi::full((), 0, DType::I32)?;
    let results = te::recur_with("walk", [start], None::<Tensor>, LoopOptions::new().length(9), |states, _| {
        let next = topi::take(&links, &states[0], 0)?;
        Ok(Step::new([next.clone()], []).stop_if(topi::equal(next, 99)?))
    })?;
    for device in devices("bad indices in a step") {
        let module = compile([&links], [&results.steps], &device)?;
        assert_eq!(run(&module, &[cpu().upload(&array![2, 99, 1, 0])?], &device)?[0].item::<i64>()?, 3);
        let error = run(&module, &[cpu().upload(&array![2, 99, 7, 0])?], &device).unwrap_err().to_string();
        assert!(error.contains("out of range") && error.ends_with(" 7"), "{device}: {error}");
    }
    Ok(())
}

#[test]
fn wrong_loops_are_refused_with_their_cause() {
    let state = input("state", 3);
    let xs = input("xs", (4, 3));
    let message = |sequences: &[&Tensor], options: LoopOptions, step: &dyn Fn(&Tensor) -> Step| {
        te::recur_with("rnn", [&state], sequences, options, |states, _| Ok(step(&states[0]))).unwrap_err().to_string()
    };
    let keep = |state: &Tensor| Step::new([state.clone()], []);
    let plain = LoopOptions::new;
    for (message, words) in [
        (message(&[], plain(), &keep), "needs a sequence or a length"),
        (message(&[&xs, &state], plain(), &keep), "a row for each of 4 steps"),
        (message(&[&input("number", ())], plain(), &keep), "has no rows"),
        (message(&[], plain().length(-1), &keep), "negative"),
        (message(&[&xs], plain(), &|_| Step::new([], [])), "has 1 state, but its step gives 0"),
        (message(&[&xs], plain(), &|state| keep(&state.cast(DType::F64).unwrap())), "keeps its dtype and shape"),
        (message(&[&xs], plain(), &|state| keep(state).stop_if(state)), "a bool of rank 0"),
        (message(&[&xs], plain().row_lengths(&state), &keep), "a vector of integers"),
    ] {
        assert!(message.contains("rnn: ") && message.contains(words), "{message}");
    }
}

#[test]
fn a_tensor_of_a_step_has_no_value_or_gradient_outside_its_loop() -> Result<()> {
    let xs = input("xs", (4, 3));
    let mut escaped = xs.clone();
    let results = te::recur("rnn", [topi::full(3, 0.0, DType::F32)?], [&xs], |states, rows| {
        escaped = topi::exp(&rows[0])?;
        Ok(Step::new([&states[0] + &escaped], []))
    })?;
    let error = compile([&xs], [&escaped + &results.states[0]], &cpu()).unwrap_err().to_string();
    assert!(error.contains("a loop's step"), "{error}");
    let error = te::grad(&results.states[0], [&escaped]).unwrap_err().to_string();
    assert!(error.contains("belongs to the step of"), "{error}");
    Ok(())
}

#[test]
fn steps_after_a_stop_do_not_spoil_a_gradient() -> Result<()> {
    let text = "w = full([2, 2], 2.0)
        def step(h) { h = sqrt(h) @ w - 9; return h, max(h) < 0 }
        last, steps = recur(step, [full([1, 2], 1.0)], length=3, stops=true)
        d_w = grad(last, [w])";
    for device in [cpu(), Device::open("reference")?] {
        let gradient = tenweft_tests::run_program(text, &[], &device)?[0].to_ndarray::<f32>()?;
        assert_eq!(Vec::from_iter(gradient), [1.0; 4]);
    }
    Ok(())
}
