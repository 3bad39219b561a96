//! Calling modules: checks on arguments, binding, and threads.

use ndarray::array;
use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu, difference, in_own_process, models};

#[test]
fn wrong_arguments_are_errors_on_every_device() -> Result<()> {
    let graph = Program::parse("input a: f32[N], b: f32[N]; param w: f32[2]; y = a * b * sum(w)")?.graph()?;
    for device in [cpu(), Device::open("reference")?] {
        let zeros = |size: usize| device.zeros(size, DType::F32).unwrap();
        let unbound = compile(graph.inputs(), graph.outputs(), &device)?;
        let module = unbound.bind([("w", zeros(2))])?;
        let messages = [
            unbound.run([zeros(3), zeros(3)]).unwrap_err(),
            unbound.bind([("W", zeros(2))]).unwrap_err(),
            unbound.bind([("w", zeros(3))]).unwrap_err(),
            module.run([zeros(3)]).unwrap_err(),
            module.run([zeros(3), zeros(4)]).unwrap_err(),
            module.run([zeros(3), device.zeros(3, DType::F64)?]).unwrap_err(),
            module.run_into([zeros(3), zeros(3)], &mut [zeros(2)]).unwrap_err(),
        ];
        insta::assert_snapshot!("wrong_arguments", messages.map(|error| error.to_string()).join("\n"));
    }
    Ok(())
}

#[test]
fn a_module_says_what_it_takes_and_gives() -> Result<()> {
    let graph = Program::parse("input x: i8[B, 2]; param w: f32[2]; y = concatenate([x, x], 1); z = w; output y, z")?
        .graph()?;
    for device in [cpu(), Device::open("reference")?] {
        let module = compile(graph.inputs(), graph.outputs(), &device)?;
        assert_eq!(format!("{:?} {:?}", module.inputs(), module.params()), "[x: i8[B, 2]] [w: f32[2]]");
        let y = module.outputs()[0];
        assert_eq!((y.name(), y.dtype(), y.shape()), ("y", DType::I8, vec![None, Some(4)]));
    }
    Ok(())
}

#[test]
fn binding_again_leaves_the_first_module_as_it_was() -> Result<()> {
    let (graph, device) =
        (Program::parse("input x: f32[1, 2]; param fc_w: f32[2, 2]; y = x @ exp(fc_w)")?.graph()?, cpu());
    let first =
        compile(graph.inputs(), graph.outputs(), &device)?.bind([("fc.w", device.zeros((2, 2), DType::F32)?)])?;
    let second = first.bind([("fc_w", device.upload(&ndarray::Array::from_elem((2, 2), f32::NEG_INFINITY))?)])?;
    let zeros = device.zeros((2, 2), DType::F32)?;
    assert!(
        first.bind([("fc.w", &zeros), ("fc/w", &zeros)]).unwrap_err().to_string().contains("could be `fc.w` or `fc/w`")
    );
    let x = device.upload(&array![[1.0_f32, 2.0]])?;
    assert_eq!(first.run([&x])?[0].to_ndarray::<f32>()?, array![[3.0, 3.0]].into_dyn());
    assert_eq!(second.run([&x])?[0].to_ndarray::<f32>()?, array![[0.0, 0.0]].into_dyn());
    Ok(())
}

#[test]
fn a_module_is_called_from_many_threads_and_from_inside_rayon() {
    let problem = Problem::new(&models::lltm("64", 100, 128), &[]);
    let module = problem.module(&problem.auto(&cpu()), &cpu());
    let want = module.run(problem.inputs()).unwrap();
    let call = |_| assert_eq!(difference(&module.run(problem.inputs()).unwrap()[0], &want[0], 0.0, 0.0), None);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..50).for_each(call));
        }
        (0..200).into_par_iter().for_each(call);
        let own_pool = rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
        own_pool.install(|| (0..200).into_par_iter().for_each(call));
    });
}

#[test]
fn a_first_call_from_a_small_pool_leaves_others_their_threads() -> Result<()> {
    in_own_process(
        "modules::a_first_call_from_a_small_pool_leaves_others_their_threads",
        &[("RAYON_NUM_THREADS", "3")],
        || {
            rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(cpu);
            assert!(format!("{:?}", cpu()).contains("3 threads"));
            Ok(())
        },
    )
}

#[test]
fn names_cannot_reach_the_generated_source() -> Result<()> {
    let name = "*/ \"\n#error f32x16 \\";
    let x = te::placeholder(name, te::var(name), DType::F32)?;
    let y = te::compute(name, x.shape(), |[i]| x.at(i) + 1)?;
    let got = compile([&x], [&y], &cpu())?.run([cpu().zeros(1, DType::F32)?])?;
    assert_eq!(got[0].item::<f32>()?, 1.0);
    Ok(())
}

#[test]
fn a_program_takes_tensors_for_its_inputs() -> Result<()> {
    let x = te::placeholder("x", 2, DType::I64)?;
    let graph = Program::parse("input a: i64[N]; y = a * N")?.graph_with([("a", &(&x + 1))])?;
    assert_eq!(graph.inputs(), [x]);
    let got = compile(graph.inputs(), graph.outputs(), &cpu())?.run([cpu().upload(&array![1_i64, 2])?])?;
    assert_eq!(got[0].to_ndarray::<i64>()?, array![4, 6].into_dyn());
    Ok(())
}

#[test]
fn a_cached_plan_gets_the_new_graphs_constants_and_names() -> Result<()> {
    for (name, factor) in [("first", 2.0), ("first", 3.0), ("second", 3.0)] {
        let x = te::placeholder(name, 3, DType::F32)?;
        let y = &x * te::constant(&tenweft_tests::floats(&[3], &[factor]))?;
        let module = compile([&x], [&y], &cpu())?;
        assert_eq!(module.inputs()[0].name(), name);
        let got = module.run([tenweft_tests::floats(&[3], &[1.0])])?.remove(0).to_ndarray::<f32>()?;
        assert!(got.iter().all(|&value| f64::from(value) == factor));
    }
    Ok(())
}
