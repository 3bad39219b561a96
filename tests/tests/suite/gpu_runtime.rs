//! Tests the CUDA runtime, and the simulator's own checks.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use ndarray::array;
use tenweft::prelude::*;
use tenweft_abi::Plan;
use tenweft_runtime::{Cuda, Gpu, Toolchain};
use tenweft_tests::{Problem, cpu, difference, in_own_process, models, present, report};

fn simulator() -> Option<Device> {
    let device = present("the simulator's checks", &["cuda"]).pop()?;
    let is_simulated = Cuda::open(0).unwrap().name() == "simulator";
    if !is_simulated {
        report("the simulator's checks: skipped, since the GPU is real");
        return None;
    }
    Some(device)
}

/// How often this thread has called a function of the simulated driver.
pub fn calls(name: &CStr) -> u32 {
    // SAFETY: the simulator is loaded, and this is the function's signature.
    unsafe {
        cudarc::driver::sys::culib().get::<extern "C" fn(*const c_char) -> u32>(b"sim_calls").unwrap()(name.as_ptr())
    }
}

#[test]
fn arrays_move_between_devices_only_when_they_are_copied() -> Result<()> {
    for gpu in present("arrays", &["cuda"]) {
        let values = array![[1.0_f32, 2.0, 3.0]];
        let problem = Problem::new("input x: f32[1, 3]; y = x + 1", &[]);
        let there = cpu().upload(&values)?.to_device(&gpu)?.to_device(&gpu)?;
        assert_eq!(there.to_device(cpu())?.to_ndarray::<f32>()?, values.clone().into_dyn());
        assert_eq!(gpu.zeros((), DType::I64)?.item::<i64>()?, 0);
        assert_eq!(gpu.zeros((0, 5), DType::U8)?.to_ndarray::<u8>()?.shape(), [0, 5]);

        let [on_gpu, on_cpu, evaluated] = [gpu.clone(), cpu(), Device::open("reference")?]
            .map(|device| problem.module(&problem.auto(&device), &device));
        let message = |result: Result<Vec<NdArray>>| result.unwrap_err().to_string();
        assert!(message(on_gpu.run(problem.inputs())).contains("`x` is on the host, and the module runs on cuda:0"));
        assert!([on_cpu, evaluated].iter().all(|module| message(module.run([&there])).contains("`x` is on cuda:0")));
        assert!(on_gpu.run_into([&there], &mut [cpu().zeros((1, 3), DType::F32)?]).is_err());

        let folder = tempfile::tempdir().unwrap();
        gpu.save(folder.path().join("x.npz"), [("x", &there)])?;
        let loaded = gpu.load(folder.path().join("x.npz"))?.remove(0).1;
        assert_eq!(on_gpu.run([loaded])?[0].to_ndarray::<f32>()?, (values + 1.0).into_dyn());
    }
    Ok(())
}

#[test]
fn running_out_of_memory_is_an_error_that_passes() -> Result<()> {
    for gpu in present("out of memory", &["cuda"]) {
        let message = gpu.zeros((1 << 20, 1 << 20), DType::F32).unwrap_err().to_string();
        assert!(
            message.contains("out of memory") && message.contains("are free") && message.contains("help"),
            "{message}"
        );
        assert_eq!(gpu.zeros((), DType::F32)?.item::<f32>()?, 0.0);
    }
    Ok(())
}

#[test]
fn a_kernel_may_have_more_parameters_than_the_driver_passes() {
    let terms = |each: fn(usize) -> String, between| (0..520).map(each).collect::<Vec<_>>().join(between);
    let text =
        format!("input {}; y[I] = {}", terms(|n| format!("x{n}: i32[N]"), ", "), terms(|n| format!("x{n}[I]"), " + "));
    for gpu in present("many parameters", &["cuda"]) {
        let problem = Problem::new(&text, &[("N", 3)]);
        assert_eq!(problem.fault(&problem.auto(&gpu), &gpu, 0.0), None);
    }
}

#[test]
fn calls_that_repeat_or_run_at_once_give_the_same_results() {
    for gpu in present("repeated calls", &["cuda", "nvptx"]) {
        let problems = [1, 40, 7].map(|batch| {
            Problem::new(&(models::mlp(0, &[20, 30, 10]).replace("[0,", "[B,") + "y = softmax(x2)"), &[("B", batch)])
        });
        let module = problems[0].module(&problems[0].auto(&gpu), &gpu);
        let call = |problem: &Problem| {
            let inputs = problem.inputs_on(&gpu);
            let first = module.run(&inputs).unwrap();
            assert_eq!(problem.fault_in(&first, 1e-5), None);
            for _ in 0..3 {
                let mut outputs = [gpu.zeros(first[0].shape(), DType::F32).unwrap()];
                for _ in 0..3 {
                    module.run_into(&inputs, &mut outputs).unwrap();
                }
                assert_eq!(difference(&outputs[0], &first[0], 0.0, 0.0), None);
            }
        };
        for problem in &problems {
            call(problem);
        }
        std::thread::scope(|scope| {
            for problem in &problems {
                scope.spawn(|| call(problem));
            }
        });
    }
}

