//! Graph rewrites: what they save, what they must keep, and how schedules and traces live with them.

use ndarray::{Array2, array};
use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu, floats, run_program, usual_devices};

fn launches(problem: &Problem, schedule: &Schedule) -> usize {
    lower(schedule, problem.graph.inputs(), cpu().target()).unwrap().launch_count()
}

/// The passes that change the program. The result must agree with the evaluator's, on the graph as written.
#[track_caller]
fn passes_of(problem: &Problem) -> Vec<String> {
    for device in usual_devices("rewrites") {
        assert_eq!(problem.fault(&problem.auto(&device), &device, 1e-4), None, "on {device}");
    }
    let trace = problem.auto(&cpu()).trace().to_string();
    trace.lines().filter_map(|line| Some(line.strip_prefix("rewrite ")?.to_owned())).collect()
}

#[test]
fn on_cpus_and_gpus_a_sum_that_is_written_twice_runs_once() {
    let inputs = "input x: f32[30, 20], w: f32[20, 30]";
    for (once, twice) in [
        ("a = sum(exp(x)); y = a * a", "y = sum(exp(x)) * sum(exp(x))"),
        ("a[] += x[I, J]; y = a * a", "a[] += x[I, J]; b[] += x[P, Q]; y = a * b"),
        ("a = x @ w; y = a @ a", "y = (x @ w) @ (x @ w)"),
        ("a = cumsum(transpose(x), 0); y = a * a", "y = cumsum(transpose(x), 0) * cumsum(transpose(x), 0)"),
    ] {
        let [once, twice] = [once, twice].map(|text| Problem::new(&format!("{inputs}; {text}"), &[]));
        assert_eq!(passes_of(&twice), ["merge_equal_stages"]);
        assert_eq!(launches(&twice, &twice.auto(&cpu())), launches(&once, &once.auto(&cpu())));
        assert!(passes_of(&once).is_empty());
    }
}

/// The most points that any stage has after the rewrites, where each run-time size is 20.
fn most_points(problem: &Problem) -> i128 {
    let rewritten = tenweft_schedule::RewrittenGraph::new(problem.graph.outputs(), cpu().target()).unwrap();
    let mut pending = rewritten.outputs().to_vec();
    let mut most = 0;
    while let Some(tensor) = pending.pop() {
        let extents = tensor.stage().extents();
        most = most.max(extents.iter().map(|extent| extent.with_sizes(|_| 20).constant()).product());
        pending.extend_from_slice(&tensor.stage().inputs);
    }
    most
}

#[test]
fn einsum_and_its_gradients_take_a_cheap_order() {
    let inputs = "input a: f64[20, 20], b: f64[N, N], h: bf16[20, 20], i: i8[20, 20], v: f64[20], u: f32[20]";
    for statements in [
        "y = einsum('ij,jk,k->i', a, b, v)",
        "y = einsum('i,j,k,ij,jk->', v, v, v, a, b)",
        "y = einsum('ij,kl,l->', h, h, u)",
        "y = einsum('ij,jk,kk->', i, i, i)",
        "y = grad(einsum('ij,jk,kl,l->i', a, a, a, v) ** 2, [a])",
    ] {
        let problem = Problem::new(&format!("{inputs}; {statements}"), &[("N", 20)]);
        assert_eq!(passes_of(&problem)[0], "reorder_products", "{statements}");
        assert_eq!(most_points(&problem), 20 * 20, "{statements}");
    }
}

/// Trying every order of these operands would never end.
#[test]
fn an_einsum_of_many_operands_is_reordered() {
    let letters: Vec<char> = ('a'..='z').chain('A'..='Z').collect();
    let matrices: String = letters.windows(2).map(|pair| format!("{}{},", pair[0], pair[1])).collect();
    let text = format!("input m: i32[20, 20], v: i32[20]; y = einsum('{matrices}Z->a', {}v)", "m, ".repeat(51));
    let problem = Problem::new(&text, &[]);
    assert_eq!(passes_of(&problem), ["reorder_products"]);
    assert_eq!(most_points(&problem), 20 * 20);
}

