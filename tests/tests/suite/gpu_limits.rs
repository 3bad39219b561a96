//! Tests programs at and past what a GPU allows.

use tenweft::prelude::*;
use tenweft_tests::{Problem, gpus, present, random};

const OTHERS: [&str; 4] = ["opencl", "vulkan", "metal", "rocm"];

fn assert_right(text: &str, sizes: &[(&str, usize)], device: &Device) {
    let problem = Problem::new(text, sizes);
    let tolerance = if text.contains("f16") { 1e-2 } else { 1e-4 };
    assert_eq!(problem.fault(&problem.auto(device), device, tolerance), None, "on {device}: {text}");
}

fn refusal(text: &str, target: &str) -> Error {
    let graph = Program::parse(text).unwrap().graph().unwrap();
    let target = target.parse().unwrap();
    lower(&schedule::auto(graph.outputs(), &target).unwrap(), graph.inputs(), &target).unwrap_err()
}

#[test]
fn what_a_device_lacks_is_refused_by_name() {
    let refusals = [
        refusal("input x: f64[3]; y = x + 1", "metal"),
        refusal("input x: f32[3]; y = cast(exp(cast(x, f64)), f32)", "metal"),
        refusal("input x: f32[3, 8]; y = cumsum(x, 1)", "opencl:portable"),
        refusal("input x: u8[3000000000]; y = x + 1", "vulkan"),
        refusal("input x: f32[8000]; d[I, J] = exp(x[I] - x[J]); y = d @ d @ x", "vulkan:portable"),
    ];
    assert_eq!(refusals.each_ref().map(Error::is_unavailable), [true, true, true, false, false]);
    insta::assert_snapshot!(refusals.map(|error| error.to_string()).join("\n"));
}

#[test]
fn a_kernel_reads_more_arrays_than_it_may_be_given() {
    for device in gpus("many arrays", &OTHERS) {
        let count = device.target().limits().buffers.min(600) + 7;
        let declare = |number: usize| format!("input x{number}: {}[N]\n", ["f32", "i8", "i64"][number % 3]);
        let terms: Vec<String> = (0..count).map(|number| format!("x{number}[I + {}]", number % 2 * 16)).collect();
        let text =
            format!("{}y[I] = {} where I in N - 16", (0..count).map(declare).collect::<String>(), terms.join(" + "));
        assert_right(&text, &[("N", 37)], &device);
    }
}

#[test]
fn narrow_and_wide_elements_beside_each_other() {
    let programs = [
        "input x: u8[33, 35]; y = transpose(x) + 1; z = x > 3; output y, z",
        "input x: bf16[3001]; y = concatenate([strided_slice(x, [3], [2000]), x], 0)",
        "input a: f16[33, 70], b: f16[70, 19]; y = a @ b",
        "input i: u8[900]; y = full([256], 1, i8); y[i[I]] =. i[I] * 3",
        "input i: u8[900], x: i64[900]; y = full([256], 1, i64); y[i[I]] +=. x[I]",
        "input i: u8[900], x: f32[900]; y = full([256], 1.0); y[i[I]] +=. x[I]",
        "input i: i32[40]; y = where(cast(i, i64) < 0, 7, 9)",
        "input i: i32[40], x: f32[1, 40]; y[J] = x[i[J] % 1, J]",
        "input x: f32[3, 5000]; y = argmax(x, 1); z = sum(x); output y, z",
    ];
    for device in gpus("packing", &OTHERS) {
        for text in &programs {
            assert_right(text, &[], &device);
        }
    }
}

#[test]
fn more_blocks_than_one_axis_of_a_grid_has() -> Result<()> {
    let data = random(70_001, 0, 1.0);
    let x = te::placeholder("x", data.shape(), DType::F32)?;
    let y = te::compute("y", x.shape(), |[i]| x.at(i) + 1.0)?;
    for device in gpus("a long grid", &OTHERS) {
        let s = Schedule::replay([&y], &"bind y.i block.x".parse()?)?;
        let got = build(&s, [&x], &device)?.run([device.upload(&data)?])?;
        assert_eq!(got[0].to_ndarray::<f32>()?, (&data + 1.0).into_dyn());
    }
    Ok(())
}

#[test]
fn a_grid_without_blocks() -> Result<()> {
    let x = te::placeholder("x", (3, 0), DType::F32)?;
    let y = te::compute("y", x.shape(), |[i, j]| x.at((i, j)) + 1.0)?;
    for device in gpus("an empty grid", &OTHERS) {
        let s = Schedule::replay([&y], &"bind y.i block.y\nbind y.j block.x".parse()?)?;
        assert_eq!(build(&s, [&x], &device)?.run([device.zeros((3, 0), DType::F32)?])?[0].shape(), [3, 0]);
    }
    Ok(())
}

#[test]
fn a_long_loop_is_right_or_fails() {
    let problem = Problem::new("input x: i32[100000]; y = cumsum(x, 0)", &[]);
    for device in gpus("a long loop", &OTHERS) {
        match problem.module(&problem.auto(&device), &device).run(problem.inputs_on(&device)) {
            Ok(got) => assert_eq!(problem.fault_in(&got, 0.0), None),
            Err(error) => {
                assert!(device.target().limits().cuts_loops && error.to_string().contains("65,535"), "{error}")
            }
        }
        assert_right("input x: i32[100]; y = cumsum(x, 0)", &[], &device);
    }
}

#[test]
fn arrays_move_between_backends_and_a_module_takes_only_its_own() -> Result<()> {
    let devices = present("copies", &OTHERS);
    let data = ndarray::arr1(&[1_u8, 2, 3, 4, 5]).into_dyn();
    let problem = Problem::new("input x: u8[5]; y = x + 1", &[]);
    let mut array = tenweft_tests::cpu().upload(&data)?;
    for device in &devices {
        let module = problem.module(&problem.auto(device), device);
        assert!(module.run([&array]).unwrap_err().to_string().contains("to_device"));
        assert!(module.export("never").unwrap_err().to_string().contains("cannot be exported"));
        array = array.to_device(device)?.to_device(device)?;
        assert_eq!(array.to_ndarray::<u8>()?, data);
        drop(module.run([&array])?);
        assert_eq!(device.zeros(5, DType::U8)?.to_ndarray::<u8>()?.sum(), 0);
        assert!(device.zeros(1_usize << 50, DType::U8).unwrap_err().to_string().contains("bytes"));
    }
    Ok(())
}

#[test]
fn one_module_serves_many_threads_and_sizes() {
    for device in gpus("threads", &OTHERS) {
        let text = "input x: f32[M, 40]; param w: f32[40]; y = sum(x * exp(w)) + x";
        let first = Problem::new(text, &[("M", 1)]);
        let module = first.module(&first.auto(&device), &device);
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let module = &module;
                let device = &device;
                scope.spawn(move || {
                    for rows in [5, 0, 70 + thread, 5] {
                        let problem = Problem::new(text, &[("M", rows)]);
                        assert_eq!(problem.fault_in(&module.run(problem.inputs_on(device)).unwrap(), 1e-4), None);
                    }
                });
            }
        });
    }
}
