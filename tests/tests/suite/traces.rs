//! Traces: printed, edited, parsed and replayed.

use tenweft::prelude::*;
use tenweft::schedule::Trace;
use tenweft_tests::{Problem, cpu, models};

#[test]
fn replaying_each_rules_trace_gives_the_same_source() -> Result<()> {
    let programs = [
        models::lltm("B", 50, 70),
        models::lstm(64, 3, 28, 128),
        models::attention(8, 512, 64),
        models::convolution("bf16", 2, 32, 20),
        include_str!("fixtures/einsum.te").to_owned(),
        "input größe: f16[9, 70000]; a = argmax(größe, 1); b = softmax(größe, 0); output a, b, größe".to_owned(),
    ];
    let targets = [cpu().target().clone(), "cuda:sm_90".parse()?];
    for (text, target) in programs.iter().flat_map(|text| targets.clone().map(|target| (text, target))) {
        let graph = Program::parse(text)?.graph()?;
        // From the text again, as a later process would.
        let again = Program::parse(text)?.graph()?;
        for rule in [schedule::injective, schedule::reduce, schedule::gemm, schedule::auto] {
            let chosen: Schedule = rule(graph.outputs(), &target)?;
            let replayed = Schedule::replay(again.outputs(), &chosen.trace().to_string().parse()?)?;
            assert_eq!(replayed.trace(), chosen.trace());
            assert!(
                lower(&replayed, again.inputs(), &target)?.source()
                    == lower(&chosen, graph.inputs(), &target)?.source()
            );
        }
    }
    Ok(())
}

#[test]
fn traces_of_each_version_replay() -> Result<()> {
    let text =
        "input a: f32[9, 70], b: f32[70, 40]; s = a * 2; c = s @ b; d = c + 1; y = d * 2; z = d - 3; output y, z";
    let problem = Problem::new(text, &[]);
    let s = Schedule::replay(problem.graph.outputs(), &include_str!("fixtures/cpu-v1.trace").parse()?)?;
    assert!(!s.awaits_rules());
    assert_eq!(problem.fault(&s, &cpu(), 1e-5), None);

    let problem = Problem::new(include_str!("fixtures/operators.te"), &[("B", 3)]);
    let s = Schedule::replay(problem.graph.outputs(), &include_str!("fixtures/operators-v1.trace").parse()?)?;
    assert!(!s.awaits_rules());
    assert_eq!(problem.fault(&s, &cpu(), 1e-4), None);

    let problem = Problem::new(include_str!("fixtures/gradients.te"), &[]);
    let s = Schedule::replay(problem.graph.outputs(), &include_str!("fixtures/gradients-v1.trace").parse()?)?;
    assert!(!s.awaits_rules());
    assert_eq!(problem.fault(&s, &cpu(), 1e-4), None);

    let problem = Problem::new(include_str!("fixtures/einsum.te"), &[]);
    let s = Schedule::replay(problem.graph.outputs(), &include_str!("fixtures/einsum-v1.trace").parse()?)?;
    assert!(!s.awaits_rules());
    assert_eq!(problem.fault(&s, &cpu(), 1e-4), None);

    let problem = Problem::new(include_str!("fixtures/rewrites.te"), &[]);
    let s = Schedule::replay(problem.graph.outputs(), &include_str!("fixtures/rewrites-v2.trace").parse()?)?;
    assert!(!s.awaits_rules());
    assert_eq!(problem.fault(&s, &cpu(), 1e-4), None);

    let graph = Program::parse("input a: bf16[64, 64], b: bf16[64, 64]; c = a @ b")?.graph()?;
    let s = Schedule::replay(graph.outputs(), &include_str!("fixtures/gpu-v1.trace").parse()?)?;
    assert!(lower(&s, graph.inputs(), &"cuda:sm_80".parse()?)?.source().contains("mma.sync"));
    Ok(())
}

fn matmul() -> Problem {
    Problem::new("input a: f32[9, 70], b: f32[70, 40]; c = a @ b", &[])
}

#[test]
fn an_edited_trace_may_name_its_own_results() -> Result<()> {
    let text = "\u{feff}# split the depth\r\n\tsplit c.k 16 -> blocks, depth  # 70 = 4 * 16 + 6\r\n\r\nrfactor blocks -> sums\r\n\
        split sums.i 4\r\nparallel sums.ko\r\ncache_read sums b local sums.io -> panel\r\nvectorize panel.j";
    let problem = matmul();
    let s = Schedule::replay(problem.graph.outputs(), &text.parse()?)?;
    assert_eq!(problem.fault(&s, &cpu(), 1e-5), None);
    insta::assert_snapshot!(format!("{}\n{s}", s.trace()));
    Ok(())
}

#[test]
fn a_bad_line_is_pointed_at() {
    let problem = matmul();
    let message = |line: &str| {
        let trace = format!("split c.i 4\n{line}").parse::<Trace>();
        trace.and_then(|trace| Schedule::replay(problem.graph.outputs(), &trace)).unwrap_err().to_string()
    };
    let lines = [
        "vectorise c.j",
        "split c.j",
        "split c.j four",
        "unroll c.i",
        "unroll c.q",
        "unroll cc.j",
        "parallel c.k",
        "bind c.j x",
        "-> y",
        "tenweft-trace 3",
        "rewrite fold_constants",
    ];
    insta::assert_snapshot!(lines.map(message).join("\n\n"));
}

fn replayed(problem: &Problem, steps: &str) -> Result<Schedule> {
    Schedule::replay(problem.graph.outputs(), &steps.replace(';', "\n").parse()?)
}

#[test]
fn a_cache_stays_where_its_reader_can_see_it_even_while_unread() {
    let problem = Problem::new("input x: f32[5]; b = x * 2; c = b + 1; d = x + 3; output c, d", &[]);
    let steps = "compute_inline b; cache_read c x local c.i -> k; compute_root b; compute_at k d.i";
    assert!(replayed(&problem, steps).unwrap_err().to_string().contains("cannot see it"));
}

#[test]
fn huge_factors_on_small_sizes_are_cheap_or_refused() -> Result<()> {
    let problem =
        Problem::new("input x: f32[N, M]; a = x + 1; b = a * 2; s = sum(b); output b, s", &[("N", 5), ("M", 3)]);
    for steps in [
        "tile b.i b.j 4294967296 4294967296 -> io jo ii ji; compute_at a jo; cache_write b local jo; fuse ii ji",
        "split s.l 1099511627776 -> o i; rfactor o",
    ] {
        assert_eq!(problem.fault(&replayed(&problem, steps)?, &cpu(), 1e-6), None);
    }
    assert!(
        replayed(&problem, "split b.i 4294967296 -> o i; split o 4294967296").unwrap_err().to_string().contains("2^48")
    );
    Ok(())
}

#[test]
fn a_tile_of_a_fused_loop_computes_only_its_own_part() -> Result<()> {
    let problem = Problem::new("input x: f32[100, 1000]; a = x + 1; b = a * 2", &[]);
    let s = replayed(&problem, "fuse b.i b.j -> f; split f 8 -> o i; compute_at a o")?;
    assert!(lower(&s, problem.graph.inputs(), cpu().target())?.source().contains("f32 a_[16]"));
    assert_eq!(problem.fault(&s, &cpu(), 0.0), None);
    Ok(())
}
