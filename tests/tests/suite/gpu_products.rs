//! Tests products on CUDA GPUs beyond their default tiles: split depths, rounded factors, bytes with zero points, and pipelines.

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_schedule::{Choices, auto_with};
use tenweft_tests::{Problem, gpus, models};

fn source(problem: &Problem, target: &Target) -> String {
    lower(&schedule::auto(problem.graph.outputs(), target).unwrap(), problem.graph.inputs(), target).unwrap().source()
}

fn gpus_with_tensor_cores() -> Vec<Device> {
    let mut devices = gpus("products on tensor cores", &["cuda"]);
    devices.retain(|device| device.target().has_matrix_instructions());
    devices
}

#[test]
fn the_depth_is_split_where_blocks_are_too_few() -> Result<()> {
    let shapes = [
        ([64, 4096, 4096], true),
        ([128, 65536, 128], true),
        ([256, 50257, 256], true),
        ([1024; 3], false),
        ([4096; 3], false),
    ];
    for ([m, k, n], is_split) in shapes {
        let graph = Program::parse(&format!("input a: bf16[{m}, {k}], b: bf16[{k}, {n}]; y = a @ b"))?.graph()?;
        let trace = schedule::auto(graph.outputs(), &"cuda:sm_90".parse()?)?.trace().to_string();
        assert_eq!([trace.contains("rfactor_first"), trace.contains("tensorize")], [is_split, true], "{m} x {k} x {n}");
        assert_eq!(trace.starts_with("tenweft-trace 2"), is_split);
    }
    Ok(())
}

#[test]
fn a_short_last_part_stays_on_tensor_cores() {
    // The second operand is not 0 where its source is read as 0.
    for text in ["y = a @ b", "y = a @ exp(b)"] {
        let problem = Problem::new(&format!("input a: bf16[16, 4203], b: bf16[4203, 20]; {text}"), &[]);
        for device in gpus_with_tensor_cores() {
            let schedule = problem.auto(&device);
            assert!(["rfactor_first", "tensorize"].iter().all(|step| schedule.trace().to_string().contains(step)));
            assert_eq!(problem.fault(&schedule, &device, 1e-2), None, "{text}");
        }
    }
}

#[test]
fn a_precision_puts_f32_on_tensor_cores() -> Result<()> {
    let programs = [
        "input a: f32[40, 50], b: f32[50, 36]; y = a @ b".to_owned(),
        "input a: f32[50, 33], b: f16[20, 50]; y = matmul(a, b, transpose_a=true, transpose_b=true)".to_owned(),
        models::attention(1, 40, 16),
    ];
    // The least error shows that the factors really were rounded.
    let precisions =
        [(Precision::Tf32, "f32.tf32.tf32.f32", 1e-5, 4e-3), (Precision::Bf16, "f32.bf16.bf16.f32", 1e-4, 3e-2)];
    let exact: Target = "cuda:sm_80".parse()?;
    programs.par_iter().for_each(|text| {
        let problem = Problem::new(text, &[]);
        assert!(!source(&problem, &exact).contains("mma"));
        for (precision, instruction, least_error, most_error) in precisions {
            assert!(source(&problem, &exact.clone().with_precision(precision)).contains(instruction), "{text}");
            for device in gpus_with_tensor_cores().into_iter().map(|device| device.with_precision(precision)) {
                let outputs = problem.module(&problem.auto(&device), &device).run(problem.inputs_on(&device)).unwrap();
                assert_eq!(problem.fault_in(&outputs, most_error), None, "{precision}: {text}");
                assert_ne!(problem.fault_in(&outputs, least_error), None, "{precision}: {text}");
            }
        }
    });
    Ok(())
}

#[test]
fn bytes_with_zero_points_reach_tensor_cores_exactly() -> Result<()> {
    let text = "input a: u8[33, 70], p: u8[]; param b: i8[70, 40], q: i8[40]
        y = (cast(a, i32) - cast(p, i32)) @ (cast(b, i32) - cast(q, i32))";
    let problem = Problem::new(text, &[]);
    assert!(source(&problem, &"cuda:sm_80".parse()?).contains("s32.u8.s8.s32"));
    for device in gpus_with_tensor_cores() {
        assert_eq!(problem.fault(&problem.auto(&device), &device, 0.0), None);
    }
    Ok(())
}

/// The schedule in which the tuner has taken `option` for the pipeline, on a GPU so small that each block has several tiles.
fn pipelined(problem: &Problem, option: &str) -> Schedule {
    let target = "cuda:sm_90".parse::<Target>().unwrap().with_threads(2);
    let schedule = |choices: &Choices| auto_with(problem.graph.outputs(), &target, choices).unwrap();
    let (default, decisions) = schedule(&Choices::new());
    assert!(!default.trace().to_string().contains("pipeline"));
    let parameter = decisions.keys().find(|parameter| parameter.name == "pipeline").unwrap();
    let (tuned, _) = schedule(&Choices::from([(parameter.clone(), option.to_owned())]));
    assert!(tuned.trace().to_string().contains("pipeline"));
    tuned
}

#[test]
fn pipelines_are_right() {
    let programs = [
        ("input a: bf16[130, 328], b: bf16[328, 264]; y = a @ b", "2x256x4"),
        ("input a: f16[M, 72], b: f16[70, 72], c: f16[70]; y = relu(dense(a, b, c))", "2x128x6"),
        // This has more tiles than a GPU has multiprocessors.
        (
            "input a: bf16[140, 24, 16], b: bf16[24, 16]; y[N, I, J] += a[N, L, I].cast(f32) * b[L, J].cast(f32)",
            "1x64x8",
        ),
    ];
    let mut devices = gpus("pipelines", &["cuda"]);
    devices.retain(|device| device.target().is_architecture_specific());
    programs.par_iter().for_each(|(text, option)| {
        let problem = Problem::new(text, &[("M", 150)]);
        let schedule = Schedule::replay(problem.graph.outputs(), pipelined(&problem, option).trace()).unwrap();
        for device in &devices {
            assert_eq!(problem.fault(&schedule, device, 1e-2), None, "{text}");
        }
    });
}

#[test]
fn what_a_pipeline_cannot_do_is_refused() -> Result<()> {
    let refusals = [
        ("bf16[64, 64]", "2 256 4", "cuda:sm_80", "it needs sm_90"),
        ("bf16[64, 64]", "2 256 8", "cuda:sm_90", "bytes of shared memory"),
        ("bf16[64, 64]", "3 256 4", "cuda:sm_90", "1 or 2 teams"),
        ("bf16[60, 60]", "2 256 4", "cuda:sm_90", "a multiple of 16 bytes"),
        ("bf16[N, N]", "2 256 4", "cuda:sm_90", "whose extent is fixed"),
        ("f32[64, 64]", "2 256 4", "cuda:sm_90", "two stored tensors of 16 bits"),
    ];
    for (declaration, tile, target, expected) in refusals {
        let graph =
            Program::parse(&format!("input a: {declaration}; y[I, J] += a[I, L].cast(f32) * a[L, J].cast(f32)"))?
                .graph()?;
        let schedule = Schedule::replay(graph.outputs(), &format!("pipeline y {tile}").parse()?);
        let error = schedule.and_then(|schedule| lower(&schedule, graph.inputs(), &target.parse()?)).unwrap_err();
        assert!(error.to_string().contains(expected), "{declaration}: {error}");
    }
    Ok(())
}
