//! Tests what differs between training and inference: dropout, the step's seeds, and batch normalization.

use approx::assert_abs_diff_eq;
use ndarray::{Array1, ArrayD};
use tenweft::nn::{self, Dropout, EvalStep, Init, Params, Sgd, TrainStep};
use tenweft::prelude::*;
use tenweft_tests::{cpu, random_array};

use super::{Run, assert_fails, scratch_file};

const NO_INPUTS: [Tensor; 0] = [];
const NO_ARRAYS: [NdArray; 0] = [];
const ELEMENTS: usize = 4000;

/// A model of ones, which go through two layers of dropout side by side, and through the first layer a second time.
struct Dropped {
    params: Params,
    /// The sum of the first result, and then the three results.
    outputs: Vec<Tensor>,
}

impl Dropped {
    fn new(seed: u64) -> Result<Self> {
        let mut params = Params::new(&cpu(), seed);
        let ones = params.add("ones", ELEMENTS, Init::Constant(1.0))?;
        let first = Dropout::new(&params, 0.5)?;
        let second = Dropout::new(&params, 0.5)?;
        let mut outputs = vec![first.forward(&ones)?, second.forward(&ones)?, first.forward(&ones)?];
        outputs.insert(0, topi::sum(&outputs[0], .., false)?);
        Ok(Self { params, outputs })
    }

    fn step(&mut self, rate: f64) -> Result<TrainStep> {
        TrainStep::new(&mut self.params, NO_INPUTS, &self.outputs, Sgd::new(rate))
    }

    fn draw(&mut self, step: &mut TrainStep) -> Result<Vec<ArrayD<f32>>> {
        step.run(&mut self.params, NO_ARRAYS)?[1..].iter().map(NdArray::to_ndarray).collect()
    }
}

#[test]
fn each_use_run_step_and_seed_drops_independently() -> Result<()> {
    let mut masks = Vec::new();
    for seed in [0, 1] {
        let mut model = Dropped::new(seed)?;
        for _ in 0..2 {
            let mut step = model.step(0.0)?;
            masks.extend(model.draw(&mut step)?);
            masks.extend(model.draw(&mut step)?);
        }
    }
    // Each mask has the mean 1, and so has the product of two independent masks. With itself a mask gives 2.
    for (position, mask) in masks.iter().enumerate() {
        assert!(mask.iter().all(|value| [0.0, 2.0].contains(value)));
        for earlier in &masks[..position] {
            assert_abs_diff_eq!((mask * earlier).mean().unwrap(), 1.0, epsilon = 0.15);
        }
    }
    Ok(())
}

#[test]
fn the_gradient_has_the_mask_of_the_forward_pass() -> Result<()> {
    let mut model = Dropped::new(0)?;
    let mut step = model.step(1.0)?;
    let masks = model.draw(&mut step)?;
    assert_eq!(model.params.get("ones")?, 1.0 - &masks[0]);

    let params = &mut Params::new(&cpu(), 0);
    let y = Dropout::new(params, 0.5)?.forward(params.add("w", 16, Init::Normal(0.0, 1.0))?)?;
    let check = params.check_gradients(y, [] as [(Tensor, NdArray); 0])?;
    assert!(check.analytic()[0].iter().any(|&slope| slope == 0.0));
    check.require(1e-2)
}

#[test]
fn resuming_goes_on_with_the_same_masks() -> Result<()> {
    let checkpoint = scratch_file();
    let state_dict = scratch_file();
    let mut model = Dropped::new(0)?;
    let mut step = model.step(0.1)?;
    model.params.save(&state_dict)?;
    let first_masks = model.draw(&mut step)?;
    step.save(&model.params, &checkpoint)?;

    let mut resumed = Dropped::new(1)?;
    let mut resumed_step = resumed.step(0.1)?;
    resumed_step.load(&mut resumed.params, &checkpoint)?;
    assert_eq!(resumed.draw(&mut resumed_step)?, model.draw(&mut step)?);
    step.load(&mut model.params, &state_dict)?;
    assert_eq!(model.draw(&mut step)?, first_masks);
    Ok(())
}

