//! What the compiler makes of a loop: what leaves the step, how threads share it, and how schedules reach into it.

use tenweft::prelude::*;
use tenweft::te::Step;
use tenweft_tests::{cpu, gpus};

use super::{arrays_for, evaluate, fault, input, run};

/// The inputs of a recurrent layer with a projection of its outputs, those outputs, and the step's activation.
fn layer(length: Size, batch: Size, width: usize) -> Result<(Vec<Tensor>, Tensor, Tensor)> {
    let inputs = vec![
        input("first", (&batch, width)),
        input("xs", (length, batch, 24)),
        input("weight", (width, width + 24)),
        input("bias", width),
        input("projection", (10, width)),
    ];
    let mut activation = inputs[0].clone();
    let results = te::recur("rnn", [&inputs[0]], [&inputs[1]], |states, rows| {
        let joined = topi::concatenate([&states[0], &rows[0]], 1)?;
        activation = topi::tanh(topi::dense(joined, &inputs[2], Some(&inputs[3]))? * 0.1)?;
        Ok(Step::new([activation.clone()], [topi::dense(&activation, &inputs[4], None)?]))
    })?;
    Ok((inputs, results.outputs[0].clone(), activation))
}

fn lowered(inputs: &[Tensor], outputs: &[Tensor]) -> Result<tenweft::Lowered> {
    let target = cpu().target().clone().with_threads(2);
    lower(&schedule::auto(outputs, &target)?, inputs, &target)
}

#[test]
fn only_the_product_with_the_state_stays_in_each_direction() -> Result<()> {
    let (inputs, y, _) = layer(te::var("T"), 16.into(), 64)?;
    let stages = Schedule::new(te::grad(topi::sin(y)?, &inputs)?)?.stages();
    let in_steps = stages.iter().filter(|tensor| tensor.stage().within.is_some());
    let sums: Vec<_> = in_steps.map(|tensor| tensor.stage().extents()).filter(|extents| extents.len() == 3).collect();
    assert_eq!(format!("{sums:?}"), "[[16, 64, 64], [16, 64, 64]]");
    Ok(())
}

#[test]
fn a_plan_does_not_grow_with_the_length() -> Result<()> {
    let launches = |length: usize| -> Result<usize> {
        let (inputs, y, _) = layer(length.into(), 16.into(), 64)?;
        Ok(lowered(&inputs, &te::grad(y, &inputs)?)?.launch_count())
    };
    // A long sum is cut in two, which takes one more launch for each weight.
    assert!(launches(100_000)? <= launches(100)? + 4);
    Ok(())
}

#[test]
fn a_state_that_an_output_reads_is_not_copied() -> Result<()> {
    let inputs = [input("first", (512, 16)), input("xs", (te::var("T"), 512, 16))];
    let results = te::recur("scan", [&inputs[0]], [&inputs[1]], |states, rows| {
        let next = topi::exp(&rows[0])? * &states[0];
        Ok(Step::new([next.clone()], [topi::sum(next, 1, false)?]))
    })?;
    let plan = lowered(&inputs, &results.outputs)?.to_string();
    assert!(plan.matches("call:   kernel").count() <= 2, "{plan}");
    Ok(())
}

fn has_own_rows(inputs: &[Tensor], output: Tensor) -> Result<bool> {
    Ok(lowered(inputs, &[output])?.to_string().contains("each task by itself"))
}

#[test]
fn threads_keep_their_rows_only_where_rows_are_independent_and_weights_small() -> Result<()> {
    let (inputs, y, _) = layer(te::var("T"), 32.into(), 64)?;
    assert!(has_own_rows(&inputs, y)?);
    let (inputs, y, _) = layer(te::var("T"), 32.into(), 2048)?;
    assert!(!has_own_rows(&inputs, y)?);

    let inputs = [input("first", (256, 256)), input("xs", (te::var("T"), 256, 256))];
    let scan = |mix: fn(&Tensor) -> Result<Tensor>| {
        let step = |states: &[Tensor], rows: &[Tensor]| Ok(Step::new([mix(&states[0])? * &rows[0]], []));
        Ok::<_, Error>(te::recur("scan", [&inputs[0]], [&inputs[1]], step)?.states.remove(0))
    };
    assert!(has_own_rows(&inputs, scan(|state| topi::flip(state, 1))?)?);
    assert!(has_own_rows(&inputs, scan(|state| topi::flip(state, 0))?)?);
    assert!(!has_own_rows(&inputs, scan(|state| topi::flip(state, ..))?)?);
    assert!(!has_own_rows(&inputs, scan(|state| topi::transpose(state, ..))?)?);
    Ok(())
}

/// The longest loop here needs several batches of launches, and rows of 33 are padded on a GPU.
#[test]
fn one_build_takes_any_length_and_batch_on_a_gpu_too() -> Result<()> {
    let (inputs, y, _) = layer(te::var("T"), te::var("B"), 33)?;
    let outputs = [vec![y.clone()], te::grad(topi::sin(y)?, &inputs)?].concat();
    for device in [vec![cpu()], gpus("loops", &["cuda"])].concat() {
        let module = compile(&inputs, &outputs, &device)?;
        for (length, batch) in [(0, 3), (1, 0), (1, 1), (6, 29), (7, 29), (600, 1)] {
            let arrays = arrays_for(&inputs, length, batch);
            let fault = fault(&run(&module, &arrays, &device)?, &evaluate(&inputs, &outputs, &arrays)?);
            assert_eq!(fault, None, "{length} steps of {batch} on {device}");
        }
    }
    Ok(())
}

#[test]
fn a_schedule_and_its_trace_reach_into_a_step() -> Result<()> {
    let (inputs, y, activation) = layer(te::var("T"), 4.into(), 16)?;
    let outputs = [y];
    let mut written = Schedule::new(&outputs)?;
    let [rows, columns] = written.loops(&activation)?;
    written.parallel(rows)?;
    written.vectorize(columns)?;
    assert!(written.to_string().contains("in each step of rnn"), "{written}");

    let arrays = arrays_for(&inputs, 5, 4);
    let want = evaluate(&inputs, &outputs, &arrays)?;
    for schedule in [written, schedule::auto(&outputs, cpu().target())?] {
        let replayed = Schedule::replay(&outputs, &schedule.trace().to_string().parse()?)?;
        assert_eq!(replayed.to_string(), schedule.to_string());
        assert_eq!(fault(&build(&replayed, &inputs, &cpu())?.run(&arrays)?, &want), None);
    }
    Ok(())
}

#[test]
fn a_profile_counts_each_step() -> Result<()> {
    let (inputs, y, _) = layer(te::var("T"), 32.into(), 64)?;
    let profile = compile(&inputs, [y], &cpu())?.profile(arrays_for(&inputs, 37, 32), std::time::Duration::ZERO)?;
    assert!(profile.to_string().contains("  37  "), "{profile}");
    Ok(())
}
