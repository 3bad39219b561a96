//! Tests layers, optimizers and checkpoints against what PyTorch made of the same weights and batches.

pub mod layers;
mod modes;
mod options;

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use approx::assert_abs_diff_eq;
use ndarray::{Array, ArrayD, Axis, arr0, array};
use tenweft::nn::{self, Adam, Init, Optimizer, Params, Sgd, TrainStep};
use tenweft::prelude::*;
use tenweft_tests::{cpu, present};

const OPTIMIZERS: [&str; 6] = ["sgd", "momentum", "nesterov", "adam", "adam-decay", "adamw"];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/suite/fixtures/{name}.safetensors"))
}

/// Gives the optimizer of this name in `tests/checks/fixtures/training_fixture.py`.
fn optimizer(name: &str) -> Optimizer {
    match name {
        "sgd" => Sgd::new(0.1).into(),
        "momentum" => Sgd::new(0.05).momentum(0.9).weight_decay(0.01).into(),
        "nesterov" => Sgd::new(0.05).momentum(0.9).nesterov(true).into(),
        "adam" => Adam::new(0.01).into(),
        // The loss scale must cancel, and so change no result.
        "adam-decay" => Adam::new(0.01).betas(0.8, 0.99).epsilon(1e-4).weight_decay(0.1).loss_scale(100.0).into(),
        _ => Adam::new(0.01).weight_decay(0.1).decoupled_weight_decay(true).into(),
    }
}

/// The input and the logits of one of that script's models. `conv` has a fixed batch size, and so has `fixed-dense`,
/// which is otherwise `dense`. A simulated GPU runs fixed sizes much faster.
fn network(model: &str, params: &mut Params) -> Result<[Tensor; 2]> {
    let batch = te::var("batch");
    if model == "dense" || model == "fixed-dense" {
        let batch = if model == "dense" { batch } else { 6.into() };
        let x = te::placeholder("x", (batch, 5), DType::F32)?;
        let hidden = topi::relu(nn::Dense::new(params, "fc1", 5, 7)?.forward(&x)?)?;
        return Ok([x, nn::Dense::new(params, "fc2", 7, 3)?.forward(hidden)?]);
    }
    if model == "conv" {
        let x = te::placeholder("x", (6, 2, 5, 5), DType::F32)?;
        let options = nn::Conv2dOptions::new;
        let y = nn::Conv2d::new_with(params, "conv1", 2, 4, 3, options().padding(1).bias(false))?.forward(&x)?;
        let y = nn::BatchNorm2d::new(params, "norm", 4)?.forward(y)?;
        let y = nn::PRelu::new_with(params, "prelu", nn::PReluOptions::new().channels(4))?.forward(y)?;
        let y = nn::Conv2d::new_with(params, "conv2", 4, 2, (3, 2), options().stride(2).groups(2))?.forward(y)?;
        return Ok([x, nn::Dense::new(params, "fc", 8, 3)?.forward(topi::flatten(y)?)?]);
    }
    let x = te::placeholder("x", (&batch, 3, 4), DType::F32)?;
    let lstm = nn::LstmCell::new(params, "lstm", 4, 5)?;
    let lltm = nn::LltmCell::new(params, "lltm", 5, 3)?;
    let mut lower = lstm.zero_state(&batch)?;
    let mut upper = lltm.zero_state(&batch)?;
    for row in topi::split(&x, 3, 1)? {
        lower = lstm.forward(topi::flatten(row)?, &lower)?;
        upper = lltm.forward(&lower[0], &upper)?;
    }
    Ok([x, upper[0].clone()])
}

/// A model at PyTorch's initial weights, with PyTorch's batches and results.
struct Run {
    device: Device,
    params: Params,
    step: TrainStep,
    network: [Tensor; 2],
    optimizer: &'static str,
    recorded: HashMap<String, NdArray>,
}

