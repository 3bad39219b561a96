//! Tests ranks that disagree, fail, leave or are killed.

use ndarray::{Array1, arr1};
use tenweft::dist::{self, Reduce};
use tenweft::nn::{Init, Params, Sgd, TrainStep};
use tenweft::prelude::*;
use tenweft_tests::cpu;

use super::{as_rank, has_mpi, launch, on_ranks, printed, reference};

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn a_fault_on_one_rank_is_an_error_on_all_and_the_job_goes_on() {
    on_ranks("failures::a_fault_on_one_rank_is_an_error_on_all_and_the_job_goes_on", |world| {
        let x = te::placeholder("x", te::var("n"), DType::F32)?;
        let i = te::placeholder("i", (), DType::I64)?;
        assert_fails(dist::broadcast(&x, world.size(), world), &["no rank"]);
        assert_fails(dist::all_gather(&x, 1, world), &["no axis 1"]);
        assert_fails(world.subgroup([0, world.rank() * 9]), &["subgroup"]);
        if world.size() == 1 {
            return Ok(());
        }
        let is_last = world.rank() == world.size() - 1;
        assert_fails(world.subgroup(if is_last { [1, 0] } else { [0, world.size() - 1] }), &["gave another"]);
        assert_fails(
            dist::reduce_scatter(te::placeholder("z", 7, DType::F32)?, Reduce::Sum, 0, world),
            &["does not divide"],
        );

        // The fault is in one pair, and reaches the other pair through the world.
        let pair = world.subgroup([world.rank() & !1, world.rank() | 1])?.unwrap();
        let picked = te::compute("picked", x.shape(), |[k]| x.at(k) + x.at(i.at(())))?;
        let y = dist::all_reduce(dist::all_reduce(picked, Reduce::Sum, &pair)?, Reduce::Sum, world)?;
        for device in [cpu(), reference()] {
            let module = compile([&x, &i], [&y], &device)?;
            let run = |n: usize, index: i64| {
                module.run([device.upload(&Array1::<f32>::ones(n))?, device.upload(&ndarray::arr0(index))?])
            };
            assert_fails(run(if is_last { 5 } else { 4 }, 0), &["disagree", "f32[4]", "f32[5]"]);
            assert_fails(run(4, if is_last { 4 } else { 0 }), &["out of range"]);
            assert_fails(
                if is_last { module.run([device.zeros(4, DType::F32)?]) } else { run(4, 0) },
                &["expected 2 inputs"],
            );
            assert_eq!(run(4, 0)?[0].to_ndarray::<f32>()?[0], 4.0 * world.size() as f32);
        }
        let module = compile([&x, &i], [&y], &cpu())?;
        assert_fails(module.export("never"), &["collectives"]);
        assert_fails(tune([&x, &i], [&y], &cpu(), &Tuning::new()), &["one rank alone"]);

        let counts = te::placeholder("counts", world.size(), DType::I64)?;
        let swap = compile([&x, &counts], [dist::all_swap(&x, &counts, 3, world)?.0], &cpu())?;
        for (count, words) in [(-1, "negative"), (9, "only"), (4, "only 3")] {
            let counts = Array1::from_shape_fn(world.size(), |to| if is_last && to == 0 { count } else { 0_i64 });
            assert_fails(swap.run([cpu().zeros(4, DType::F32)?, cpu().upload(&counts)?]), &[words]);
        }
        world.barrier()
    });
}