#[test]
fn a_repeated_call_is_one_graph_and_waits_for_nothing() -> Result<()> {
    let Some(gpu) = simulator() else { return Ok(()) };
    // The calls of other tests would take turns with this one's temporary memory.
    in_own_process("gpu_runtime::a_repeated_call_is_one_graph_and_waits_for_nothing", &[], || {
        let problem = Problem::new(&models::mlp(4, &[20, 30, 30, 10]), &[]);
        let module = problem.module(&problem.auto(&gpu), &gpu);
        let inputs = problem.inputs_on(&gpu);
        let mut outputs = module.run(&inputs)?;
        let names = [c"cuLaunchKernel", c"cuGraphCreate", c"cuGraphLaunch", c"cuStreamSynchronize", c"cuMemAllocAsync"];
        let before = names.map(calls);
        for _ in 0..5 {
            module.run_into(&inputs, &mut outputs)?;
        }
        let after = names.map(calls);
        assert_eq!(std::array::from_fn(|at| after[at] - before[at]), [0, 1, 5, 0, 0]);
        Ok(())
    })
}

#[test]
fn a_growing_position_updates_one_graph() -> Result<()> {
    let Some(gpu) = simulator() else { return Ok(()) };
    let graph = Program::parse(crate::state::DECODER)?.graph()?;
    let module = compile(graph.inputs(), graph.outputs(), &gpu)?;
    let row = gpu.upload(&array![[1.0_f32, 2.0, 3.0, 4.0]])?;
    let mut outputs = [gpu.zeros(4, DType::F32)?, gpu.zeros((30, 4), DType::F32)?];
    let mut append = |positions: std::ops::Range<usize>| {
        positions.into_iter().try_for_each(|n| module.run_in_place([&NdArray::size(n)?, &row], &mut outputs))
    };
    append(0..10)?;
    let counts = || {
        [c"cuLaunchKernel", c"cuGraphCreate", c"cuGraphLaunch", c"cuStreamSynchronize", c"cuMemAllocAsync"].map(calls)
    };
    let before = counts();
    append(10..30)?;
    assert_eq!(std::array::from_fn(|at| counts()[at] - before[at]), [0, 0, 20, 0, 0]);
    assert_eq!(outputs[0].to_ndarray::<f32>()?, array![30.0, 60.0, 90.0, 120.0].into_dyn());
    Ok(())
}

/// What the simulator says of the default schedule of `text`, after `edit` has changed its source.
fn complaint(text: &str, target: &str, edit: impl Fn(&str) -> String) -> Result<String> {
    let problem = Problem::new(text, &[]);
    let device = Device::open(target)?;
    let program = tenweft_schedule::lower(&problem.auto(&device), problem.graph.inputs(), device.target())?;
    let mut plan: Plan = tenweft_codegen_cuda::CUDA.plan(&program, device.target(), 1);
    let edited = edit(&plan.units[0].source);
    assert_ne!(edited, plan.units[0].source);
    plan.units[0].source = edited;
    let (_, toolchain) = Toolchain::open(target)?;
    let module = tenweft_runtime::Module::new(plan, &toolchain.unwrap())?;
    let outcome = module.run(&problem.inputs_on(&device).iter().collect::<Vec<_>>()).and_then(|_| device.synchronize());
    Ok(outcome.unwrap_err().to_string())
}

#[test]
fn the_simulator_catches_what_a_gpu_might_get_away_with() -> Result<()> {
    if simulator().is_none_or(|device| !device.target().has_matrix_instructions()) {
        return Ok(());
    }
    let product = "input a: f32[16, 300], b: f32[300, 16]; y = a @ b";
    let half = "input a: f16[16, 16]; y = a @ a";
    let scale = "input x: f32[2048]; y = x * 2";
    let total = "input x: f32[1000]; y = sum(x)";
    let scatter = "input x: f32[300], i: u8[300]; y = full([256], 1.0); y[i[I]] +=. x[I]";
    let faults = [
        (product, "__syncthreads();", "", "a barrier is missing"),
        (product, "await_copies<1>();", "", "before the copy to it is waited for"),
        (total, "__syncthreads();", "if (threadIdx.x < 96) __syncthreads();", "only some threads"),
        (total, "(shared + 0)", "(shared + 64)", "of shared memory, which has"),
        (scale, "&y_[", "&y_[4 + ", "writes"),
        (scale, "&x_[", "&x_[-4 + ", "outside every allocation"),
        (scale, "&x_[", "&x_[1 + ", "misaligned"),
        (half, "<0, 0>(&a_shared_[", "<0, 0>(&a_shared_[4 + ", "the address of a line of ldmatrix"),
        // Two blocks write the same elements, and then two threads of one block.
        (scale, "task = blockIdx.x", "task = 0", "of an array in global memory"),
        (scale, "= threadIdx.x", "= threadIdx.x / 2", "of an array in global memory"),
        // A block reads what another block writes.
        (scale, "&x_[", "&y_[1024 ^ ", "of an array in global memory"),
        (scatter, "add_atomically_f32(&y", "[](f32 *to, f32 x) { *to += x; }(&y", "of an array in global memory"),
    ];
    for (text, old, new, expected) in faults {
        let complaint = complaint(text, "cuda:sm_80", |source| source.replace(old, new))?;
        assert!(complaint.contains(expected), "{old} to {new}: {complaint}");
    }
    Ok(())
}
