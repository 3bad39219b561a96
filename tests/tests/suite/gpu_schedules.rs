//! Tests schedules that users write for GPUs.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tenweft::prelude::*;
use tenweft_tests::{Problem, present, report, setting};

use crate::random_schedules::{apply, check_random_schedules};

pub fn target() -> Target {
    "cuda:sm_80".parse().unwrap()
}

pub fn matmul(dtype: &str, [m, k, n]: [usize; 3]) -> (Problem, Schedule) {
    let text = format!("input a: {dtype}[M, K], b: {dtype}[K, N]; c = cast(a, f32) @ cast(b, f32)");
    let problem = Problem::new(&text, &[("M", m), ("K", k), ("N", n)]);
    let schedule = tiled(&problem.graph.outputs()[0]).unwrap();
    (problem, schedule)
}

/// Schedules a product in 64 x 64 tiles for blocks of 16 x 16 threads, through shared tiles of both operands.
fn tiled(c: &Tensor) -> Result<Schedule> {
    let mut s = Schedule::new([c])?;
    let [i, j, k] = s.loops(c)?;
    let (block_y, block_x, i, j) = s.tile(i, j, 64, 64)?;
    let (row, column, thread_y, thread_x) = s.tile(i, j, 16, 16)?;
    let (ko, ki) = s.split(k, 16)?;
    s.reorder([block_y, block_x, thread_y, thread_x, ko, ki, row, column])?;
    for (bound_loop, binding) in [
        (block_y, Binding::BlockY),
        (block_x, Binding::BlockX),
        (thread_y, Binding::ThreadY),
        (thread_x, Binding::ThreadX),
    ] {
        s.bind(bound_loop, binding)?;
    }
    s.cache_write(c, Scope::Local, thread_x)?;
    s.unroll(row)?;
    s.unroll(column)?;
    for operand in c.stage().inputs.clone() {
        let shared = s.cache_read(c, &operand, Scope::Shared, ko)?;
        let [y, x] = s.loops(&shared)?;
        s.bind(y, Binding::ThreadY)?;
        s.bind(x, Binding::ThreadX)?;
        if !operand.stage().is_given() {
            s.compute_inline(&operand)?;
        }
    }
    Ok(s)
}

#[test]
fn lower_places_two_barriers_around_both_shared_tiles() -> Result<()> {
    let (problem, s) = matmul("f32", [1, 1, 1]);
    let source = lower(&s, problem.graph.inputs(), &target())?.source();
    assert_eq!([source.matches("(shared + ").count(), source.matches("__syncthreads()").count()], [2, 2]);
    // Every thread reaches the barriers: nothing around a barrier tests `iii` or `jii`, the loops
    // that are bound to threads.
    let mut around = Vec::new();
    for line in source[source.find("extern").unwrap()..].lines() {
        around.truncate((line.len() - line.trim_start().len()) / 4);
        let diverges = around.iter().any(|heading: &&str| heading.contains("ii_") || heading.contains("else"));
        assert!(!(line.contains("__syncthreads") && diverges), "{around:?}");
        around.push(line);
    }
    Ok(())
}

#[test]
fn a_target_refuses_what_it_lacks() -> Result<()> {
    let x = te::placeholder("x", (te::var("n"), 20_000), DType::F32)?;
    let y = te::compute("y", x.shape(), |[i, j]| x.at((i, j)).exp())?;
    let refusal = |trace: &str, target: &str| -> Result<String> {
        Ok(lower(&Schedule::replay([&y], &trace.parse()?)?, [&x], &target.parse()?).unwrap_err().to_string())
    };
    let refusals = [
        refusal("bind y.i block.x", "cpu:portable")?,
        refusal("bind y.i thread.x", "cuda:sm_80")?,
        refusal("bind y.j thread.x", "cuda:sm_80")?,
        refusal("cache_read y x shared y.i", "cuda:sm_75")?,
        refusal("cache_read y x local y.whole", "cuda:sm_80")?,
    ];
    insta::assert_snapshot!(refusals.join("\n"));
    Ok(())
}

/// This trace gives a warp to each 16 x 32 part of a block's 32 x 32 tile.
const MMA: &str = "tile c.i c.j 32 32 -> by bx i j
    tile i j 16 16 -> warp column rows columns
    split c.k 16 -> ko depth
    reorder by bx warp ko column rows columns depth
    bind by block.y
    bind bx block.x
    bind warp thread.y
    unroll column
    cache_write c local warp
    tensorize rows
    cache_read c a shared ko -> left
    storage_align left.i 16 8
    bind left.j thread.x
    double_buffer left
    cache_read c b shared ko -> right
    bind right.j thread.x";