/// In each of these cases the bytes that would be sent are alike.
#[test]
fn ranks_that_mean_different_things_disagree() {
    on_ranks("failures::ranks_that_mean_different_things_disagree", |world| {
        // Rank 1 takes the second variant of each program, and the other ranks take the first.
        let variant = if world.rank() == 1 { 1 } else { 0 };
        let cpu = cpu();
        if world.size() == 1 {
            return Ok(());
        }
        let run = |x: &Tensor, y: Tensor, shape: &[usize]| compile([x], [y], &cpu)?.run([cpu.zeros(shape, x.dtype())?]);
        let x = te::placeholder("x", (4, 4), DType::F32)?;
        assert_fails(run(&x, dist::reduce_scatter(&x, Reduce::Sum, variant, world)?, &[4, 4]), &["axis 0", "axis 1"]);
        let narrow = te::placeholder("x", 2, [DType::U8, DType::I32][variant])?;
        assert_fails(run(&narrow, dist::all_reduce(&narrow, Reduce::Sum, world)?, &[2]), &["u8[2]", "i32[2]"]);
        let batch = te::placeholder("batch", te::var("n"), DType::F32)?;
        let sharded = dist::shard([topi::mean(&batch, .., false)?], [(&batch, 0)], world)?;
        assert_fails(
            run(&sharded.local(&batch)?, sharded.outputs()[0].clone(), &[3 + variant]),
            &["parts [3]", "parts [4]"],
        );

        let mut params = Params::new(&cpu, 0);
        let weights = [params.add("a", (4, 4), Init::Constant(0.0))?, params.add("b", (4, 4), Init::Constant(0.0))?];
        let loss = |weight: &Tensor| topi::sum(weight * &x, .., false);
        let mut step =
            |weight, rate| TrainStep::data_parallel(&mut params, [&x], [loss(weight)?], Sgd::new(rate), world);
        assert_fails(step(&weights[variant], 1.0), &["changes `a`", "keeps `a`"]);
        assert_fails(step(&weights[0], 1.0 + variant as f64), &["disagree"]);
        let mut step = step(&weights[0], 1.0)?;
        let zeros = cpu.zeros((4, 4), DType::F32)?;
        assert_fails(step.run(&mut params, vec![&zeros; 1 + variant]), &["expected 1 input"]);
        let total = dist::all_reduce(loss(&weights[0])?, Reduce::Sum, world)?;
        assert_fails(TrainStep::new(&mut params, [&x], [total], Sgd::new(1.0)), &["its own way"]);
        Ok(())
    });
}

#[test]
fn a_rank_that_is_lost_ends_the_job_and_the_checkpoint_loads() -> Result<()> {
    let name = "failures::a_rank_that_is_lost_ends_the_job_and_the_checkpoint_loads";
    let mut params = Params::new(&cpu(), 0);
    let x = te::placeholder("x", 2, DType::F32)?;
    let loss = topi::sum(params.add("w", 2, Init::Constant(0.0))? * &x, .., false)?;
    let Some(world) = as_rank() else {
        if !has_mpi(name) {
            return Ok(());
        }
        let folder = tempfile::tempdir().unwrap();
        let fates = ["returns", "fails", "panics", "is killed"];
        for (fate, ranks) in fates.into_iter().flat_map(|fate| [(fate, 2), (fate, 4)]) {
            let path = folder.path().join(format!("{fate} {ranks}.safetensors"));
            let output = launch(name, ranks, &[("FATE", fate), ("CHECKPOINT", path.to_str().unwrap())]);
            assert!(!output.status.success(), "{}", printed(&output));
            assert!(
                fate == "is killed" || printed(&output).contains("rank 1 has left the job"),
                "{}",
                printed(&output)
            );
            let mut step = TrainStep::new(&mut params, [&x], [&loss], Sgd::new(1.0))?;
            step.load(&mut params, path)?;
            assert_eq!((step.steps()?, params.get("w")?[0]), (3, -3.0));
        }
        return Ok(());
    };
    let mut step = TrainStep::data_parallel(&mut params, [&x], [&loss], Sgd::new(1.0), &world)?;
    loop {
        step.run(&mut params, [cpu().upload(&arr1(&[1.0_f32, 1.0]))?])?;
        step.save(&params, std::env::var("CHECKPOINT").unwrap())?;
        match &*std::env::var("FATE").unwrap() {
            _ if world.rank() != 1 || step.steps()? < 3 => {}
            "returns" => return Ok(()),
            "fails" => return Err(Error::invalid("its data is gone")),
            "panics" => panic!("its data is gone"),
            _ => _ = std::process::Command::new("sh").args(["-c", "kill -9 $PPID"]).status(),
        }
    }
}
