//! Tests clipping, parameter groups, hooks and accumulation against PyTorch, and their part of a checkpoint.

use ndarray::{Array, arr0, array};
use tenweft::nn::{Adam, Dropout, Init, Optimizer, Params, Sgd, StepOptions, TrainStep};
use tenweft::prelude::*;
use tenweft_tests::{cpu, present};

use super::{Run, assert_fails, fixture, network, resaved, scratch_file};

/// Gives the options of this name in `tests/checks/fixtures/options_fixture.py`.
fn options(name: &str) -> (Optimizer, StepOptions<'static>) {
    let sgd = Sgd::new(0.2).momentum(0.5).into();
    let groups = StepOptions::new()
        .param_group(["fc1"], Adam::new(0.02).weight_decay(0.5).decoupled_weight_decay(true))
        .param_group(["fc2.bias"], Sgd::new(0.05).momentum(0.9));
    let lasso = StepOptions::new().gradient_hook(|gradients| {
        for gradient in gradients {
            if gradient.name() == "fc2.weight" {
                gradient.set(gradient.tensor() + topi::sign(gradient.parameter())? * 0.1)?;
            }
        }
        Ok(())
    });
    match name {
        "clip-norm" => (sgd, StepOptions::new().clip_norm(0.3)),
        "clip-value" => (sgd, StepOptions::new().clip_value(0.05)),
        "hook" => (sgd, lasso.clip_value(0.05)),
        "groups" => (Sgd::new(0.2).into(), groups),
        _ => (Sgd::new(0.2).into(), groups.clip_norm(0.3).accumulate(3)),
    }
}

/// The model `dense` with these options. A second output has dropout, which gives the step a random state and leaves the
/// losses as they are in PyTorch.
fn start(name: &'static str, device: &Device) -> Result<Run> {
    let mut params = Params::new(device, 0);
    let [x, logits] = network("fixed-dense", &mut params)?;
    let y = te::placeholder("y", &x.shape()[0], DType::I64)?;
    let outputs = [topi::cross_entropy(&logits, &y)?, Dropout::new(&params, 0.5)?.forward(&logits)?];
    let (optimizer, options) = options(name);
    let step = TrainStep::new_with(&mut params, [&x, &y], outputs, optimizer, options)?;
    params.load(fixture("dense"))?;
    let recorded = cpu().load(fixture("dense-run"))?.into_iter().chain(cpu().load(fixture("dense-options"))?).collect();
    Ok(Run { device: device.clone(), params, step, network: [x, logits], optimizer: name, recorded })
}

#[test]
fn each_option_trains_as_in_pytorch() -> Result<()> {
    for name in ["clip-norm", "clip-value", "hook", "groups", "accumulate"] {
        let mut run = start(name, &cpu())?;
        run.train(0..20)?;
        run.check_logits()?;
        assert_eq!(run.step.steps()?, if name == "accumulate" { 6 } else { 20 });
    }
    Ok(())
}

fn resumes_between_updates(device: &Device) -> Result<()> {
    let mut whole = start("accumulate", device)?;
    let file = scratch_file();
    whole.train(0..11)?;
    whole.step.save(&whole.params, &file)?;
    whole.train(11..20)?;
    let mut resumed = start("accumulate", device)?;
    resumed.load(&file)?;
    resumed.train(11..20)?;
    assert!(resumed.state()? == whole.state()?);
    Ok(())
}

#[test]
fn resuming_between_two_updates_gives_the_same_bits() -> Result<()> {
    resumes_between_updates(&cpu())
}

#[test]
fn a_gpu_resumes_between_two_updates() -> Result<()> {
    for gpu in present("training", &["cuda", "vulkan:portable"]) {
        resumes_between_updates(&gpu)?;
    }
    Ok(())
}

#[test]
fn a_checkpoint_of_version_2_resumes() -> Result<()> {
    let mut run = start("accumulate", &cpu())?;
    run.load(fixture("checkpoint-v2"))?;
    assert!(run.state()? == resaved("checkpoint-v2")?);
    assert_eq!((run.step.steps()?, run.step.learning_rates()), (3, &[0.1, 0.01, 0.025][..]));
    run.train(10..20)?;
    run.check_logits()?;
    run.params.load(fixture("checkpoint-v2"))?;
    // A step that does not accumulate would lose a batch.
    assert_fails(start("groups", &cpu())?.load(fixture("checkpoint-v2")), "`optimizer.accumulated_batches` is not");
    Ok(())
}

