//! Compares each collective with what one process computes from all ranks' inputs.

use ndarray::{Array1, arr1};
use tenweft::dist::{self, Group, Reduce};
use tenweft::prelude::*;
use tenweft_tests::{cpu, present, random_array};

use super::{as_rank, assert_all_close, assert_passes, has_mpi, on_ranks, reference, run};

const REDUCTIONS: [Reduce; 4] = [Reduce::Sum, Reduce::Product, Reduce::Max, Reduce::Min];
/// This size divides among 1 to 4 ranks.
const SIDE: usize = 12;

/// The rows that one rank sends to another in a swap. Some counts are 0, and some rows are not sent.
fn rows(from: usize, to: usize) -> usize {
    (from + 2 * to) % 4
}

fn distributed(x: &Tensor, group: &Group) -> Result<Vec<Tensor>> {
    let mut all = Vec::new();
    for (number, reduce) in REDUCTIONS.into_iter().enumerate() {
        all.extend([dist::all_reduce(x, reduce, group)?, dist::reduce_scatter(x, reduce, number % 2, group)?]);
    }
    all.extend([
        dist::all_gather(x, 0, group)?,
        dist::all_gather(x, -1, group)?,
        dist::broadcast(x, group.size() - 1, group)?,
    ]);
    all.extend([
        dist::all_to_all(x, 0, 1, group)?,
        dist::all_to_all(x, 1, 0, group)?,
        dist::all_to_all(x, 1, 1, group)?,
    ]);
    let counts = Array1::from_iter((0..group.size()).map(|to| rows(group.rank(), to) as i32));
    all.push(dist::all_swap(x, te::constant(&counts)?, SIDE + group.rank(), group)?.0);
    Ok(all)
}

/// Computes what `distributed` gives one rank, in a single process and from the tensors of all ranks.
fn alone(xs: &[Tensor], rank: usize) -> Result<Vec<Tensor>> {
    let mut all = Vec::new();
    let stacked = topi::stack(xs, 0)?;
    let part = |x: &Tensor, axis: usize| Ok(topi::split(x, xs.len(), axis)?.remove(rank));
    let reducers = [topi::sum, topi::prod, topi::max, topi::min];
    for (number, reducer) in reducers.into_iter().enumerate() {
        let total = reducer(&stacked, 0, false)?;
        all.extend([total.clone(), part(&total, number % 2)?]);
    }
    all.extend([topi::concatenate(xs, 0)?, topi::concatenate(xs, 1)?, xs[xs.len() - 1].clone()]);
    for (split, concatenate) in [(0, 1), (1, 0), (1, 1)] {
        all.push(topi::concatenate(xs.iter().map(|x| part(x, split)).collect::<Result<Vec<_>>>()?, concatenate)?);
    }
    let sent = |(from, x): (usize, &Tensor)| {
        let start: usize = (0..rank).map(|to| rows(from, to)).sum();
        te::compute("sent", (rows(from, rank), SIDE), |[i, j]| x.at((i + Size::from(start), j)))
    };
    let mut parts = xs.iter().enumerate().map(sent).collect::<Result<Vec<_>>>()?;
    let unused = SIDE + rank - (0..xs.len()).map(|from| rows(from, rank)).sum::<usize>();
    parts.push(te::compute("zeros", (unused, SIDE), |[_, _]| Expr::from(0).cast(xs[0].dtype()))?);
    all.push(topi::concatenate(parts, 0)?);
    Ok(all)
}

/// Runs a dense layer, each collective, and a ReLU. Checks the values, and the
/// gradients of each result's squares on all ranks.
fn check_layers(group: &Group, device: &Device) -> Result<()> {
    let input = |number: usize| {
        Ok((te::placeholder("x", (SIDE, SIDE), DType::F32)?, random_array(&[SIDE, SIDE], DType::F32, number as u64)))
    };
    let inputs = (0..2 * group.size()).map(input).collect::<Result<Vec<_>>>()?;
    let dense = inputs.chunks(2).map(|pair| topi::dense(&pair[0].0, &pair[1].0, None)).collect::<Result<Vec<_>>>()?;
    let rank = group.rank();
    let local_inputs = &inputs[2 * group.rank()..][..2];
    let results = |each: &[Vec<Tensor>], shown: usize| -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        for number in 0..each[0].len() {
            let ys = each.iter().map(|all| topi::relu(&all[number])).collect::<Result<Vec<_>>>()?;
            let losses = ys.iter().map(|y| topi::sum(y * y, .., false)).collect::<Result<Vec<_>>>()?;
            outputs.push(ys[shown].clone());
            outputs.extend(te::grad(topi::stack(losses, 0)?, [&local_inputs[0].0, &local_inputs[1].0])?);
        }
        Ok(outputs)
    };
    let everyone = (0..group.size()).map(|rank| alone(&dense, rank)).collect::<Result<Vec<_>>>()?;
    let want = run(&inputs, &results(&everyone, rank)?, &reference())?;
    let got = run(local_inputs, &results(&[distributed(&dense[rank], group)?], 0)?, device)?;
    assert_all_close(&got, &want, &format!("{group:?} on {device}"));
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn values_and_gradients() {
    on_ranks("collectives::values_and_gradients", |world| {
        check_layers(world, &cpu())?;
        // This group is out of order, and lacks rank 1 of 4.
        let ranks = [3, 0, 2, 1].into_iter().filter(|&rank| rank < world.size()).take(3);
        let group = world.subgroup(ranks.clone())?;
        assert_eq!(group.as_ref().map(Group::rank), ranks.clone().position(|rank| rank == world.rank()));
        if let Some(group) = group {
            check_layers(&group, &cpu())?;
        }
        // Several groups work at once.
        let pair = world.subgroup((0..world.size()).filter(|rank| rank % 2 == world.rank() % 2))?;
        check_layers(&pair.unwrap(), &reference())
    });
}

