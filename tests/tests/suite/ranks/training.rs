//! Compares data-parallel and sharded training with training in one process.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use approx::assert_abs_diff_eq;
use ndarray::{Array2, Axis, Slice, arr0, arr1};
use tenweft::dist::{self, Group};
use tenweft::nn::{Adam, BatchNorm2d, Dense, Dropout, EvalStep, Init, Params, Sgd, StepOptions, TrainStep};
use tenweft::prelude::*;
use tenweft_tests::{cpu, random};

use super::{assert_all_close, on_ranks};
use crate::training::assert_fails;

fn values(params: &Params, names: &[&str]) -> Vec<NdArray> {
    names.iter().map(|name| cpu().upload(&params.get(name).unwrap()).unwrap()).collect()
}

/// A path that all ranks of this job, and no others, have. `mpiexec` starts them from one process.
fn shared_path(name: &str) -> PathBuf {
    #[cfg(feature = "mpi")]
    let job = std::os::unix::process::parent_id();
    #[cfg(not(feature = "mpi"))]
    let job = std::process::id();
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{job}-{name}.safetensors"))
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn mnist_matches_one_process_with_the_whole_batch() {
    on_ranks("training::mnist_matches_one_process_with_the_whole_batch", |world| {
        let digits = cpu().load(Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/mnist/mnist_5k.npz"))?;
        let [images, labels] = ["images", "labels"].map(|name| {
            digits.iter().find(|(array_name, _)| array_name == name).unwrap().1.to_ndarray::<u8>().unwrap()
        });
        let train = |group: Option<&Group>| {
            let (rank, batch) = group.map_or((0, 64), |group| (group.rank(), 64 / group.size()));
            // Only the first rank's seed counts.
            let mut params = Params::new(&cpu(), rank as u64);
            let x = te::placeholder("x", (batch, 28, 28), DType::U8)?;
            let t = te::placeholder("t", batch, DType::U8)?;
            let hidden = topi::relu(Dense::new(&mut params, "fc1", 784, 128)?.forward(topi::flatten(&x)? / 255.0)?)?;
            let logits = Dense::new(&mut params, "fc2", 128, 10)?.forward(hidden)?;
            let loss = topi::mean(topi::softmax_cross_entropy(logits, topi::one_hot(&t, 10)?)?, .., false)?;
            let optimizer = Sgd::new(0.05).momentum(0.9);
            let mut step = match group {
                Some(group) => TrainStep::data_parallel(&mut params, [x, t], [loss], optimizer, group)?,
                None => TrainStep::new(&mut params, [x, t], [loss], optimizer)?,
            };
            let mut last = f32::NAN;
            for start in (0..50).map(|number| 64 * number + rank * batch) {
                let arrays = [&images, &labels]
                    .map(|all| cpu().upload(&all.slice_axis(Axis(0), Slice::from(start..start + batch))).unwrap());
                last = step.run(&mut params, arrays)?[0].item()?;
            }
            assert!(last < 1.2, "the loss is still {last}");
            Ok::<_, Error>(values(&params, &["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]))
        };
        assert_all_close(&train(Some(world))?, &train(None)?, "50 steps");
        Ok(())
    });
}

#[test]
fn a_checkpoint_holds_each_ranks_local_parameters() {
    on_ranks("training::a_checkpoint_holds_each_ranks_local_parameters", |world| {
        let rank = world.rank();
        let path = shared_path("local");
        let model = |seed: u64| {
            let mut params = Params::new(&cpu(), seed);
            let x = te::placeholder("x", (4, 2, 3, 3), DType::F32)?;
            // This param is too large to share a bucket.
            let large = params.add("large", 1 << 20, Init::Constant(1.0))?;
            let normal = topi::flatten(BatchNorm2d::new(&mut params, "norm", 2)?.forward(&x)?)?;
            let y = Dense::new(&mut params, "expert", 18, 2 + rank)?.forward(normal)?;
            params.keep_local("expert", world)?;
            let loss = topi::mean(&y * &y, .., false)? * topi::mean(large, .., false)?;
            let step = TrainStep::data_parallel(&mut params, [x], [loss], Adam::new(0.01).loss_scale(4.0), world)?;
            Ok::<_, Error>((params, step))
        };
        let batch = |number: usize| [cpu().upload(&random((4, 2, 3, 3), (10 * rank + number) as u64, 1.0)).unwrap()];
        let names = ["large", "norm.weight", "norm.running_mean", "expert.weight", "expert.bias"];
        let (mut params, mut step) = model(rank as u64)?;
        step.run(&mut params, batch(0))?;
        step.save(&params, &path)?;

        // What the first rank wrote is what each rank has.
        let stored = cpu().load(&path)?;
        let stored_name =
            |name: &str| if name.starts_with("expert") { format!("rank{rank}/{name}") } else { name.to_owned() };
        let found = names
            .map(|name| stored.iter().find(|(key, _)| *key == stored_name(name)).unwrap().1.to_device(cpu()).unwrap());
        assert_all_close(&found, &values(&params, &names), "the checkpoint");
        assert_eq!(
            stored.iter().filter(|(key, _)| key.ends_with("/optimizer.expert.bias.exp_avg")).count(),
            world.size()
        );

        let (mut resumed, mut other) = model(99)?;
        other.load(&mut resumed, &path)?;
        step.run(&mut params, batch(1))?;
        other.run(&mut resumed, batch(1))?;
        for name in &names {
            assert_eq!(params.get(name).unwrap(), resumed.get(name).unwrap());
        }

        params.save(shared_path("weights"))?;
        let mut fresh = model(7)?.0;
        fresh.load(shared_path("weights"))?;
        assert_eq!(fresh.get("expert.bias")?, params.get("expert.bias")?);

        assert!(Params::new(&cpu(), 0).load(&path).unwrap_err().to_string().contains("is not local"));
        if world.size() > 1 {
            let another = if rank == 1 { shared_path("weights") } else { path.clone() };
            assert!(other.load(&mut resumed, another).unwrap_err().to_string().contains("disagree"));
            let missing = if rank == 1 { "no-such.safetensors".into() } else { path.clone() };
            assert!(other.load(&mut resumed, missing).unwrap_err().to_string().contains("no-such"));
            assert!(step.save(&params, "/no/such/folder.safetensors").unwrap_err().to_string().contains("/no/such"));
            assert_eq!(other.steps()?, 2);
        }
        world.barrier()?;
        let _ = [path, shared_path("weights")].map(std::fs::remove_file);
        Ok(())
    });
}

/// A network with dropout and batch normalization, and a step that uses every option.
struct Network {
    params: Params,
    step: TrainStep,
    x: Tensor,
    y: Tensor,
}

const NETWORK_PARAMS: [&str; 5] = ["fc1.weight", "fc1.bias", "norm.running_var", "fc2.weight", "fc2.bias"];

impl Network {
    /// With a group, the step is sharded along these axes of the input `x` and of the parameters.
    fn new(seed: u64, splits: &[(&str, usize)], group: Option<&Group>) -> Result<Self> {
        let mut params = Params::new(&cpu(), seed);
        let x = te::placeholder("x", (te::var("batch"), 6), DType::F32)?;
        let hidden = topi::reshape(Dense::new(&mut params, "fc1", 6, 8)?.forward(&x)?, (&x.shape()[0], 8, 1, 1))?;
        let hidden = topi::flatten(BatchNorm2d::new(&mut params, "norm", 8)?.forward(topi::tanh(hidden)?)?)?;
        let hidden = Dropout::new(&params, 0.25)?.forward(hidden)?;
        let y = Dense::new(&mut params, "fc2", 8, 4)?.forward(hidden)?;
        let loss = topi::mean(topi::power(&y - 1.0, 2)?, .., false)?;

        let mut options = StepOptions::new().clip_norm(0.5).accumulate(2).param_group(["fc2"], Sgd::new(0.1));
        if let Some(group) = group {
            let tensor = |name| if name == "x" { x.clone() } else { params.tensor(name).unwrap() };
            let sharded = dist::shard([&loss], splits.iter().map(|&(name, axis)| (tensor(name), axis)), group)?;
            options = options.sharded(&sharded);
        }
        let step = TrainStep::new_with(&mut params, [&x], [&loss], Adam::new(0.05).loss_scale(4.0), options)?;
        Ok(Self { params, step, x, y })
    }

    /// Gives the loss and the gradients' norm of each batch. `rows` are this rank's rows of a batch of 8.
    fn train(&mut self, batches: Range<u64>, rows: &Range<usize>) -> Result<Vec<NdArray>> {
        let mut numbers = Vec::new();
        for number in batches {
            let batch = cpu().upload(&random((8, 6), number, 1.0).slice_axis(Axis(0), rows.clone().into()))?;
            numbers.push(self.step.run(&mut self.params, [batch])?[0].item::<f32>()?);
            numbers.push(self.step.gradient_norm()?);
            assert!(self.step.gradient_norm()? > 0.5, "the step must clip");
        }
        Ok(vec![cpu().upload(&arr1(&numbers))?])
    }
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_sharded_step_matches_one_process() {
    on_ranks("training::a_sharded_step_matches_one_process", |world| {
        let path = shared_path("sharded");
        let by_columns_then_rows = [("fc1.weight", 0), ("fc1.bias", 0), ("norm.running_var", 0), ("fc2.weight", 1)];
        let share = 8 / world.size();
        let rank_rows = world.rank() * share..(world.rank() + 1) * share;
        for (splits, rows) in [(&by_columns_then_rows[..], 0..8), (&[("x", 0), ("fc2.weight", 0)], rank_rows)] {
            let mut whole = Network::new(0, &[], None)?;
            // Only the first rank's seed counts.
            let mut split = Network::new(world.rank() as u64, splits, Some(world))?;
            assert_all_close(&split.train(0..7, &rows)?, &whole.train(0..7, &(0..8))?, "the losses");
            let names = &NETWORK_PARAMS;
            assert_all_close(&values(&split.params, names), &values(&whole.params, names), "the parameters");

            let batch = [cpu().upload(&random((3, 6), 0, 1.0))?];
            let want = whole.params.compile([&whole.x], [&whole.y])?.run(&batch)?;
            assert_all_close(&split.params.compile([&split.x], [&split.y])?.run(&batch)?, &want, "a copy");
            let evaluation = EvalStep::new(&split.params, [&split.x], [&split.y])?;
            assert_all_close(&evaluation.run(&split.params, &batch)?, &want, "an evaluation");

            // The checkpoint is whole, so it suits one process as well as the ranks.
            split.step.save(&split.params, &path)?;
            let mut alone = Network::new(9, &[], None)?;
            alone.step.load(&mut alone.params, &path)?;
            let mut resumed = Network::new(9, splits, Some(world))?;
            resumed.step.load(&mut resumed.params, &path)?;
            let losses = split.train(7..11, &rows)?;
            assert_all_close(&alone.train(7..11, &(0..8))?, &losses, "the losses of one process");
            assert_eq!(resumed.train(7..11, &rows)?[0].to_ndarray::<f32>()?, losses[0].to_ndarray::<f32>()?);
        }
        world.barrier()?;
        let _ = std::fs::remove_file(path);
        Ok(())
    });
}

#[test]
fn split_parameters_refuse_other_steps_and_can_be_split_anew() {
    on_ranks("training::split_parameters_refuse_other_steps_and_can_be_split_anew", |world| {
        let params = &mut Params::new(&cpu(), 0);
        let x = te::placeholder("x", (4, 8), DType::F32)?;
        let weight = params.add("w", (4, 8), Init::Constant(0.0))?;
        let loss = topi::sum(&weight * &x, .., false)?;
        let sgd = Sgd::new(1.0);
        let batch = [cpu().upload(&random((4, 8), 0, 1.0))?];
        let mut unsplit = TrainStep::new(params, [&x], [&loss], sgd)?;
        let evaluation = EvalStep::new(params, [&x], [&loss])?;
        let mut steps = Vec::new();
        for axis in [0, 1] {
            let sharded = dist::shard([&loss], [(&weight, axis)], world)?;
            if axis == 0 && world.size() > 1 {
                assert_fails(TrainStep::new(params, [&x], sharded.outputs(), sgd), "`StepOptions::sharded`");
            }
            steps.push(TrainStep::new_with(params, [&x], [&loss], sgd, StepOptions::new().sharded(&sharded))?);
            steps[axis].run(params, &batch)?;
        }
        assert_eq!(params.get("w")?, random((4, 8), 0, -2.0).into_dyn());
        assert!(format!("{params:?}").contains(&format!("[4, {}]", 8 / world.size())));
        params.set("w", &random((4, 8), 1, 1.0))?;
        assert_eq!(params.get("w")?, random((4, 8), 1, 1.0).into_dyn());

        assert_fails(unsplit.run(params, &batch), "was split after the step was made");
        assert_fails(steps[0].run(params, &batch), "was split after the step was made");
        assert_fails(evaluation.run(params, &batch), "was split after the step was made");
        assert_fails(TrainStep::data_parallel(params, [&x], [&loss], sgd, world), "an earlier step has split `w`");
        assert_fails(params.keep_local("w", world), "has split some");
        Ok(())
    });
}

#[test]
fn each_rank_drops_other_elements_and_resumes() {
    on_ranks("training::each_rank_drops_other_elements_and_resumes", |world| {
        let path = shared_path("dropout");
        for is_data_parallel in [true, false] {
            let model = |seed: u64| {
                let mut params = Params::new(&cpu(), seed);
                let x = te::placeholder("x", (1, 64), DType::F32)?;
                let dropped = Dropout::new(&params, 0.5)?.forward(&x)?;
                let loss = topi::sum(params.add("w", (), Init::Constant(1.0))? * &dropped, .., false)?;
                let outputs = [loss, dist::all_gather(dropped, 0, world)?];
                let mut options = StepOptions::new();
                if is_data_parallel {
                    options = options.data_parallel(world);
                } else {
                    params.keep_local("w", world)?;
                }
                let step = TrainStep::new_with(&mut params, [x], outputs, Sgd::new(0.1), options)?;
                Ok::<_, Error>((params, step))
            };
            let ones = [cpu().upload(&Array2::<f32>::ones((1, 64)))?];
            let (mut params, mut step) = model(if is_data_parallel { 0 } else { world.rank() as u64 })?;
            let mut masks = HashSet::new();
            for _ in 0..3 {
                let of_all_ranks = step.run(&mut params, &ones)?[1].to_ndarray::<f32>()?;
                masks.extend(of_all_ranks.outer_iter().map(|mask| mask.mapv(f32::to_bits)));
            }
            assert_eq!(masks.len(), 3 * world.size());

            step.save(&params, &path)?;
            let (mut resumed_params, mut resumed) = model(99)?;
            resumed.load(&mut resumed_params, &path)?;
            let want = step.run(&mut params, &ones)?[1].to_ndarray::<f32>()?;
            assert_eq!(resumed.run(&mut resumed_params, &ones)?[1].to_ndarray::<f32>()?, want);
        }
        world.barrier()?;
        let _ = std::fs::remove_file(path);
        Ok(())
    });
}

#[test]
fn the_norm_counts_the_local_gradients_of_all_ranks() {
    on_ranks("training::the_norm_counts_the_local_gradients_of_all_ranks", |world| {
        let params = &mut Params::new(&cpu(), 0);
        let x = te::placeholder("x", (), DType::F32)?;
        let shared = params.add("shared", (), Init::Constant(0.0))?;
        let loss = shared * 2.0 + params.add("local", (), Init::Constant(0.0))? * &x;
        params.keep_local("local", world)?;
        let options = StepOptions::new().data_parallel(world).clip_norm(1.0);
        let mut step = TrainStep::new_with(params, [&x], [loss], Sgd::new(1.0), options)?;
        step.run(params, [cpu().upload(&arr0(world.rank() as f32 + 1.0))?])?;
        let local_squares: usize = (1..=world.size()).map(|gradient| gradient * gradient).sum();
        let norm = (4.0 + local_squares as f32).sqrt();
        assert_abs_diff_eq!(step.gradient_norm()?, norm, epsilon = 1e-5);
        assert_abs_diff_eq!(params.get("shared")?.sum(), -2.0 / norm, epsilon = 1e-5);
        Ok(())
    });
}
