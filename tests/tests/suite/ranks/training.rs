//! Compares data-parallel training with training in one process.

use std::path::{Path, PathBuf};

use ndarray::{Axis, Slice};
use tenweft::dist::Group;
use tenweft::nn::{Adam, BatchNorm2d, Dense, Init, Params, Sgd, TrainStep};
use tenweft::prelude::*;
use tenweft_tests::{cpu, random};

use super::{assert_all_close, on_ranks};

fn values(params: &Params, names: &[&str]) -> Vec<NdArray> {
    names.iter().map(|name| cpu().upload(&params.get(name).unwrap()).unwrap()).collect()
}

/// A path that all ranks of this job, and no others, have. `mpiexec` starts them from one process.
fn shared_path(name: &str) -> PathBuf {
    let job = if cfg!(feature = "mpi") { std::os::unix::process::parent_id() } else { std::process::id() };
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{job}-{name}.safetensors"))
}

#[test]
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
