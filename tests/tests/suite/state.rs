//! Outputs that take the place of inputs, and sizes that are passed as numbers.

use tenweft::ndarray::{Array2, arr0, array};
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, Problem, assert_matches_evaluator, cpu, difference, present, random_array};

pub const DECODER: &str = "
    input n: size, row: f32[1, 4], cache: f32[CAPACITY, 4]
    filled = slice_scatter(cache, row, 0, n)
    total = sum(filled[:n + 1], axis=0)
    kept = assign(cache, filled)
    output total, kept
";

/// The simulated GPUs are there only for tests whose names have `gpu`.
fn devices(test: &str) -> Vec<Device> {
    present(test, &[&["reference", "cpu"], &BACKENDS[4..]].concat())
}

fn compiled(text: &str, device: &Device) -> Result<Module> {
    let graph = Program::parse(text)?.graph()?;
    compile(graph.inputs(), graph.outputs(), device)
}

fn values(array: &NdArray) -> Vec<f32> {
    Vec::from_iter(array.to_ndarray::<f32>().unwrap())
}

#[test]
fn a_cache_grows_in_place_on_cpus_and_gpus() -> Result<()> {
    for device in devices("a growing cache") {
        let module = compiled(DECODER, &device)?;
        let unfilled = Array2::from_elem((6, 4), f32::NAN);
        let mut outputs = [device.zeros(4, DType::F32)?, device.upload(&unfilled)?];
        let row = device.upload(&array![[1.0_f32, 2.0, 3.0, 4.0]])?;
        for n in 0..6 {
            module.run_in_place([&NdArray::size(n)?, &row], &mut outputs)?;
            assert_eq!(values(&outputs[0]), [1.0, 2.0, 3.0, 4.0].map(|value| value * (n + 1) as f32), "{device}");
        }
        let error = module.run_in_place([&NdArray::size(6)?, &row], &mut outputs).unwrap_err().to_string();
        assert!(error.contains("does not fit") && error.contains("n = 6"), "{error}");
        assert_eq!(values(&outputs[1]), [1.0, 2.0, 3.0, 4.0].repeat(6));
    }
    Ok(())
}

fn lowered(text: &str) -> Result<String> {
    let graph = Program::parse(text)?.graph()?;
    Ok(lower(&schedule::auto(graph.outputs(), cpu().target())?, graph.inputs(), cpu().target())?.to_string())
}

#[test]
fn appending_touches_nothing_but_the_row() -> Result<()> {
    let append = |capacity: usize| {
        lowered(&format!(
            "input n: size, row: f32[1, 64], cache: f32[{capacity}, 64]
             kept = assign(cache, slice_scatter(slice_scatter(cache, row, 0, n), -row, 0, n + 1))"
        ))
    };
    assert_eq!(append(4096)?, append(64)?);
    assert!(!append(64)?.contains("temporary"), "{}", append(64)?);
    Ok(())
}

/// Each program assigns to `a` and `b`. Some values can be computed in place, and some must not be.
const UPDATES: [&str; 9] = [
    "x = a * 2 + b;  y = b - x",
    "x = b;  y = a",
    "x = transpose(a);  y = b @ b",
    "x = a + flip(a, 0);  y = concatenate([b[1:], a[:1]])",
    "x = a - sum(a, 1, true);  y = b + mean(x)",
    "x = slice_scatter(a, a[:3], 0, 1);  y = x + a",
    "t = slice_scatter(a, b[:1], 0, 2);  x = slice_scatter(t, t[2:4], 0, 3);  y = t + x",
    "x = cumsum(a, 1);  y = x",
    "def step(h, row) { return tanh(h + row + a) }  x = recur(step, [b], [b]);  y = a + 1",
];

#[test]
fn a_call_in_place_gives_what_the_pure_function_does_on_cpus_and_gpus() -> Result<()> {
    for update in UPDATES {
        let declarations = "input a: f32[40, 40], b: f32[40, 40]";
        let pure = Problem::new(&format!("{declarations}; {update}; output x, y"), &[]);
        let text = format!("{declarations}; {update}; new_a = assign(a, x); new_b = assign(b, y); output new_a, new_b");
        for device in present("updates in place", &["reference", "cpu", "cuda"]) {
            let module = compiled(&text, &device)?;
            let mut states = pure.inputs_on(&device);
            let copies = module.run(&states)?;
            assert_eq!(pure.fault_in(&copies, 1e-4), None, "{update} on {device}");
            assert_eq!(difference(&states[0], pure.inputs()[0], 0.0, 0.0), None, "`run` changed its input");
            module.run_in_place(None::<NdArray>, &mut states)?;
            assert_eq!(pure.fault_in(&states, 1e-4), None, "{update}, in place on {device}");
        }
    }
    Ok(())
}

