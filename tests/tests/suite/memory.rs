//! Tests what modules hold. A test that reads the process's memory runs in a process of its own.

use ndarray::Array2;
use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu, difference, floats, in_own_process, status_bytes, usual_devices};

const MIB: usize = 1 << 20;

/// With this setting, the C library gives freed arrays straight back to the system.
const PLAIN_MALLOC: [(&str, &str); 1] = [("MALLOC_MMAP_THRESHOLD_", "65536")];

fn compiled(text: &str, device: &Device) -> Result<Module> {
    let graph = Program::parse(text)?.graph()?;
    compile(graph.inputs(), graph.outputs(), device)
}

/// Gives the result of `work`, and how many more mebibytes the process holds afterwards.
fn growth<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, usize)> {
    let before = status_bytes("RssAnon");
    let result = work()?;
    Ok((result, status_bytes("RssAnon").saturating_sub(before) / MIB))
}

#[test]
fn bind_makes_no_param_larger_and_keeps_only_what_calls_read() -> Result<()> {
    in_own_process("memory::bind_makes_no_param_larger_and_keeps_only_what_calls_read", &PLAIN_MALLOC, || {
        let arrays = [
            ("q", cpu().upload(&Array2::<i8>::ones((4096, 2048)))?),
            ("w", cpu().upload(&Array2::<f32>::ones((1024, 2048)))?),
            ("s", floats(&[1], &[0.5])),
        ];
        // A weight is kept only in its packed form, in which it is as narrow as it was. One that is repeated is shared as it is.
        for (weight, most_mebibytes) in [("cast(q, f32) * s", 8), ("concatenate([q, q, q], 0) * s", 0), ("w * s", 8)] {
            let declarations = "input x: f32[B, 2048]; param q: i8[4096, 2048], w: f32[1024, 2048], s: f32[1]";
            let module = compiled(&format!("{declarations}; y = dense(x, {weight})"), &cpu())?;
            let (bound, mebibytes) = growth(|| module.bind(arrays.iter().map(|(name, array)| (name, array))))?;
            assert!(mebibytes <= most_mebibytes, "{mebibytes} MiB for {weight}");
            let y = bound.run([floats(&[2, 2048], &[1.0])])?.remove(0);
            assert_eq!(difference(&y, &floats(y.shape(), &[1024.0]), 0.0, 0.0), None);
        }
        Ok(())
    })
}

#[test]
fn two_modules_of_a_decoder_hold_its_weights_once() -> Result<()> {
    in_own_process("memory::two_modules_of_a_decoder_hold_its_weights_once", &PLAIN_MALLOC, || {
        const LAYERS: usize = 16;
        let weights_bytes = (LAYERS + 1) * 4 * MIB;
        let weight = cpu().upload(&Array2::<f32>::from_elem((1024, 1024), 1.0 / 1024.0))?;
        let names: Vec<String> = (0..=LAYERS).map(|layer| format!("w{layer}")).collect();
        cpu().save("weights.safetensors", names.iter().map(|name| (name, &weight)))?;
        let mut layers = "param w0: f32[1024, 1024]; h0 = take(w0, ids, 0)\n".to_owned();
        for layer in 1..=LAYERS {
            layers += &format!("param w{layer}: f32[1024, 1024]; h{layer} = relu(dense(h{}, w{layer}))\n", layer - 1);
        }
        let modules =
            ["1", "T"].map(|tokens| compiled(&format!("input ids: i64[{tokens}]; {layers}"), &cpu()).unwrap());

        let before = status_bytes("VmRSS");
        let weights = cpu().load("weights.safetensors")?;
        let bound = modules.map(|module| module.bind(weights.iter().map(|(name, array)| (name, array))).unwrap());
        for module in &bound {
            let y = module.run([cpu().zeros(1, DType::I64)?])?.remove(0);
            assert_eq!(difference(&y, &floats(&[1, 1024], &[1.0 / 1024.0]), 0.0, 0.0), None);
        }
        let peak = status_bytes("VmHWM") - before;
        assert!(peak < weights_bytes * 13 / 10, "{} MiB", peak / MIB);
        Ok(())
    })
}

#[test]
fn modules_share_scratch_and_it_goes_with_them() -> Result<()> {
    in_own_process("memory::modules_share_scratch_and_it_goes_with_them", &PLAIN_MALLOC, || {
        let small = compiled("input x: f32[1]; y = sum(cumsum(x, 0))", &cpu())?;
        let text = |less: usize| format!("input x: f32[1]; y = sum(cumsum(broadcast_to(x, [{}]), 0))", 4 * MIB - less);
        let large = [compiled(&text(1), &cpu())?, compiled(&text(2), &cpu())?];
        let x = floats(&[1], &[1.0]);
        let ((), kept) = growth(|| {
            let (_, first) = growth(|| large[0].run([&x]))?;
            let (_, second) = growth(|| large[1].run([&x]))?;
            assert!(first >= 32 && second == 0, "{first} and {second} MiB");
            small.run([&x])?;
            drop(large);
            Ok(())
        })?;
        assert_eq!(kept, 0);
        assert_eq!(small.run([&x])?[0].item::<f32>()?, 1.0);
        Ok(())
    })
}

#[test]
fn on_cpus_and_gpus_a_later_change_to_an_array_reaches_only_later_binds() -> Result<()> {
    let text = "input x: f32[1, 300]; param w: f32[300, 300], b: f32[300]; y = dense(x, w * 2, b)";
    let shapes: [(&str, &[usize]); 2] = [("w", &[300, 300]), ("b", &[300])];
    for device in usual_devices("changed params") {
        let module = compiled(text, &device)?;
        let mut arrays = shapes.map(|(_, shape)| floats(shape, &[1.0]).to_device(&device).unwrap());
        let bind = |arrays: &[NdArray]| module.bind(shapes.iter().map(|(name, _)| name).zip(arrays));
        let first = bind(&arrays)?;
        let refill = compiled("w = full([300, 300], 2.0); b = full([300], 2.0); output w, b", &device)?;
        refill.run_into([] as [NdArray; 0], &mut arrays)?;
        for (bound, want) in [(bind(&arrays)?, 1202.0), (first, 601.0)] {
            let y = bound.run([floats(&[1, 300], &[1.0]).to_device(&device)?])?.remove(0);
            assert_eq!(difference(&y, &floats(&[1, 300], &[want]), 0.0, 0.0), None, "on {device}");
        }
    }
    Ok(())
}

/// The recipes differ only in a constant, a slice or the order of two params.
#[test]
fn modules_share_only_what_is_the_same() {
    let declarations = "input x: f32[9, 200]; param a: f32[400, 200], b: f32[400, 200]";
    let weights = ["a * 2", "a * 3", "a - b", "b - a", "split(a, 2, 0)", "a"];
    let arrays = Problem::new(&format!("{declarations}; y = x"), &[]).arrays;
    let mut modules = Vec::new();
    for weight in weights {
        let statements = match weight {
            "split(a, 2, 0)" => format!("u, v = {weight}; y = dense(x, u * 2) - dense(x, v * 2)"),
            _ => format!("y = dense(x, {weight})"),
        };
        let problem = Problem::new(&format!("{declarations}; {statements}"), &[]);
        let module = compile(problem.graph.inputs(), problem.graph.outputs(), &cpu()).unwrap();
        let module = module.bind(arrays.iter().map(|(name, array)| (name, array))).unwrap();
        assert_eq!(problem.fault_in(&module.run(problem.inputs()).unwrap(), 1e-4), None, "{weight}");
        modules.push(module);
    }
}