fn half_product(depth: &str) -> Problem {
    Problem::new(
        &format!("input a: bf16[40, 50], b: bf16[50, 45]; c[i, j] += a[i, k].cast(f32) * b[k, j].cast(f32) {depth}"),
        &[],
    )
}

#[test]
fn tensor_cores_by_hand() -> Result<()> {
    let problem = half_product("");
    let s = Schedule::replay(problem.graph.outputs(), &MMA.parse()?)?;
    assert_eq!(lower(&s, problem.graph.inputs(), &target())?.source().matches(" mma_f32(m16n8k16").count(), 2);
    for device in present("tensor cores", &["cuda"]).iter().filter(|device| device.target().has_matrix_instructions()) {
        assert_eq!(problem.fault(&s, device, 1e-5), None);
    }
    Ok(())
}

#[test]
fn the_rules_keep_a_term_with_an_addend_off_tensor_cores() -> Result<()> {
    let uses_tensor_cores = |addend: &str| -> Result<bool> {
        let text =
            format!("input a: f16[64, 64], b: f16[64, 64]; y[i, j] += cast(a[i, k], f32) * cast(b[k, j], f32){addend}");
        let graph = Program::parse(&text)?.graph()?;
        let schedule = schedule::auto(graph.outputs(), &target())?;
        lower(&schedule, graph.inputs(), &target())?;
        Ok(schedule.trace().to_string().contains("tensorize"))
    };
    assert!(uses_tensor_cores("")?);
    assert!(!uses_tensor_cores(" + 1.0")?);
    Ok(())
}

#[test]
fn what_tensor_cores_cannot_do_is_refused() -> Result<()> {
    let refusal = |depth: &str, [old, new]: [&str; 2], target: &str| -> Result<String> {
        let graph = half_product(depth).graph;
        let s = Schedule::replay(graph.outputs(), &MMA.replace(old, new).parse()?);
        let error = s.and_then(|s| lower(&s, graph.inputs(), &target.parse()?)).unwrap_err();
        Ok(error
            .to_string()
            .lines()
            .filter(|line| !line.contains('|') && !line.contains("-->"))
            .collect::<Vec<_>>()
            .join("\n"))
    };
    let edits = [
        ["tensorize rows", "tensorize columns"],
        ["split c.k 16", "split c.k 8"],
        ["cache_write c local warp", ""],
        ["cache_write c local warp", "cache_write c local ko"],
        ["left.i 16 8", "left.i 16 4"],
        ["left.i 16 8", "left.i 16 16"],
        ["bind warp thread.y", "bind warp thread.x"],
        ["bind right.j thread.x", "split right.j 64 -> rounds threads\nbind threads thread.x"],
        ["double_buffer left", "double_buffer c"],
        ["double_buffer left", "multi_buffer left 9"],
        ["double_buffer left", "double_buffer left\ncache_read left a local ko"],
    ];
    let mut refusals = edits.into_iter().map(|edit| refusal("", edit, "cuda:sm_80")).collect::<Result<Vec<_>>>()?;
    refusals.extend([refusal("where k in 49", ["", ""], "cuda:sm_80")?, refusal("", ["", ""], "cuda:sm_75")?]);
    insta::assert_snapshot!(refusals.join("\n"));
    Ok(())
}

#[test]
fn a_tiled_matmul_is_right() {
    for device in present("a tiled matmul", &["cuda"]) {
        for (dtype, sizes) in [("f32", [1, 1, 1]), ("f32", [128, 64, 192]), ("f16", [131, 37, 70]), ("f16", [5, 0, 3])]
        {
            let (problem, s) = matmul(dtype, sizes);
            assert_eq!(problem.fault(&s, &device, 1e-4), None, "{dtype} {sizes:?}");
        }
    }
}

#[test]
fn one_stages_idle_threads_do_not_narrow_what_another_reads() -> Result<()> {
    let problem =
        Problem::new("input x: f32[6]; p = exp(x); q[I] = p[I] * 2; y[I] = q[I] + q[I + 2] + p[I] where I in 4", &[]);
    let trace = "bind y.I thread.x\ncompute_at q y.whole\nsplit q.I 8\nbind q.Ii thread.x\ncompute_at p y.whole\nbind p.i thread.x";
    for device in present("idle threads", &["cuda"]) {
        assert_eq!(problem.fault(&Schedule::replay(problem.graph.outputs(), &trace.parse()?)?, &device, 1e-5), None);
    }
    Ok(())
}