impl Run {
    fn new(model: &str, name: &'static str, device: &Device) -> Result<Self> {
        let mut params = Params::new(device, 0);
        let [x, logits] = network(model, &mut params)?;
        let y = te::placeholder("y", &x.shape()[0], DType::I64)?;
        let loss = topi::mean(topi::softmax_cross_entropy(&logits, topi::one_hot(&y, 3)?)?, .., false)?;
        let step = TrainStep::new(&mut params, [&x, &y], [&loss], optimizer(name))?;
        params.load(fixture(model))?;
        let recorded = cpu().load(fixture(&format!("{model}-run")))?.into_iter().collect();
        Ok(Self { device: device.clone(), params, step, network: [x, logits], optimizer: name, recorded })
    }

    fn batch(&self, number: usize) -> Result<[NdArray; 2]> {
        let x = self.recorded["x"].to_ndarray::<f32>()?;
        let y = self.recorded["y"].to_ndarray::<i64>()?;
        Ok([self.device.upload(&x.index_axis(Axis(0), number))?, self.device.upload(&y.index_axis(Axis(0), number))?])
    }

    fn expected(&self, what: &str) -> Result<ArrayD<f32>> {
        self.recorded[&format!("{}.{what}", self.optimizer)].to_ndarray()
    }

    /// Takes these steps, each of which must give PyTorch's loss.
    fn train(&mut self, steps: Range<usize>) -> Result<()> {
        for number in steps {
            let batch = self.batch(number)?;
            let want = self.expected("losses")?[number];
            let got = self.step.run(&mut self.params, batch)?[0].item::<f32>()?;
            assert!(
                (got - want).abs() < 1e-4,
                "{} on {}, step {number}: {got}, not {want}",
                self.optimizer,
                self.device
            );
            if number == 9 {
                self.step.set_learning_rate(self.step.learning_rate() / 2.0)?;
            }
        }
        Ok(())
    }

    /// Takes the steps that are left, after which inference must give PyTorch's logits.
    fn finish(&mut self) -> Result<()> {
        self.train(self.step.steps()?..20)?;
        self.check_logits()
    }

    fn check_logits(&self) -> Result<()> {
        let logits = self.params.compile(&self.network[..1], &self.network[1..])?.run(&self.batch(0)?[..1])?;
        assert_abs_diff_eq!(logits[0].to_ndarray::<f32>()?, self.expected("logits")?, epsilon = 1e-4);
        Ok(())
    }

    /// Everything that a checkpoint holds, as bytes.
    fn state(&self) -> Result<Vec<u8>> {
        let file = scratch_file();
        self.step.save(&self.params, &file)?;
        Ok(std::fs::read(&file).unwrap())
    }

    fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.step.load(&mut self.params, path)
    }
}

/// The bytes of a fixture, with its arrays in the order in which this release writes them.
fn resaved(name: &str) -> Result<Vec<u8>> {
    let file = scratch_file();
    cpu().save(&file, cpu().load(fixture(name))?)?;
    Ok(std::fs::read(&file).unwrap())
}

