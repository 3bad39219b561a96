//! Tests the layers of a transformer against PyTorch, and the `transformer` example's own model.

#[path = "../../../../tenweft/examples/transformer/model.rs"]
pub mod model;

use std::collections::HashMap;

use approx::assert_abs_diff_eq;
use ndarray::{Axis, array};
use tenweft::nn::{
    AttentionMasks, Embedding, EmbeddingOptions, EvalStep, LayerNorm, LayerNormOptions, MultiheadAttention,
    MultiheadAttentionOptions, Params,
};
use tenweft::prelude::*;
use tenweft_abi::Backend;
use tenweft_tests::{cpu, present, scaled_difference};

use super::{assert_fails, fixture, scratch_file};

/// Takes the 20 steps of `tests/checks/fixtures/transformer_fixture.py`.
fn train_transformer(device: &Device) -> Result<()> {
    let mut params = Params::new(device, 0);
    let config = model::Config { vocabulary: 11, context: 8, width: 16, heads: 2, layers: 2, dropout: 0.0 };
    let transformer = model::Transformer::new(&mut params, &config)?;
    params.load(fixture("transformer"))?;
    let tokens = te::placeholder("tokens", (4, 8), DType::I32)?;
    let targets = te::placeholder("targets", (4, 8), DType::I32)?;
    let loss = transformer.loss(&tokens, &targets)?;
    let mut step = model::train_step(&mut params, [&tokens, &targets], &loss, 0.01)?;
    let prediction = EvalStep::new(&params, [&tokens], [transformer.logits(&tokens)?])?;

    let recorded: HashMap<String, NdArray> = cpu().load(fixture("transformer-run"))?.into_iter().collect();
    let batch = |name: &str, number| device.upload(&recorded[name].to_ndarray::<i32>()?.index_axis(Axis(0), number));
    let losses = recorded["losses"].to_ndarray::<f32>()?;
    let norms = recorded["norms"].to_ndarray::<f32>()?;
    for number in 0..20 {
        let outputs = step.run(&mut params, [batch("tokens", number)?, batch("targets", number)?])?;
        assert_abs_diff_eq!(outputs[0].item::<f32>()?, losses[number], epsilon = 1e-4);
        assert_abs_diff_eq!(step.gradient_norm()?, norms[number], epsilon = 1e-4);
    }
    let logits = prediction.run(&params, [batch("tokens", 0)?])?;
    assert_eq!(scaled_difference(&logits[0], &recorded["logits"], 1e-4), None);
    Ok(())
}

#[test]
fn the_transformer_example_trains_as_in_pytorch() -> Result<()> {
    train_transformer(&cpu())
}

#[test]
fn a_gpu_trains_the_transformer_example_as_pytorch() -> Result<()> {
    for gpu in present("the transformer", &["cuda"]) {
        train_transformer(&gpu)?;
    }
    Ok(())
}

/// The output of one of that script's layers.
fn layer(case: &str, params: &mut Params, inputs: &HashMap<&str, Tensor>) -> Result<Tensor> {
    let norm = LayerNormOptions::new();
    let mut options = MultiheadAttentionOptions::new();
    let mut masks = AttentionMasks::new();
    match case {
        "embedding" => {
            let options = EmbeddingOptions::new().padding_idx(-2);
            return Embedding::new_with(params, "", 5, 3, options)?.forward(&inputs["x"]);
        }
        "norm" => return LayerNorm::new_with(params, "", (3, 4), norm.epsilon(0.1))?.forward(&inputs["x"]),
        "norm-without-bias" => return LayerNorm::new_with(params, "", 4, norm.bias(false))?.forward(&inputs["x"]),
        "norm-without-parameters" => {
            return LayerNorm::new_with(params, "", 4, norm.elementwise_affine(false))?.forward(&inputs["x"]);
        }
        "attention-without-batch" => masks = masks.causal(true),
        "attention-of-other-widths" => options = options.bias(false).kdim(5).vdim(2).batch_first(true),
        _ => {}
    }
    if let Some(mask) = inputs.get("attn_mask") {
        masks = masks.attn_mask(mask);
    }
    masks = masks.key_padding_mask(&inputs["key_padding_mask"]);
    let attention = MultiheadAttention::new_with(params, "", 6, 3, options)?;
    attention.forward_with(&inputs["query"], &inputs["key"], &inputs["value"], masks)
}

