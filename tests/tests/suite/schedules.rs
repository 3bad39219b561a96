//! Tests schedules that are written primitive by primitive.

use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu};

#[test]
fn a_tiled_and_packed_matmul() -> Result<()> {
    for (m, k, n) in [(1, 1, 1), (37, 19, 150), (8, 0, 64)] {
        let problem = Problem::new("input a: f32[M, K], b: f32[K, N]; C = a @ b", &[("M", m), ("K", k), ("N", n)]);
        let b = &problem.graph.inputs()[1];
        let c = &problem.graph.outputs()[0];
        let mut s = Schedule::new([c])?;
        let [i, j, k] = s.loops(c)?;
        let (io, ii) = s.split(i, 4)?;
        let (jo, ji) = s.split(j, 64)?;
        s.reorder([jo, io, k, ii, ji])?;
        s.cache_write(c, Scope::Local, io)?;
        s.cache_read(c, b, Scope::Local, jo)?;
        s.unroll(ii)?;
        s.vectorize(ji)?;
        s.parallel(jo)?;
        assert_eq!(problem.fault(&s, &cpu(), 1e-5), None);
        insta::assert_snapshot!("tiled_matmul", format!("{s}\n{}", s.trace()));
    }
    Ok(())
}

#[test]
fn a_stencil_gets_a_buffer_of_what_it_reads() -> Result<()> {
    let x = te::placeholder("x", 34, DType::F32)?;
    let square = te::compute("square", 34, |[i]| x.at(i) * x.at(i))?;
    let y = te::compute("y", 32, |[i]| square.at(i) - square.at(i + 2))?;
    let mut s = Schedule::new([&y])?;
    let [i] = s.loops(&y)?;
    let (io, _) = s.split(i, 8)?;
    s.compute_at(&square, io)?;
    insta::assert_snapshot!(lower(&s, [&x], cpu().target())?);
    Ok(())
}

#[test]
fn a_refusal_gives_its_reason_and_changes_nothing() -> Result<()> {
    let x = te::placeholder("x", (8, 32), DType::F32)?;
    let e = te::compute("e", (8, 32), |[i, j]| x.at((i, j)).exp())?;
    let total = te::compute("total", 8, |[i]| te::sum(32, |[k]| e.at((i, k))))?;
    let y = te::compute("y", (8, 32), |[i, j]| e.at((i, j)) / total.at(i))?;
    let mut s = Schedule::new([&y])?;
    let [i, j] = s.loops(&y)?;
    let [row, k] = s.loops(&total)?;
    let (io, _) = s.split(i, 2)?;
    let before = format!("{s}{}", s.trace());
    let refusals = [
        s.parallel(k),
        s.unroll(i),
        s.vectorize(io),
        s.split(j, 0).map(drop),
        s.fuse(row, k).map(drop),
        s.reorder([io, k]),
        s.compute_at(&e, io),
        s.compute_inline(&total),
        s.compute_inline(&y),
        s.group([&y, &e]),
        s.cache_read(&y, &x, Scope::Local, io).map(drop),
        s.cache_read(&total, &e, Scope::Local, io).map(drop),
        Schedule::new([&y])?.unroll(j),
    ];
    assert_eq!(format!("{s}{}", s.trace()), before);
    insta::assert_snapshot!(refusals.map(|refusal| refusal.unwrap_err().to_string()).join("\n"));
    Ok(())
}

#[test]
fn a_reduction_of_a_few_terms_can_be_inlined() -> Result<()> {
    let p = te::placeholder("p", (2, 2), DType::F32)?;
    let squares = te::compute("squares", 2, |[i]| te::sum(2, |[k]| p.at((i, k)) * p.at((i, k))))?;
    let y = te::compute("y", (), |[]| te::sum(2, |[i]| squares.at(i).sqrt()))?;
    let mut s = Schedule::new([&y])?;
    s.compute_inline(&squares)?;
    assert_eq!(lower(&s, [&p], cpu().target())?.launch_count(), 1);
    let got = build(&s, [&p], &cpu())?.run([cpu().upload(&ndarray::array![[3.0_f32, 4.0], [5.0, 12.0]])?])?;
    assert_eq!(got[0].item::<f32>()?, 18.0);
    Ok(())
}

#[test]
fn rfactor_makes_a_tuple_reduction_parallel() -> Result<()> {
    let x = te::placeholder("x", te::var("n"), DType::F32)?;
    // The reduction keeps Welford's count, mean and sum of squared deviations.
    let merge = |[n, mean, squares]: [Expr; 3], [m, other_mean, other_squares]: [Expr; 3]| {
        let total = &n + &m;
        let step = other_mean - &mean;
        let share = m / total.max(1.0);
        [total, mean + &step * &share, squares + other_squares + step.pow(2) * n * share]
    };
    let zero = || Expr::from(0.0);
    let [_, mean, squares] = te::compute_tuple("moments", (), |[]| {
        te::reduce(x.shape(), |[k]| [1.0.into(), x.at(k), zero()], [zero(), zero(), zero()], merge)
    })?;
    let mut s = Schedule::new([&mean, &squares])?;
    let [k] = s.loops(&mean)?;
    let (ko, _) = s.split(k, 1000)?;
    let partial = s.rfactor(ko)?;
    let [block, ki] = s.loops(&partial)?;
    s.parallel(block)?;
    s.vectorize(ki)?;
    assert_eq!(lower(&s, [&x], cpu().target())?.launch_count(), 2);

    let values = tenweft_tests::random(12_345, 0, 1.0) + 100.0;
    let got = build(&s, [&x], &cpu())?.run([cpu().upload(&values)?])?;
    let wide = values.mapv(f64::from);
    approx::assert_relative_eq!(f64::from(got[0].item::<f32>()?), wide.mean().unwrap(), max_relative = 1e-6);
    approx::assert_relative_eq!(f64::from(got[1].item::<f32>()?), wide.var(0.0) * 12_345.0, max_relative = 1e-4);
    Ok(())
}

#[test]
fn the_stages_that_caches_return_can_be_scheduled() -> Result<()> {
    let problem = Problem::new("input a: f32[37, 19], b: f32[150, 19]; c = dense(a, b)", &[]);
    let b = &problem.graph.inputs()[1];
    let c = &problem.graph.outputs()[0];
    let mut s = Schedule::new([c])?;
    let [i, j, _] = s.loops(c)?;
    let (io, jo, ..) = s.tile(i, j, 4, 32)?;
    let tile = s.cache_write(c, Scope::Local, io)?;
    s.compute_at(&tile, jo)?;
    let [rows, columns, depth] = s.loops(&tile)?;
    s.reorder([depth, rows, columns])?;
    s.vectorize(columns)?;
    let packed = s.cache_read(&tile, b, Scope::Global, jo)?;
    let [columns, depth] = s.loops(&packed)?;
    s.reorder([depth, columns])?;
    assert_eq!(problem.fault(&s, &cpu(), 1e-5), None);
    insta::assert_snapshot!(format!("{s}\n{}", s.dot()));
    Ok(())
}

#[test]
fn a_clone_knows_only_its_own_loops() -> Result<()> {
    let y = topi::sum(te::placeholder("x", (8, 8), DType::F32)?, 1, false)?;
    let mut s = Schedule::new([&y])?;
    let [i, k] = s.loops(&y)?;
    let mut clone = s.clone();
    let (io, _) = s.split(i, 2)?;
    clone.split(k, 2)?;
    assert!(clone.unroll(io).unwrap_err().to_string().contains("another schedule"));
    Ok(())
}