#[test]
fn a_checkpoint_of_version_1_suits_a_step_with_new_options() -> Result<()> {
    let mut params = Params::new(&cpu(), 0);
    let [x, logits] = network("conv", &mut params)?;
    let loss = topi::mean(Dropout::new(&params, 0.5)?.forward(logits)?, .., false)?;
    let options = StepOptions::new().param_group(["fc"], Adam::new(2.0)).accumulate(2);
    let mut step = TrainStep::new_with(&mut params, [&x], [loss], Adam::new(1.0), options)?;
    step.load(&mut params, fixture("checkpoint-v1"))?;
    assert_eq!(step.learning_rates(), [0.005, 0.01]);
    for steps in [10, 11] {
        step.run(&mut params, [cpu().zeros((6, 2, 5, 5), DType::F32)?])?;
        assert_eq!(step.steps()?, steps);
    }
    Ok(())
}

/// A step on the parameters `a` and `b`, whose gradients are the first and the second element of the input.
fn linear_step(optimizer: impl Into<Optimizer>, options: StepOptions<'_>) -> Result<(Params, TrainStep)> {
    let mut params = Params::new(&cpu(), 0);
    let x = te::placeholder("x", 2, DType::F32)?;
    let a = params.add("a", (), Init::Constant(0.0))?;
    params.add("b", (), Init::Constant(0.0))?;
    let loss = topi::sum(topi::stack([a, params.tensor("b")?], 0)? * &x, .., false)?;
    let step = TrainStep::new_with(&mut params, [&x], [loss], optimizer, options)?;
    Ok((params, step))
}

#[test]
fn the_rates_of_groups_can_be_set_one_by_one() -> Result<()> {
    let options = StepOptions::new().param_group(["b"], Sgd::new(1.0)).clip_norm(f64::INFINITY);
    let (mut params, mut step) = linear_step(Sgd::new(0.0), options)?;
    assert_fails(step.gradient_norm(), "has not run");
    step.set_learning_rate(3.0)?;
    assert_eq!(step.learning_rates(), [3.0, 1.0]);
    step.set_learning_rates(&[2.0, 0.5])?;
    assert_fails(step.set_learning_rates(&[1.0]), "has 2 learning rates, not 1");
    assert_fails(step.set_learning_rates(&[1.0, -1.0]), "from 0 up");
    step.run(&mut params, [cpu().upload(&array![3.0_f32, 4.0])?])?;
    assert_eq!([params.get("a")?.sum(), params.get("b")?.sum(), step.gradient_norm()?], [-6.0, -2.0, 5.0]);
    Ok(())
}

#[test]
fn an_overflow_spoils_only_the_update_that_it_belongs_to() -> Result<()> {
    let (mut params, mut step) = linear_step(Adam::new(1.0).loss_scale(8.0), StepOptions::new().accumulate(2))?;
    for (gradient, steps) in [(f32::INFINITY, 0), (1.0, 0), (1.0, 0), (1.0, 1)] {
        step.run(&mut params, [cpu().upload(&Array::from_elem(2, gradient))?])?;
        assert_eq!(step.steps()?, steps);
    }
    approx::assert_abs_diff_eq!(params.get("a")?, arr0(-1.0).into_dyn(), epsilon = 1e-5);
    Ok(())
}

#[test]
fn mistakes_in_options_are_named() -> Result<()> {
    let new = StepOptions::new;
    let sgd = Sgd::new(1.0);
    let stranger = te::param("stranger", (), DType::F32)?;
    for (options, cause) in [
        (new().clip_norm(f64::NAN), "norm to clip to"),
        (new().clip_value(-1.0), "value to clip to"),
        (new().accumulate(0), "0 batches"),
        (new().param_group(["c"], sgd), "no parameter named `c`"),
        (new().param_group(["a"], sgd).param_group(["b", "a"], sgd), "`a` (f32[]) is in two parameter groups"),
        (new().param_group(["a"], sgd.momentum(-1.0)), "momentum must be"),
        (new().param_group(["a"], Adam::new(1.0).loss_scale(2.0)), "one loss scale"),
        (new().gradient_hook(|all| all[0].set(topi::full(2, 0, DType::F32)?)), "hook: the gradient of `a`"),
        (new().gradient_hook(|all| all[0].set(&stranger)), "not of these `Params`"),
    ] {
        assert_fails(linear_step(sgd, options), cause);
    }
    let (mut params, mut step) = linear_step(sgd, new())?;
    step.run(&mut params, [cpu().zeros(2, DType::F32)?])?;
    assert_fails(step.gradient_norm(), "clips by norm");
    assert_fails(params.tensor("c"), "no parameter named `c`");
    Ok(())
}