#[test]
fn random_ones_are_right() {
    for device in tenweft_tests::gpus("random GPU schedules", &["cuda"]) {
        // Each feature counts the sources that contain one of its marks. Every source contains the empty mark.
        let features = ["", "barrier|syncthreads", "shuffle", "await_copies", "mma"].map(|mark| (mark, Cell::new(0)));
        check_random_schedules(60, &[device.target().clone()], |problem, s, target| {
            // A block's limits may refuse the schedule.
            let source = lower(s, problem.graph.inputs(), target).ok()?.source();
            let has = |marks: &str| marks.split('|').any(|mark| source.to_lowercase().contains(mark));
            for (marks, count) in &features {
                if has(marks) {
                    count.set(count.get() + 1);
                }
            }
            problem.fault(s, &device, 1e-4)
        });
        let [ran, barriers, shuffles, prefetches, matrices] = features.map(|(_, count)| count.get());
        report(&format!(
            "{ran} GPU schedules ran: {barriers} with barriers, {shuffles} with shuffles, {prefetches} with prefetching, {matrices} on tensor cores"
        ));
        assert!(
            ran >= 30
                && barriers >= 10
                && (shuffles > 0 && prefetches > 0 || !device.target().has_asynchronous_copies())
        );
    }
}

/// A product of 16-bit operands, either of which may be transposed, with sizes that may be run-time ones.
fn random_half_product() -> impl Strategy<Value = (String, [usize; 3])> {
    let size = || select(vec![16, 17, 32, 40, 67]);
    let choices = (select(vec!["f16", "bf16"]), [size(), size(), size()], any::<[bool; 5]>());
    choices.prop_map(|(dtype, sizes, [turns_a, turns_b, fixes_m, fixes_k, fixes_n])| {
        let (a_shape, a) = if turns_a { ("K, M", "k, i") } else { ("M, K", "i, k") };
        let (b_shape, b) = if turns_b { ("N, K", "j, k") } else { ("K, N", "k, j") };
        let mut text = format!(
            "input a: {dtype}[{a_shape}], b: {dtype}[{b_shape}]; c[i, j] += a[{a}].cast(f32) * b[{b}].cast(f32)"
        );
        for (name, size, is_fixed) in [('M', sizes[0], fixes_m), ('K', sizes[1], fixes_k), ('N', sizes[2], fixes_n)] {
            if is_fixed {
                text = text.replace(name, &size.to_string());
            }
        }
        (text, sizes)
    })
}

/// A trace that uses `mma.sync`, with any numbers of warps, of fragments for each, and of slots.
fn random_mma_trace() -> impl Strategy<Value = String> {
    (1..=2, 1..=2, 1..=2, 1..=3).prop_map(|(warps, columns, steps, slots)| {
        let mut trace = format!(
            "tile c.i c.j {} {} -> by bx i j
            tile i j 16 16 -> warp column rows columns
            split c.k {} -> ko k
            split k 16 -> step depth
            reorder by bx warp ko step column rows columns depth
            bind by block.y\nbind bx block.x\nbind warp thread.y
            unroll column\ncache_write c local warp\ntensorize rows\n",
            16 * warps,
            16 * columns,
            16 * steps,
        );
        for operand in ["a", "b"] {
            trace += &format!("cache_read c {operand} shared ko -> {operand}_tile\n");
            trace += &format!("storage_align {operand}_tile.i 32 16\nbind {operand}_tile.j thread.x\n");
            if slots > 1 {
                trace += &format!("multi_buffer {operand}_tile {slots}\n");
            }
        }
        trace
    })
}

/// Random steps almost never add up to what `tensorize` needs, so these start from a tensorized schedule.
#[test]
fn random_ones_on_tensor_cores_are_right() {
    let cases = setting("SCHEDULES", 16);
    let rng_seed = RngSeed::Fixed(setting("SEED", 1));
    let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 50, ..Config::default() };
    let devices = present("random schedules on tensor cores", &["cuda"]);
    let primitives = select(vec!["split", "unroll", "reorder", "vectorize", "bind threads"]);
    let steps = prop::collection::vec((primitives, any::<[u16; 4]>()), 0..4);
    let lowered = Cell::new(0);
    let strategy = (random_half_product(), random_mma_trace(), steps);
    let result = TestRunner::new(config).run(&strategy, |((text, [m, k, n]), trace, steps)| {
        let problem = Problem::new(&text, &[("M", m), ("K", k), ("N", n)]);
        let mut s = Schedule::replay(problem.graph.outputs(), &trace.parse().unwrap()).unwrap();
        for (primitive, picks) in steps {
            apply(&mut s, primitive, picks.map(usize::from));
        }
        // A later step may have turned the product into something that tensor cores cannot do.
        let Ok(program) = lower(&s, problem.graph.inputs(), &target()) else { return Ok(()) };
        prop_assert!(program.source().contains(" mma_f32("));
        lowered.set(lowered.get() + 1);
        for device in devices.iter().filter(|device| device.target().has_matrix_instructions()) {
            prop_assert_eq!(problem.fault(&s, device, 1e-5), None, "{}\n{}", text, s.trace());
        }
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(lowered.get() >= cases / 2, "only {} of {cases} were accepted", lowered.get());
}