#[test]
fn inference_drops_nothing() -> Result<()> {
    let Dropped { params, outputs } = Dropped::new(0)?;
    let ones = Array1::<f32>::ones(ELEMENTS).into_dyn();
    assert_eq!(params.compile(NO_INPUTS, &outputs)?.run(NO_ARRAYS)?[1].to_ndarray::<f32>()?, ones);
    assert_eq!(EvalStep::new(&params, NO_INPUTS, &outputs)?.run(&params, NO_ARRAYS)?[1].to_ndarray::<f32>()?, ones);
    Ok(())
}

#[test]
fn attention_drops_its_weights_only_in_training() -> Result<()> {
    let params = &mut Params::new(&cpu(), 0);
    let x = te::placeholder("x", (3, 4), DType::F32)?;
    let options = nn::MultiheadAttentionOptions::new().dropout(1.0);
    let y = nn::MultiheadAttention::new_with(params, "", 4, 2, options)?.forward(&x, &x, &x)?;
    let size = topi::sum(&y * &y, .., false)?;
    let batch = [random_array(&[3, 4], DType::F32, 0)];
    assert!(EvalStep::new(params, [&x], [&size])?.run(params, &batch)?[0].item::<f32>()? > 0.0);
    assert_eq!(TrainStep::new(params, [&x], [&size], Sgd::new(0.1))?.run(params, &batch)?[0].item::<f32>()?, 0.0);
    Ok(())
}

#[test]
fn a_users_layer_can_follow_the_mode_and_draw_seeds() -> Result<()> {
    let params = &mut Params::new(&cpu(), 0);
    let loss = topi::select(params.is_training(), params.add("w", (), Init::Constant(1.0))?, 5.0)?;
    let outputs = [loss, params.step_seed()?];
    let mut step = TrainStep::new(params, NO_INPUTS, &outputs, Sgd::new(0.0))?;
    let evaluation = EvalStep::new(params, NO_INPUTS, &outputs)?;
    let numbers = |results: &[NdArray]| (results[0].item::<f32>().unwrap(), results[1].item::<i64>().unwrap());
    let trained = [numbers(step.run(params, NO_ARRAYS)?), numbers(step.run(params, NO_ARRAYS)?)];
    assert!(trained[0].0 == 1.0 && trained[0].1 != trained[1].1);
    let evaluated = [numbers(&evaluation.run(params, NO_ARRAYS)?), numbers(&evaluation.run(params, NO_ARRAYS)?)];
    assert!(evaluated[0].0 == 5.0 && evaluated[0] == evaluated[1]);
    Ok(())
}

#[test]
fn an_evaluation_follows_the_training() -> Result<()> {
    let mut run = Run::new("conv", "adam", &cpu())?;
    let evaluation = EvalStep::new(&run.params, &run.network[..1], &run.network[1..])?;
    let [x, _] = run.batch(0)?;
    run.train(0..7)?;
    evaluation.run(&run.params, [&x])?;
    run.train(7..20)?;
    let logits = evaluation.run(&run.params, [&x])?;
    assert_abs_diff_eq!(logits[0].to_ndarray::<f32>()?, run.expected("logits")?, epsilon = 1e-4);
    assert_fails(evaluation.run(&run.params, [&x, &x]), "expected 1 input (x), but got 2");
    assert_fails(evaluation.run(&Params::new(&cpu(), 0), [&x]), "made for other `Params`");
    Ok(())
}

#[test]
fn batch_norm_in_inference_computes_no_batch_statistics() -> Result<()> {
    let params = &mut Params::new(&cpu(), 0);
    let x = te::placeholder("x", (4, 2, 3, 3), DType::F32)?;
    let norm = nn::BatchNorm2d::new(params, "norm", 2)?;
    let y = norm.forward(&x)?;
    let mean = params.tensor("norm.running_mean")?;
    let variance = params.tensor("norm.running_var")?;
    let by_running_statistics = topi::batch_norm(&x, norm.weight(), norm.bias(), mean, variance, 1e-5)?;
    let operations = |module: &Module| {
        let launches = &module.runtime().unwrap().plan().call.launches;
        Vec::from_iter(launches.iter().map(|launch| format!("{:?}", launch.operations)))
    };
    let fewest = operations(&params.compile([&x], [by_running_statistics])?);
    assert_eq!(operations(&params.compile([&x], [&y])?), fewest);
    // With plain `compile`, the switch is still the user's to bind, so both sides are computed.
    let switched = compile([&x], [&y], &cpu())?;
    assert!(switched.params().iter().any(|param| param.name() == "norm.training"));
    assert_ne!(operations(&switched), fewest);
    Ok(())
}
