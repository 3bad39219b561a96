//! Gradients of attention and of a dense layer into a loss go through their huge stages a block at a time.
//!
//! Hints make the stages count as huge, while the arrays stay small enough for the evaluator.

use tenweft::prelude::*;
use tenweft_tests::{cpu, random_array, scaled_difference};

/// Checks that the rules use blocks, and compares the results with the evaluator's for each list of `arrays`.
fn assert_right_by_blocks(inputs: &[Tensor], outputs: &[Tensor], arrays: &[Vec<NdArray>]) -> Result<()> {
    let schedule = schedule::auto(outputs, cpu().target())?;
    assert!(schedule.trace().to_string().contains("rewrite compute_by_blocks"));
    let replayed = Schedule::replay(outputs, schedule.trace())?;
    let module = build(&replayed, inputs, &cpu())?;
    let oracle = compile(inputs, outputs, &Device::open("reference")?)?;
    for arrays in arrays {
        for (got, want) in module.run(arrays)?.iter().zip(oracle.run(arrays)?) {
            assert_eq!(scaled_difference(got, &want, 1e-4), None, "for {:?}", arrays[0].shape());
        }
    }
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn the_gradient_of_attention() -> Result<()> {
    let heads = te::var_with_hint("heads", 16);
    let q = te::placeholder("q", (&heads, te::var_with_hint("queries", 4096), 4), DType::F32)?;
    let k = te::placeholder("k", (&heads, te::var_with_hint("keys", 4096), 4), DType::F32)?;
    let v = te::placeholder("v", k.shape(), DType::F32)?;
    let y = topi::attention_with(&q, &k, &v, topi::AttentionOptions::new().causal(true))?;
    let loss = topi::sum(topi::square(&y)?, .., false)?;
    let mut outputs = te::grad(&loss, [&q, &k, &v])?;
    outputs.push(y);

    let arrays = [[2, 530, 300], [1, 256, 3], [3, 7, 9], [0, 5, 5], [2, 0, 5]].map(|[heads, queries, keys]| {
        (0..)
            .zip([queries, keys, keys])
            .map(|(seed, length)| random_array(&[heads, length, 4], DType::F32, seed))
            .collect()
    });
    assert_right_by_blocks(&[q, k, v], &outputs, &arrays)
}

#[test]
fn the_gradient_of_a_dense_layer_into_cross_entropy() -> Result<()> {
    let (rows, classes) = (te::var_with_hint("rows", 4096), te::var_with_hint("classes", 32_768));
    let x = te::placeholder("x", (&rows, 8), DType::F32)?;
    let w = te::placeholder("w", (&classes, 8), DType::F32)?;
    let bias = te::placeholder("bias", &classes, DType::F32)?;
    let targets = te::placeholder("targets", &rows, DType::I64)?;
    let loss = topi::cross_entropy(topi::dense(&x, &w, Some(&bias))?, &targets)?;
    let mut outputs = te::grad(&loss, [&x, &w, &bias])?;
    outputs.push(loss);

    let arrays = [600, 512, 3].map(|rows| {
        let targets =
            ndarray::Array1::from_iter((0..rows as i64).map(|row| if row % 7 == 1 { -100 } else { row % 21 }));
        let floats = [&[rows, 8][..], &[21, 8], &[21]].map(|shape| random_array(shape, DType::F32, 1));
        floats.into_iter().chain([cpu().upload(&targets).unwrap()]).collect()
    });
    assert_right_by_blocks(&[x, w, bias, targets], &outputs, &arrays)
}

fn temporary_bytes(text: &str) -> Result<i128> {
    let graph = Program::parse(text)?.graph()?;
    let schedule = schedule::auto(graph.outputs(), cpu().target())?;
    let program = tenweft_schedule::lower(&schedule, graph.inputs(), cpu().target())?;
    Ok(program.call.slots.iter().map(|slot| i128::from(slot.evaluate(&[]).unwrap())).sum())
}

#[test]
fn the_scores_of_a_long_gradient_take_little_memory() -> Result<()> {
    let text = "input q: f32[1, 8, 4096, 64], k: f32[1, 8, 4096, 64], v: f32[1, 8, 4096, 64]
        dq, dk, dv = grad(square(attention(q, k, v)), [q, k, v]); output dq, dk, dv";
    assert!(temporary_bytes(text)? < 80 << 20);
    Ok(())
}

#[test]
fn a_loop_may_read_the_result_of_a_loop_that_is_written_later() -> Result<()> {
    let text = "input q: f32[8192, 64], k: f32[8192, 64]
        s = q @ transpose(k); a = transpose(s) @ q
        t = k @ transpose(k); r = transpose(t) @ k + square(t) @ k
        b = transpose(s * r[:, 0]) @ q; output a, b";
    assert!(temporary_bytes(text)? < 80 << 20);
    Ok(())
}