#[test]
fn a_bad_index_leaves_the_states_as_they_were_on_cpus_and_gpus() -> Result<()> {
    let text =
        "input i: i64[], count: f32[], table: f32[3]; new = assign(count, count + 1); y = table[i]; output new, y";
    for device in devices("a failed call") {
        let module = compiled(text, &device)?;
        let mut outputs = [device.zeros((), DType::F32)?, device.zeros((), DType::F32)?];
        let table = device.zeros(3, DType::F32)?;
        for index in [1_i64, 3, 2] {
            let outcome = module.run_in_place([&device.upload(&arr0(index))?, &table], &mut outputs);
            assert_eq!(outcome.is_ok(), index < 3);
        }
        assert_eq!(outputs[0].item::<f32>()?, 2.0, "{device}");
    }
    Ok(())
}

#[test]
fn an_index_that_shares_a_kernel_with_a_new_value_is_checked_first() -> Result<()> {
    let text = "input table: f32[3], h: f32[8]; e = exp(h); next = e + 1; i = cast(e * 9, i64); y = take(table, i, 0)
        kept = assign(h, next); output kept, y, i";
    let mut outputs = [cpu().zeros(8, DType::F32)?, cpu().zeros(8, DType::F32)?, cpu().zeros(8, DType::I64)?];
    assert!(compiled(text, &cpu())?.run_in_place([cpu().zeros(3, DType::F32)?], &mut outputs).is_err());
    assert_eq!(values(&outputs[0]), [0.0; 8]);
    Ok(())
}

/// Each loop packs its weight once, and the two weights are the old and the new contents of one array.
#[test]
fn a_packed_copy_of_an_old_value_is_not_taken_for_the_new_one() {
    let loops = "input first: f32[8, 256], xs: f32[2, 8, 256], w: f32[256, 256]
        def step(h, x, w) { return tanh(h @ w / 16 + x) }
        before = recur(step, [first], [xs], w=w); next = -w; after = recur(step, [first], [xs], w=next)";
    assert_matches_evaluator(&format!("{loops}; kept = assign(w, next); output before, after, kept"), &[]);
}

#[test]
fn a_state_that_a_module_was_bound_to_is_copied_before_it_changes() -> Result<()> {
    let mut states = [random_array(&[8], DType::F32, 1)];
    let before = values(&states[0]);
    let reader = compiled("param w: f32[8]; y = w * 1", &cpu())?.bind([("w", &states[0])])?;
    compiled("input w: f32[8]; new = assign(w, w + 1)", &cpu())?.run_in_place(None::<NdArray>, &mut states)?;
    assert_eq!(values(&reader.run(None::<NdArray>)?[0]), before);
    assert_eq!(values(&states[0])[0], before[0] + 1.0);
    Ok(())
}

#[test]
fn wrong_assignments_and_sizes_are_refused_with_their_cause() -> Result<()> {
    for (text, words) in [
        ("input a: f32[2]; y = assign(a + 1, a)", "must be an input"),
        ("input a: f32[2]; y = assign(a, a[:1])", "the dtype and the shape"),
        ("param a: f32[2]; y = assign(a, a + 1)", "must be among the inputs"),
        ("input a: f32[2]; x = assign(a, a + 1); y = assign(a, a + 2); output x, y", "twice"),
        ("input a: f32[2]; def f(h) { return h, assign(a, h) }  h, y = recur(f, [a], length=2)", "a loop's step"),
        ("input a: f32[2]; y = assign(a, a + 1) * 2", "can only be an output"),
    ] {
        let error = compiled(text, &cpu()).unwrap_err().to_string();
        assert!(error.contains(words), "{text}: {error}");
    }
    let module = compiled("input n: size; y = arange(n)", &cpu())?;
    assert_eq!(format!("{module:?}"), "Module(n: size) -> (y: i64[n])");
    assert_eq!(module.run([NdArray::size(3)?])?[0].shape(), [3]);
    for (array, words) in [(cpu().upload(&arr0(-1_i64))?, "negative"), (cpu().upload(&arr0(1.0_f32))?, "one i64")] {
        let error = module.run([array]).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    Ok(())
}