/// Compares a layer's parameter names, output and gradients with PyTorch's. On the evaluator, each axis of each input has
/// a run-time size of its own.
fn check_layer(case: &str, recorded: &[(String, NdArray)], device: &Device) -> Result<()> {
    let arrays_of = |kind: &str| {
        let prefix = format!("{case}/{kind}");
        Vec::from_iter(recorded.iter().filter_map(|(name, array)| Some((name.strip_prefix(&prefix)?, array))))
    };
    let given = arrays_of("input/");
    let mut inputs = HashMap::new();
    for &(name, array) in &given {
        let mut shape: Vec<Size> = array.shape().iter().map(|&size| size.into()).collect();
        if device.target().backend() == Backend::Reference {
            shape = (0..shape.len()).map(|axis| te::var(&format!("{name}{axis}"))).collect();
        }
        inputs.insert(name, te::placeholder(name, shape, array.dtype())?);
    }
    let mut params = Params::new(device, 0);
    let output = layer(case, &mut params, &inputs)?;
    let state_dict = scratch_file();
    cpu().save(&state_dict, arrays_of("state/"))?;
    params.load(&state_dict)?;

    let gradients = arrays_of("gradient/");
    let weights = gradients.iter().map(|(name, _)| params.tensor(name)).collect::<Result<Vec<_>>>()?;
    let mut outputs = te::grad(topi::sin(&output)?, weights)?;
    outputs.push(output);
    let module = params.compile(given.iter().map(|(name, _)| &inputs[name]), outputs)?;
    let results = module.run(given.iter().map(|(_, array)| array))?;
    for (got, (name, want)) in results.iter().zip([gradients, arrays_of("output")].concat()) {
        assert_eq!(scaled_difference(got, want, 1e-5), None, "{case} {name} on {device}");
    }
    Ok(())
}

#[test]
fn layers_have_pytorchs_names_values_and_gradients() -> Result<()> {
    let recorded = cpu().load(fixture("layers"))?;
    let cases: Vec<&str> = recorded.iter().filter_map(|(name, _)| name.strip_suffix("/output")).collect();
    assert_eq!(cases.len(), 7);
    for case in cases {
        for device in [Device::open("reference")?, cpu()] {
            check_layer(case, &recorded, &device).map_err(|error| error.context(case))?;
        }
    }
    Ok(())
}

#[test]
fn padding_and_the_biases_of_attention_start_at_zero() -> Result<()> {
    let params = &mut Params::new(&cpu(), 0);
    Embedding::new_with(params, "table", 3, 4, EmbeddingOptions::new().padding_idx(1))?;
    MultiheadAttention::new(params, "attention", 4, 2)?;
    let zero_rows = params.get("table.weight")?.map_axis(Axis(1), |row| row.iter().all(|&value| value == 0.0));
    assert_eq!(zero_rows, array![false, true, false].into_dyn());
    for name in ["attention.in_proj_bias", "attention.out_proj.bias"] {
        assert!(params.get(name)?.iter().all(|&value| value == 0.0));
    }
    Ok(())
}

#[test]
fn mistakes_with_layers_are_named() -> Result<()> {
    let params = &mut Params::new(&cpu(), 0);
    let floats = |shape: &[usize]| te::placeholder("x", shape, DType::F32).unwrap();
    let x = floats(&[3, 2, 4]);
    assert_fails(Embedding::new_with(params, "e", 3, 4, EmbeddingOptions::new().padding_idx(-4)), "among the 3 rows");
    let table = Embedding::new(params, "table", 3, 4)?;
    assert_fails(table.forward(&x), "must be integers");
    let rows = te::placeholder("rows", 1, DType::I32)?;
    let lookup = params.compile([&rows], [table.forward(&rows)?])?;
    for row in [-1, 3] {
        assert_fails(lookup.run([cpu().upload(&array![row])?]), &format!("out of range: `rows` holds {row}"));
    }

    assert_fails(LayerNorm::new(params, "n", ()), "an axis to normalize over");
    assert_fails(LayerNorm::new(params, "norm", (4, 2))?.forward(&x), "must end with [4, 2]");

    assert_fails(MultiheadAttention::new(params, "a", 4, 3), "among 3 heads");
    assert_fails(MultiheadAttention::new(params, "a", 4, 0), "among 0 heads");
    let too_likely = MultiheadAttentionOptions::new().dropout(1.5);
    assert_fails(MultiheadAttention::new_with(params, "a", 4, 2, too_likely), "from 0 to 1, not 1.5");
    let attention = MultiheadAttention::new(params, "attention", 4, 2)?;
    assert_fails(attention.forward(&x, floats(&[3, 4]), &x), "all have rank 3");
    assert_fails(attention.forward(&x, &x, floats(&[3, 1, 4])), "same batch size");
    assert_fails(attention.forward(&x, floats(&[3, 2, 5]), &x), "must have the width 4");
    assert_fails(attention.forward(&x, floats(&[5, 2, 4]), &x), "same length");
    let masked = |masks| attention.forward_with(&x, &x, &x, masks);
    assert_fails(masked(AttentionMasks::new().key_padding_mask(floats(&[3, 2]))), "must have the shape [2, 3]");
    assert_fails(masked(AttentionMasks::new().attn_mask(floats(&[2, 3, 3]))), "must have the shape [4, 3, 3]");
    assert_fails(masked(AttentionMasks::new().attn_mask(&rows)), "must hold bool");
    Ok(())
}