#[test]
fn a_product_keeps_an_order_that_is_written_out_or_cheap() {
    let inputs = "input a: f32[40, 40], v: f32[40], x: f32[N, 40]; param p: f32[40, 40], q: f32[40, 40]";
    for statements in [
        "y = (a @ p) @ v",
        "y = einsum('ik,k->i', einsum('ij,jk->ik', a, p), v)",
        "y = einsum('i,ij,jk->k', v, a, p)",
        // `bind` computes the product of the params.
        "y = einsum('ij,jk,k->i', p, q, v)",
        // The other order is cheaper only if there are many rows.
        "y = einsum('ni,ij,jk->nk', x, a, p)",
    ] {
        assert!(passes_of(&Problem::new(&format!("{inputs}; {statements}"), &[("N", 3)])).is_empty(), "{statements}");
    }
}

#[test]
fn stages_that_differ_in_anything_stay_apart() {
    for pair in [
        ["sum(x, 0)", "sum(x, 1)"],
        ["sum(x, 0)", "max(x, 0)"],
        ["sum(x, 0)", "sum(z, 0)"],
        ["1 / (abs(x) * 0.0)", "1 / (abs(z) * -0.0)"],
        ["1 / (x * 0.0)", "1 / (x * -0.0)"],
        ["cumsum(wide, 0)", "cumsum(wide, 1)"],
        ["cast(cast(x, f16), f32)", "cast(cast(x, bf16), f32)"],
        ["concatenate([x, z], 0) * 2", "concatenate([z, x], 0) * 2"],
    ] {
        let text =
            format!("input x: f32[5, 5], z: f32[5, 5], wide: f64[5, 5]; a = {}; b = {}; output a, b", pair[0], pair[1]);
        assert!(passes_of(&Problem::new(&text, &[])).is_empty(), "{text}");
    }
}

#[test]
fn all_pairs_are_not_merged_into_one_stored_array() -> Result<()> {
    let is_merged = |text: &str| -> Result<bool> {
        let graph = Program::parse(text)?.graph()?;
        Ok(schedule::auto(graph.outputs(), cpu().target())?.trace().to_string().contains("merge_equal_stages"))
    };
    for points in ["14000", "N"] {
        let first = format!("input k: f32[{points}, 32]; u = max(k @ transpose(k), 1)");
        assert!(!is_merged(&format!("{first}; y = u - min(k @ transpose(k), 0)"))?);
        assert!(is_merged(&format!("{first}; y = u - max(k @ transpose(k), 1)"))?);
    }
    Ok(())
}

#[test]
fn two_updates_of_equal_arrays_keep_an_array_each() {
    let text = "input x: f32[6], u: f32[3], v: f32[3]
        a = exp(x); a[2 * I] +=. u[I]
        b = exp(x); b[2 * I] +=. v[I]
        c = exp(x); output a, b, c";
    assert_eq!(passes_of(&Problem::new(text, &[])), ["merge_equal_stages"]);
}

#[test]
fn equal_outputs_keep_their_names_and_their_arrays() -> Result<()> {
    let problem =
        Problem::new("input x: f32[9]; hidden = sum(x); a = sum(x); b = sum(x); c = hidden + 1; output b, c, a", &[]);
    assert_eq!(passes_of(&problem), ["merge_equal_stages"]);
    let module = compile(problem.graph.inputs(), problem.graph.outputs(), &cpu())?;
    assert_eq!(module.outputs().iter().map(|port| port.name()).collect::<Vec<_>>(), ["b", "c", "a"]);
    Ok(())
}

#[test]
fn a_call_still_makes_every_check() {
    let x = || ("x", floats(&[3], &[1.0]));
    let indices = ("i", cpu().upload(&array![7_i64]).unwrap());
    let unused_index = "y = where(take(x, i, 0) > 0, sum(x), sum(x))";
    let message = run_program(unused_index, &[x(), indices], &cpu()).unwrap_err().to_string();
    assert!(message.contains("out of range"), "{message}");

    // The two sums differ only in that the second requires `N` to equal `M`.
    let sized = "input x: f32[N], z: f32[M]; a[] += x[I]; b[] += x[I].when(true, z[I]); y = a + b";
    assert!(run_program(sized, &[x(), ("z", floats(&[3], &[1.0]))], &cpu()).is_ok());
    assert!(run_program(sized, &[x(), ("z", floats(&[4], &[1.0]))], &cpu()).is_err());
}