fn check_dtypes(world: &Group, dtypes: &[DType], device: &Device) -> Result<()> {
    for &dtype in dtypes {
        let input = |rank: usize| {
            Ok((te::placeholder("x", (SIDE, SIDE), dtype)?, random_array(&[SIDE, SIDE], dtype, rank as u64)))
        };
        let inputs = (0..world.size()).map(input).collect::<Result<Vec<_>>>()?;
        // The root of a negative number is NaN.
        let awkward = |(x, _): &(Tensor, _)| if dtype.is_float() { topi::sqrt(x + 0.8) } else { Ok(x.clone()) };
        let xs = inputs.iter().map(awkward).collect::<Result<Vec<_>>>()?;
        let want = alone(&xs, world.rank())?.iter().map(|result| result.cast(dtype)).collect::<Result<Vec<_>>>()?;
        let got = run(&inputs[world.rank()..][..1], &distributed(&xs[world.rank()], world)?, device)?;
        assert_all_close(&got, &run(&inputs, &want, &reference())?, &format!("{dtype} on {device}"));
    }
    Ok(())
}

#[test]
fn every_dtype_and_nan() {
    let numbers: Vec<DType> = DType::ALL.iter().copied().filter(|&dtype| dtype != DType::Bool).collect();
    on_ranks("collectives::every_dtype_and_nan", |world| check_dtypes(world, &numbers, &reference()));
}

#[test]
fn sizes_at_run_time_and_empty_ones() {
    on_ranks("collectives::sizes_at_run_time_and_empty_ones", |world| {
        let x = te::placeholder("x", (te::var("n"), 2), DType::F32)?;
        let w = te::param("w", 2, DType::F32)?;
        // A collective of params alone runs in each call, since `bind` is each rank's own.
        let y = dist::all_gather(&x * dist::all_reduce(&w, Reduce::Sum, world)?, 0, world)?;
        let counts = te::placeholder("counts", world.size(), DType::U8)?;
        let (rows, received) = dist::all_swap(&x, &counts, &y.shape()[0], world)?;
        let any = dist::all_reduce(topi::greater(topi::sum(&x, .., false)?, 0)?, Reduce::Max, world)?;
        let module = compile([&x, &counts], [&y, &rows, &received, &any], &cpu())?
            .bind([("w", cpu().upload(&arr1(&[1.0_f32, 2.0]))?)])?;
        for n in [3, 0, 5] {
            let ranks = world.size();
            let local_rows = ndarray::Array2::from_elem((n, 2), world.rank() as f32);
            let to_first = Array1::from_shape_fn(ranks, |to| if to == 0 { n as u8 } else { 0 });
            let got = module.run([cpu().upload(&local_rows)?, cpu().upload(&to_first)?])?;
            let all = ndarray::Array2::from_shape_fn((ranks * n, 2), |(row, _)| (row / n) as f32);
            // Every row was sent to the first rank.
            let share = if world.rank() == 0 { 1 } else { 0 };
            assert_eq!(got[0].to_ndarray::<f32>()?, (&all * &arr1(&[1.0, 2.0]) * ranks as f32).into_dyn());
            assert_eq!(got[1].to_ndarray::<f32>()?, (all * share as f32).into_dyn());
            assert_eq!(got[2].to_ndarray::<i64>()?, Array1::from_elem(ranks, (n * share) as i64).into_dyn());
            assert_eq!(got[3].item::<bool>()?, n > 0 && ranks > 1);
        }
        Ok(())
    });
}

/// `cuda` runs over NCCL, and again with NCCL refusing to start. `vulkan` goes through the host.
#[test]
fn on_gpus() {
    let name = "collectives::on_gpus";
    let Some(world) = as_rank() else {
        if has_mpi(name) && !present(name, &["cuda", "vulkan"]).is_empty() {
            assert_passes(name, 2, &[]);
            std::env::var_os("GPU_SIM_FOLDER").inspect(|_| assert_passes(name, 2, &[("GPU_SIM_NO_NCCL", "1")]));
        }
        return;
    };
    for device in ["cuda", "vulkan"].into_iter().filter_map(|name| Device::open(name).ok()) {
        check_layers(&world, &device).unwrap();
        check_dtypes(&world, &[DType::BF16, DType::I8], &device).unwrap();
    }
    if std::env::var_os("GPU_SIM_FOLDER").is_some() {
        // Only the path through the host waits for the GPU.
        let device = Device::open("cuda").unwrap();
        let x = te::placeholder("x", 3, DType::F32).unwrap();
        let module = compile([&x], [dist::all_reduce(&x, Reduce::Sum, &world).unwrap()], &device).unwrap();
        let zeros = device.zeros(3, DType::F32).unwrap();
        let before = crate::gpu_runtime::calls(c"cuStreamSynchronize");
        module.run([zeros]).unwrap();
        let has_waited = crate::gpu_runtime::calls(c"cuStreamSynchronize") > before;
        assert_eq!(has_waited, std::env::var_os("GPU_SIM_NO_NCCL").is_some());
    }
}
