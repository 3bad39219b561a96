//! Compares sharded graphs with the whole graphs.

use tenweft::dist::{self, Group};
use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu};

use super::{assert_all_close, on_ranks, reference};

const MLP: &str = "input x: f32[B, 20]; param w1: f32[20, 32], b1: f32[32], w2: f32[32, 12], b2: f32[12]
    y = relu(x @ w1 + b1) @ w2 + b2";

/// Checks the outputs with these inputs split, and gives the collectives.
fn check(problem: &Problem, splits: &[(&str, usize)], world: &Group, device: &Device) -> Result<Vec<String>> {
    let given: Vec<&Tensor> = problem.graph.inputs().iter().chain(problem.graph.params()).collect();
    let named = |&(name, axis): &(&str, usize)| (*given.iter().find(|tensor| tensor.name() == name).unwrap(), axis);
    let sharded = dist::shard(problem.graph.outputs(), splits.iter().map(named), world)?;
    let part =
        |(tensor, (name, array)): (&&Tensor, &(String, NdArray))| Ok((name.clone(), sharded.part(tensor, array)?));
    let parts = given.iter().zip(&problem.arrays).map(part).collect::<Result<Vec<_>>>()?;
    for (name, axis) in splits {
        let size = |arrays: &[(String, NdArray)]| {
            arrays.iter().find(|(array_name, _)| array_name == name).unwrap().1.shape()[*axis]
        };
        assert_eq!(size(&parts) * world.size(), size(&problem.arrays));
    }
    let inputs = problem.graph.inputs().iter().map(|input| sharded.local(input)).collect::<Result<Vec<_>>>()?;
    let module = compile(&inputs, sharded.outputs(), device)?.bind(parts.iter().map(|(name, array)| (name, array)))?;
    let got = module.run(parts[..inputs.len()].iter().map(|(_, array)| array))?;
    assert_eq!(problem.fault_in(&got, 1e-4), None, "with {splits:?} split");

    let lowered = lower(&schedule::auto(sharded.outputs(), cpu().target())?, &inputs, cpu().target())?.to_string();
    let steps = lowered.lines().filter_map(|line| line.strip_prefix("call: ")?.split([' ', '(']).next());
    Ok(steps.filter(|step| *step != "kernel").map(String::from).collect())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn each_adds_only_the_collectives_that_it_needs() {
    let attention = "input x: f32[6, 16]; param q: f32[16, 16], v: f32[16, 16], o: f32[16, 16]
        a = transpose(reshape(x @ q, [6, 4, 4]), [1, 0, 2]); b = transpose(reshape(x @ v, [6, 4, 4]), [1, 0, 2])
        y = reshape(transpose(softmax(matmul(a, a, transpose_b=true)) @ b, [1, 0, 2]), [6, 16]) @ o";
    let gradient = format!("{MLP}; g1, g2 = grad(y * y, [w1, w2]); total = sum(g1) + sum(g2, [0, 1]); output total");
    let columns_then_rows = [("w1", 1), ("b1", 0), ("w2", 0)];
    let cases = [
        (MLP, &columns_then_rows[..], &["all_reduce"][..]),
        (MLP, &[("x", 0)], &["all_gather"]),
        (MLP, &[("w2", 1), ("b2", 0)], &["all_gather"]),
        (attention, &[("q", 1), ("v", 1), ("o", 0)], &["all_reduce"]),
        (&gradient, &columns_then_rows, &["all_reduce"; 3]),
        ("input x: f32[5, 8]; y = sum(softmax(x), 1)", &[("x", 1)], &["all_reduce"; 3]),
        ("input x: f32[8, 5]; y = sum(cumsum(concatenate([x, x], 1), 1))", &[("x", 0)], &["all_reduce"]),
    ];
    on_ranks("sharding::each_adds_only_the_collectives_that_it_needs", |world| {
        for (text, splits, expected) in cases {
            let collectives = check(&Problem::new(text, &[("B", 8)]), splits, world, &cpu())?;
            assert_eq!(collectives, if world.size() > 1 { expected } else { &[] }, "{text}");
        }
        Ok(())
    });
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn any_axes_of_any_graph() {
    let statements = [
        "y = a @ b + a",
        "y = layer_norm(a, sum(b, 0), max(b, 1))",
        "y = argmax(a * b); z = argmin(a, 0); w = any(b > 0.9, 1); output y, z, w",
        "y = cumsum(a, 0) + cumsum(b, 1) + prod(a, 0)",
        "y = concatenate([a, flip(b, 0), a], 0)",
        "y = reshape(a, [4, 16]) + reshape(transpose(b), [4, 16])",
        "y = take(a, cast(b * 7, i32), 1)",
        "y = a + 0; y[(b[I, 0] * 7).cast(i32), J] +=. b[I, J]",
        "y = a + 0; y[I, 2 * J] =. b[I, J] where J in 4",
        "y = max_pool2d(conv2d(reshape(a, [2, 2, 4, 4]), reshape(b, [8, 2, 2, 2]), padding=1), 2)",
        "y[I, J] = a[I - 1, J].when(I > 0, 0.0) * b[I, J] + I",
        "y, z = grad(log_softmax(relu(a) @ b) * max(a, 0) + cumsum(b, 0), [a, b])",
    ];
    let axes = [None, Some(0), Some(1)];
    on_ranks("sharding::any_axes_of_any_graph", |world| {
        for statement in &statements {
            for left in axes {
                for right in axes {
                    let problem = Problem::new(&format!("input a: f32[8, 8], b: f32[8, 8]; {statement}"), &[]);
                    let splits: Vec<_> = [("a", left), ("b", right)]
                        .into_iter()
                        .filter_map(|(name, axis)| Some((name, axis?)))
                        .collect();
                    check(&problem, &splits, world, &reference()).map_err(|error| error.context(statement))?;
                }
            }
        }
        Ok(())
    });
}

/// Every rank has the whole output, so the sum of their results counts the output once for each rank.
#[test]
fn a_sharded_graph_can_be_differentiated() {
    on_ranks("sharding::a_sharded_graph_can_be_differentiated", |world| {
        let problem = Problem::new(
            "input a: f32[8, 8], b: f32[8, 8]; y = concatenate([softmax(cumsum(a, 1)), relu(b)], 1) * 2; output y",
            &[],
        );
        let [a, b] = problem.graph.inputs() else { unreachable!() };
        let y = &problem.graph.outputs()[0];
        let sharded = dist::shard([y], [(a, 0)], world)?;
        let local_a = sharded.local(a)?;
        let whole = &sharded.outputs()[0];
        let got = compile([&local_a, b], te::grad(whole * whole / world.size() as f64, [&local_a])?, &cpu())?;
        let got = got.run([&sharded.part(a, &problem.arrays[0].1)?, &problem.arrays[1].1])?;
        let want = compile([a, b], te::grad(y * y, [a])?, &reference())?.run(problem.inputs())?;
        assert_all_close(&got, &[sharded.part(a, &want[0])?], "the gradient");
        Ok(())
    });
}