fn scratch_file() -> tempfile::TempPath {
    tempfile::Builder::new().suffix(".safetensors").tempfile().unwrap().into_temp_path()
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("it should fail").to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn dense_layers_train_as_in_pytorch() -> Result<()> {
    for name in OPTIMIZERS {
        Run::new("dense", name, &cpu())?.finish()?;
    }
    Ok(())
}

#[test]
fn convolution_batch_norm_and_prelu_train_as_in_pytorch() -> Result<()> {
    for name in OPTIMIZERS {
        Run::new("conv", name, &cpu())?.finish()?;
    }
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn cells_train_as_in_pytorch() -> Result<()> {
    Run::new("recurrent", "momentum", &cpu())?.finish()
}

#[test]
fn the_evaluator_trains_as_pytorch() -> Result<()> {
    Run::new("conv", "adam-decay", &Device::open("reference")?)?.finish()
}

fn resumes_exactly(model: &str, name: &'static str, device: &Device) -> Result<()> {
    let mut whole = Run::new(model, name, device)?;
    let file = scratch_file();
    whole.train(0..13)?;
    whole.step.save(&whole.params, &file)?;
    whole.finish()?;
    let mut resumed = Run::new(model, name, device)?;
    resumed.load(&file)?;
    assert_eq!(resumed.step.steps()?, 13);
    resumed.finish()?;
    assert!(resumed.state()? == whole.state()?);
    Ok(())
}

#[test]
fn resuming_gives_the_same_bits_as_going_on() -> Result<()> {
    resumes_exactly("conv", "adam", &cpu())?;
    resumes_exactly("dense", "nesterov", &cpu())
}

#[test]
fn a_gpu_trains_as_pytorch_and_resumes() -> Result<()> {
    for gpu in present("training", &["cuda", "vulkan:portable"]) {
        resumes_exactly("conv", "adam-decay", &gpu)?;
    }
    Ok(())
}

#[test]
fn a_checkpoint_of_version_1_resumes() -> Result<()> {
    let mut run = Run::new("conv", "adam", &cpu())?;
    run.load(fixture("checkpoint-v1"))?;
    // A step that needs nothing of version 2 still writes version 1.
    assert!(run.state()? == resaved("checkpoint-v1")?);
    assert_eq!((run.step.steps()?, run.step.learning_rate()), (10, 0.005));
    run.finish()?;
    run.params.load(fixture("checkpoint-v1"))?;
    assert_eq!(run.params.get("norm.num_batches_tracked")?, arr0(10.0).into_dyn());
    Ok(())
}

#[test]
fn state_dicts_are_pytorchs_and_restart_the_optimizer() -> Result<()> {
    let mut run = Run::new("conv", "adam", &cpu())?;
    let file = scratch_file();
    run.params.save(&file)?;
    assert!(std::fs::read(&file).unwrap() == std::fs::read(fixture("conv")).unwrap());
    run.train(0..3)?;
    run.load(fixture("conv"))?;
    run.train(0..3)
}

#[test]
fn a_file_that_does_not_fit_changes_nothing() -> Result<()> {
    let mut run = Run::new("conv", "adam", &cpu())?;
    let file = scratch_file();
    let before = run.state()?;
    for (name, array, cause) in [
        ("format_version", Some(cpu().upload(&arr0(3_i64))?), "has format version 3"),
        ("fc.bias", None, "there is no array `fc.bias`"),
        ("fc.bias", Some(cpu().zeros(4, DType::F32)?), "`fc.bias` must have the shape [3], not [4]"),
        ("fc2.bias", Some(cpu().zeros(4, DType::F32)?), "`fc2.bias` is not among the parameters"),
        ("optimizer.fc.bias.exp_avg", None, "same optimizer"),
        ("optimizer.fc.bias.momentum_buffer", Some(cpu().zeros(3, DType::F32)?), "same optimizer"),
        ("optimizer.learning_rate", Some(cpu().upload(&arr0(f64::NAN))?), "learning rate must be"),
    ] {
        let others = cpu().load(fixture("checkpoint-v1"))?.into_iter().filter(|(stored_name, _)| stored_name != name);
        cpu().save(&file, others.chain(array.map(|array| (name.to_owned(), array))))?;
        assert_fails(run.load(&file), cause);
    }
    std::fs::write(&file, &before[..before.len() - 1]).unwrap();
    assert_fails(run.load(&file), "not a whole .safetensors file");
    assert!(run.state()? == before);
    Ok(())
}

#[test]
fn a_failed_step_changes_nothing_and_the_batch_may_change() -> Result<()> {
    let device = cpu();
    let mut params = Params::new(&cpu(), 0);
    let rows = te::placeholder("rows", te::var("batch"), DType::I64)?;
    let picked = topi::take(params.add("table", 3, Init::Constant(1.0))?, &rows, 0)?;
    let mut step = TrainStep::new(&mut params, [&rows], [topi::sum(&picked, .., false)?, picked], Sgd::new(0.25))?;
    let mut run = |rows: &[i64]| step.run(&mut params, [device.upload(&ndarray::arr1(rows))?])?[1].to_ndarray::<f32>();
    assert_eq!(run(&[0, 0])?, array![1.0, 1.0].into_dyn());
    assert_fails(run(&[1, 3]), "out of");
    assert_fails(run(&[3]), "out of");
    assert_eq!(run(&[0, 1])?, array![0.5, 1.0].into_dyn());
    assert_eq!(run(&[0, 1, 2])?, array![0.25, 0.75, 1.0].into_dyn());
    assert_eq!(step.steps()?, 3);
    Ok(())
}

#[test]
fn a_scaled_step_that_overflows_is_skipped() -> Result<()> {
    let mut run = Run::new("conv", "adam-decay", &cpu())?;
    let before = run.state()?;
    let [_, y] = run.batch(0)?;
    run.step.run(&mut run.params, [cpu().upload(&Array::from_elem((6, 2, 5, 5), f32::INFINITY))?, y])?;
    assert!(run.state()? == before);
    Ok(())
}

#[test]
fn batch_norm_counts_each_use_and_can_be_frozen() -> Result<()> {
    let mut params = Params::new(&cpu(), 0);
    let x = te::placeholder("x", (te::var("batch"), 1, 1, 1), DType::F32)?;
    let options = nn::BatchNorm2dOptions::new().momentum(0.5).epsilon(0.0);
    let norm = nn::BatchNorm2d::new_with(&mut params, "norm", 1, options)?;
    let _of_another_graph = norm.forward(&x)?;
    let loss = topi::mean(norm.forward(&x)? + norm.forward(&x * 2.0)?, .., false)?;
    let loss = loss + params.add("norms", (), Init::Constant(0.0))?;
    let batch = [cpu().upload(&array![[[[1.0_f32]]], [[[3.0]]]])?];
    let mut step = TrainStep::new(&mut params, [&x], [&loss], Sgd::new(0.0))?;
    assert_fails(step.run(&mut params, [cpu().zeros((1, 1, 1, 1), DType::F32)?]), "more than one value");
    step.run(&mut params, &batch)?;
    let values = |params: &Params| params.names().map(|name| params.get(name).unwrap().sum()).collect::<Vec<_>>();
    assert_eq!(values(&params), [1.0, 0.0, 2.5, 4.75, 2.0, 0.0]);

    params.freeze("norm")?;
    assert_fails(step.run(&mut params, &batch), "frozen after the step was made");
    let mut step = TrainStep::new(&mut params, [&x], [&loss], Sgd::new(1.0))?;
    assert_abs_diff_eq!(step.run(&mut params, &batch)?[0].item::<f32>()?, 4.75_f32.powf(-0.5), epsilon = 1e-6);
    assert_eq!(values(&params), [1.0, 0.0, 2.5, 4.75, 2.0, -1.0]);
    Ok(())
}

#[test]
fn initial_values_follow_the_seed_and_their_distributions() -> Result<()> {
    let values = |seed, init| {
        let mut params = Params::new(&cpu(), seed);
        nn::Conv2d::new_with(&mut params, "", 50, 100, 2, nn::Conv2dOptions::new().init(init))?;
        Ok::<_, Error>([params.get("weight")?, params.get("bias")?])
    };
    for (init, mean, variance) in [
        (Init::Normal(1.0, 0.2), 1.0, 0.04),
        (Init::Uniform(0.0, 0.6), 0.3, 0.03),
        (Init::KaimingUniform, 0.0, 2.0 / 200.0),
        (Init::XavierUniform, 0.0, 2.0 / 600.0),
    ] {
        let [weight, bias] = values(1, init)?;
        assert_abs_diff_eq!(weight.mean().unwrap(), mean, epsilon = 0.01);
        assert_abs_diff_eq!(weight.var(0.0) / variance, 1.0, epsilon = 0.05);
        assert!((0.9..=1.0).contains(&(bias.fold(0.0, |peak, value| value.abs().max(peak)) * 200_f32.sqrt())));
        assert!(weight == values(1, init)?[0] && weight != values(2, init)?[0]);
    }
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let params = &mut Params::new(&cpu(), 0);
    let other = &mut Params::new(&cpu(), 0);
    let [x, logits] = network("dense", params)?;
    network("dense", other)?;
    assert_fails(nn::Dense::new(params, "fc1", 1, 1), "named `fc1.weight` already");
    assert_fails(params.add("w", te::var("n"), Init::Constant(0.0)), "must be numbers");
    assert_fails(params.add("w", 3, Init::Uniform(1.0, 0.0)), "the lower one first");
    assert_fails(params.add("optimizer.step", 3, Init::Constant(0.0)), "reserved");
    assert_fails(params.get("fc1.wieght"), "did you mean `fc1.weight`");
    assert_fails(params.set("fc1.bias", &array![1.0]), "must have the shape [7]");
    assert_fails(params.freeze("fc"), "no parameter named `fc`");
    assert_fails(nn::Conv2d::new_with(params, "c", 3, 4, 1, nn::Conv2dOptions::new().groups(2)), "into 2 groups");
    assert_fails(nn::BatchNorm2d::new(params, "norm", 5)?.forward(&x), "has rank 2, not 4");
    assert_fails(nn::LstmCell::new(params, "cell", 5, 4)?.forward(&x, &[x.clone(), x.clone()]), "[batch, 4]");

    let loss = topi::mean(&logits, .., false)?;
    assert_fails(TrainStep::new(params, [&x], [&logits], Sgd::new(0.1)), "must be one float");
    assert_fails(TrainStep::new(params, [&x], [topi::mean(&x, .., false)?], Sgd::new(0.1)), "no parameter");
    assert_fails(TrainStep::new(params, [&x], [&loss], Sgd::new(0.1).nesterov(true)), "needs a momentum");
    assert_fails(TrainStep::new(params, [&x], [&loss], Adam::new(-1.0)), "learning rate");
    assert_fails(TrainStep::new(other, [&x], [&loss], Sgd::new(0.1)), "not of these `Params`");
    assert_fails(other.compile([&x], [&loss]), "not of these `Params`");
    let mut step = TrainStep::new(params, [&x], [&loss], Sgd::new(0.1))?;
    let zeros = |width: usize| cpu().zeros((2, width), DType::F32).unwrap();
    assert_fails(step.run(params, [zeros(5), zeros(5)]), "expected 1 input (x), but got 2");
    assert_fails(step.run(params, [zeros(4)]), "input `x` must be f32[batch, 5]");
    assert_fails(step.run(other, [zeros(5)]), "made for other `Params`");
    Ok(())
}

#[test]
fn a_parameter_behind_stop_gradient_does_not_decay() -> Result<()> {
    let params = &mut Params::new(&cpu(), 0);
    let student = params.add("student", (), Init::Constant(0.0))?;
    let teacher = params.add("teacher", (), Init::Constant(2.0))?;
    let loss = topi::power(student - topi::stop_gradient(teacher)?, 2)?;
    TrainStep::new(params, [] as [Tensor; 0], [loss], Adam::new(0.1).weight_decay(1e-4))?
        .run(params, [] as [NdArray; 0])?;
    assert_eq!(params.get("teacher")?.sum(), 2.0);
    assert_abs_diff_eq!(params.get("student")?.sum(), 0.1, epsilon = 1e-6);
    Ok(())
}

#[test]
fn the_gradients_of_a_model_can_be_checked() -> Result<()> {
    let params = &mut Params::new(&cpu(), 0);
    let x = te::placeholder("x", (2, 2, 1, 3), DType::F32)?;
    let y = topi::tanh(nn::BatchNorm2d::new(params, "norm", 2)?.forward(&x)?)?;
    let check = params.check_gradients(y, [(&x, tenweft_tests::random_array(&[2, 2, 1, 3], DType::F32, 0))])?;
    assert!(check.numerical()[2].sum() > 1.0);
    check.require(1e-2)
}