#[test]
fn on_cpus_and_gpus_small_constants_need_no_kernel() -> Result<()> {
    let problem = Problem::new("input x: f32[4]; y = x / sum(arange(100)) + argmax(arange(7) % 4, 0)", &[]);
    assert_eq!(passes_of(&problem), ["fold_constants"]);
    assert_eq!(lower(&problem.auto(&cpu()), problem.graph.inputs(), cpu().target())?.kernel_count(), 1);

    let x = te::placeholder("x", 2, DType::F32)?;
    let matrix = te::constant(&array![[1.0_f32, 2.0], [3.0, 4.0]])?;
    let y = topi::matmul(topi::matmul(&matrix, &matrix)?, &x)?;
    assert!(schedule::auto([&y], cpu().target())?.trace().to_string().contains("fold_constants"));
    let got = compile([&x], [&y], &cpu())?.run([floats(&[2], &[1.0, 10.0])])?;
    assert_eq!(got[0].to_ndarray::<f32>()?, array![107.0, 235.0].into_dyn());
    Ok(())
}

#[test]
fn formulas_and_costly_or_inexact_constants_are_not_folded() {
    for value in
        ["arange(4) * 2", "sum(arange(100000) % 3)", "max(exp(arange(4) * 0.1))", "sum(full([99999, 1, 0], 1.0), 2)"]
    {
        assert!(passes_of(&Problem::new(&format!("input x: f32[4]; y = x + {value}"), &[])).is_empty(), "{value}");
    }
}

/// The stages of floats that are stored whole and have as many elements as the weights.
fn stored_weights(problem: &Problem, elements: usize) -> usize {
    let schedule = problem.auto(&cpu());
    let roots = schedule.to_string();
    let is_stored = |tensor: &&Tensor| {
        let size: usize = tensor.shape().iter().map(|size| size.as_usize().unwrap_or(1000)).product();
        size >= elements
            && tensor.dtype().is_float()
            && roots.lines().any(|line| line.starts_with("compute") && line.ends_with(&tensor.declaration()))
    };
    schedule.stages().iter().filter(is_stored).count()
}

#[test]
fn on_cpus_and_gpus_a_lookup_decodes_only_what_it_finds() {
    let inputs =
        "input i: i64[5], j: i64[5]; param q: i8[400, 512], h: f16[V, 512], s: f32[400, 1], blocks: f32[400, 16]";
    for statements in [
        "y = take(cast(q, f32) * s, i, 0)",
        "y = take(cast(h, f32), i, 0)",
        "y = take(transpose(cast(q, f32) * s), i, 1)",
        "w = cast(q, f32) * s; y[N] = w[i[N], j[N]]",
        "w[R, K] = q[R, K] * blocks[R, K // 32]; y = take(w, i, 0)",
    ] {
        let problem = Problem::new(&format!("{inputs}; {statements}"), &[("V", 300)]);
        assert_eq!(passes_of(&problem), ["decode_where_read"], "{statements}");
        assert_eq!(stored_weights(&problem, 400 * 512), 0, "{statements}");
    }
    // Neither formula steps evenly along the axis that data indexes.
    for statements in ["w[R, K] = q[R, K] * blocks[R, K // 32]; y = take(w, i, 1)", "y = take(flip(q * s, [0]), i, 0)"]
    {
        let problem = Problem::new(&format!("{inputs}; {statements}"), &[("V", 300)]);
        assert!(passes_of(&problem).is_empty(), "{statements}");
        assert!(stored_weights(&problem, 400 * 512) > 0, "{statements}");
    }
}

#[test]
fn each_reader_of_a_narrow_weight_decodes_it() {
    let inputs = "input x: f32[1, 2048], i: i64[1]; param q: i8[2048, 2048], s: f32[2048, 1]; w = cast(q, f32) * s";
    for statements in ["y = relu(dense(x, w)) @ w", "y = dense(take(w, i, 0), w)"] {
        let problem = Problem::new(&format!("{inputs}; {statements}"), &[]);
        assert_eq!(problem.fault(&problem.auto(&cpu()), &cpu(), 1e-3), None);
        assert_eq!(stored_weights(&problem, 2048 * 2048), 0, "{statements}");
    }
}

#[test]
fn the_steps_of_a_recurrence_share_one_decoding() {
    let steps = "y = tanh(tanh(tanh(tanh(x @ w) @ w) @ w) @ w)";
    for (size, steps) in [("2048", steps), ("N", "y = tanh(x @ w) @ w")] {
        let text = format!("input x: f32[1, {size}]; param q: f16[{size}, {size}]; w = cast(q, f32) / 300; {steps}");
        let graph = Program::parse(&text).unwrap().graph().unwrap();
        let trace = schedule::auto(graph.outputs(), cpu().target()).unwrap().trace().to_string();
        assert!(!trace.contains("rewrite"), "{text}");
    }
}

#[test]
fn a_decoded_element_is_rounded_before_it_is_summed() -> Result<()> {
    let text = "w = cast(q, f32) * 0.1; y[K] += w[rows[R], K]";
    let opposite_rows = Array2::from_shape_fn((2, 40_000), |(row, column)| (column % 100) as i8 * [1, -1][row]);
    let arrays = [("q", cpu().upload(&opposite_rows)?), ("rows", cpu().upload(&array![0_i64, 1])?)];
    assert!(run_program(text, &arrays, &cpu())?[0].to_ndarray::<f32>()?.iter().all(|&sum| sum == 0.0));
    Ok(())
}

#[test]
fn a_module_keeps_a_param_that_no_value_needs() -> Result<()> {
    let text = "input i: i64[3]; param p: i8[65536, 2], q: i8[65536, 2]
        w[I, K] = p[I, K].cast(f32).when(K == 0, q[I, K].cast(f32)); y[N] = w[i[N], 1]";
    let graph = Program::parse(text)?.graph()?;
    assert_eq!(compile(graph.inputs(), graph.outputs(), &cpu())?.params().len(), 2);
    Ok(())
}

const TWO_SUMS: &str = "input x: f32[64, 64]; e = exp(x); a = sum(e, 1); b = sum(e, 1); y = a * b";

#[test]
fn a_users_schedule_and_a_trace_of_version_1_get_the_graph_as_written() -> Result<()> {
    let problem = Problem::new(TWO_SUMS, &[]);
    assert_eq!(launches(&problem, &Schedule::new(problem.graph.outputs())?), 4);
    let replayed = Schedule::replay(problem.graph.outputs(), &"tenweft-trace 1\nparallel a.i\nunroll b.k".parse()?)?;
    assert_eq!(launches(&problem, &replayed), 4);
    Ok(())
}

#[test]
fn a_printed_trace_replays_its_rewrites() -> Result<()> {
    let problem = Problem::new(TWO_SUMS, &[]);
    let chosen = problem.auto(&cpu());
    let text = chosen.trace().to_string();
    assert!(text.starts_with("tenweft-trace 2\nrewrite merge_equal_stages\n"), "{text}");
    let replayed = Schedule::replay(problem.graph.outputs(), &text.parse()?)?;
    let source = |schedule| lower(schedule, problem.graph.inputs(), cpu().target()).map(|lowered| lowered.source());
    assert_eq!(source(&replayed)?, source(&chosen)?);
    Ok(())
}

#[test]
fn a_default_schedule_still_takes_the_users_tensors() -> Result<()> {
    let x = te::placeholder("x", (64, 64), DType::F32)?;
    let scaled = &x * 2.0;
    let [a, b] = ["a", "b"].map(|name| te::compute(name, 64, |[i]| te::sum(64, |[k]| scaled.at((i, k)))).unwrap());
    let y = te::compute("y", (64, 64), |[i, j]| a.at(i) * b.at(j))?;
    let mut schedule = schedule::injective([&y], cpu().target())?;
    assert_eq!(schedule.all_loops(&a)?, schedule.all_loops(&b)?);
    schedule.cache_read(&y, &b, Scope::Local, schedule.whole(&y)?)?;
    let got = build(&schedule, [&x], &cpu())?.run([floats(&[64, 64], &[0.5])])?;
    assert!(got[0].to_ndarray::<f32>()?.iter().all(|&value| value == 4096.0));
    Ok(())
}

#[test]
fn a_trace_that_names_a_stage_of_an_earlier_release_gives_way_to_the_rules() -> Result<()> {
    let problem = Problem::new("input x: f32[64, 64]; total = softmax(x)", &[]);
    let replay = |text: &str| Schedule::replay(problem.graph.outputs(), &text.parse()?);
    let source = |schedule: &Schedule| lower(schedule, problem.graph.inputs(), cpu().target()).unwrap().source();
    for removed in ["total_shifted", "multiply_2"] {
        let outdated = replay(&format!("tenweft-trace 1\nparallel total.i\ncompute_inline {removed}"))?;
        assert_eq!(source(&outdated), source(&problem.auto(&cpu())));
    }
    assert!(replay("tenweft-trace 1\ncompute_inline total_shifted")?.awaits_rules());
    for mistake in [
        "tenweft-trace 1\nparallel total.i\nunroll totl.j",
        "tenweft-trace 1\nparallel total.q",
        "tenweft-trace 1\nparallel product.i",
        "parallel total.i\ncompute_inline total_shifted",
    ] {
        assert!(replay(mistake).is_err(), "{mistake}");
    }
    Ok(())
}
