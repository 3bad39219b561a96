//! Tests CUDA on other GPUs and drivers than the usual ones, which the simulator stands in for.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr;

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use tenweft::prelude::*;
use tenweft_runtime::{Cuda, Gpu, Location};
use tenweft_tests::{Problem, difference, in_own_process, models, report};

/// The sm_86, sm_89 and sm_120 give a block this much shared memory.
const LEAST_SHARED_BYTES: i64 = 99 << 10;

/// Runs the test `name` in a process whose simulator has these `settings`.
fn simulated(name: &str, settings: &[(&str, &str)], body: impl FnOnce() -> Result<()>) -> Result<()> {
    if std::env::var_os("GPU_SIM_FOLDER").is_none() {
        report(&format!("{name}: skipped, outside the simulator"));
        return Ok(());
    }
    in_own_process(&format!("gpu_hosts::{name}"), settings, body)
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn default_kernels_fit_every_gpu_that_runs_their_instructions() -> Result<()> {
    let mut programs = vec![models::attention(16, 2048, 128), models::lltm("4096", 2048, 2048)];
    for dtype in ["f32", "f64", "f16", "bf16", "i8"] {
        programs.push(models::convolution(dtype, 64, 256, 56));
        for [m, k, n] in [["4096"; 3], ["M", "K", "N"], ["8192", "100000", "8192"], ["64", "4096", "4096"]] {
            let inputs = format!("input a: {dtype}[{m}, {k}], b: {dtype}[{k}, {n}], c: {dtype}[{k}, {n}]");
            programs.extend(["a @ b", "relu(a @ b)", "(a @ b) * (a @ c)"].map(|y| format!("{inputs}; y = {y}")));
        }
    }
    for text in programs {
        let graph = Program::parse(&text)?.graph()?;
        for target in ["cuda:sm_80", "cuda:sm_100"] {
            let target: Target = target.parse()?;
            let program = tenweft_schedule::lower(&schedule::auto(graph.outputs(), &target)?, graph.inputs(), &target)?;
            for kernel in tenweft_codegen_cuda::CUDA.plan(&program, &target, 1).kernels {
                let bytes = kernel.scratch.evaluate(&[]).unwrap();
                assert!(bytes <= LEAST_SHARED_BYTES, "{bytes} bytes on {target}: {text}");
            }
        }
    }
    Ok(())
}

/// Exports for sm_80 a program whose kernel holds `length` floats in shared memory.
fn export_reversal(length: usize, folder: &Path) -> Result<(Problem, PathBuf)> {
    let problem = Problem::new(&format!("input x: f32[{length}]; y[I] = x[{length} - 1 - I] where I in {length}"), &[]);
    let trace = format!("split y.I {length} -> block rest\nbind block block.x\ncache_read y x shared block\n");
    let schedule = Schedule::replay(problem.graph.outputs(), &trace.parse()?)?;
    let library = lower(&schedule, problem.graph.inputs(), &"cuda:sm_80".parse()?)?.export(folder.join("model"))?;
    Ok((problem, library))
}

/// The message of a call from C of the library in `folder`, which must be refused.
fn refusal_in_c(folder: &Path, length: usize, settings: &[(&str, &str)]) -> String {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/export/refused_call.c");
    let flags = [&format!("-DLENGTH={length}"), "-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"];
    assert!(Command::new("cc").current_dir(folder).arg(source).args(flags).status().unwrap().success());
    let output = Command::new(folder.join("a.out")).envs(settings.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn assert_loads_what_fits() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::open("cuda:sm_80")?;
    let (problem, library) = export_reversal(25_000, folder.path())?;
    let results = Module::load(library, &device)?.run(problem.inputs_on(&device))?;
    assert_eq!(problem.fault_in(&results, 0.0), None);

    let (_, library) = export_reversal(30_000, folder.path())?;
    let error = Module::load(library, &device).unwrap_err();
    assert!(error.is_unavailable() && error.to_string().contains("needs 120000 bytes of shared memory"), "{error}");
    assert!(refusal_in_c(folder.path(), 30_000, &[]).contains("needs 120000 bytes of shared memory"));
    Ok(())
}

#[test]
fn sm_86_loads_an_sm_80_export_whose_kernels_fit() -> Result<()> {
    simulated("sm_86_loads_an_sm_80_export_whose_kernels_fit", &[("GPU_SIM_ARCH", "86")], assert_loads_what_fits)
}

#[test]
fn sm_120_loads_an_sm_80_export_whose_kernels_fit() -> Result<()> {
    simulated("sm_120_loads_an_sm_80_export_whose_kernels_fit", &[("GPU_SIM_ARCH", "120")], assert_loads_what_fits)
}

#[test]
fn an_export_names_the_driver_that_its_compiler_needs() -> Result<()> {
    simulated("an_export_names_the_driver_that_its_compiler_needs", &[("GPU_SIM_DRIVER", "12040")], || {
        let folder = tempfile::tempdir().unwrap();
        let (_, library) = export_reversal(100, folder.path())?;
        let on_sm_80 = refusal_in_c(folder.path(), 100, &[("GPU_SIM_ARCH", "80")]);
        assert!(on_sm_80.contains("only CUDA 12.4") && on_sm_80.contains("version 580"), "{on_sm_80}");
        assert!(std::fs::read_to_string(folder.path().join("model.h")).unwrap().contains("version 580"));

        // The simulated GPU is an sm_90, which needs the PTX, and so a driver as new as the compiler.
        let through_ptx = refusal_in_c(folder.path(), 100, &[("GPU_SIM_DRIVER", "13000")]);
        let in_rust = tenweft_runtime::Module::load(library, Location::open("cuda")?).unwrap_err().to_string();
        for message in [through_ptx, in_rust] {
            assert!(message.contains("supports CUDA 13.99"), "{message}");
        }
        Ok(())
    })
}

#[test]
fn a_gpu_without_memory_pools_runs_modules_and_libraries() -> Result<()> {
    simulated("a_gpu_without_memory_pools_runs_modules_and_libraries", &[("GPU_SIM_NO_POOLS", "1")], || {
        crate::export::assert_c_can_call(&Device::open("cuda")?)
    })
}

#[test]
fn sm_52_scatters_f64() -> Result<()> {
    simulated("sm_52_scatters_f64", &[("GPU_SIM_ARCH", "52")], || {
        let device = Device::open("cuda")?;
        let problem = Problem::new("input i: u8[900], x: f64[900]; y = full([256], 1.0, f64); y[i[I]] +=. x[I]", &[]);
        assert_eq!(problem.fault(&problem.auto(&device), &device, 1e-12), None);
        Ok(())
    })
}

#[test]
fn a_graph_is_not_reused_when_its_last_table_of_parameters_has_moved() -> Result<()> {
    simulated("a_graph_is_not_reused_when_its_last_table_of_parameters_has_moved", &[], || {
        const INPUTS: usize = 520;
        let device = Device::open("cuda")?;
        let size = te::var("N");
        let inputs =
            (0..INPUTS).map(|n| te::placeholder(&format!("x{n}"), &size, DType::I32)).collect::<Result<Vec<_>>>()?;
        let first = te::compute("first", &size, |[i]| inputs[0].at(i) * 2)?;
        let last = te::compute("last", &size, |[i]| inputs.iter().fold(first.at(i), |sum, x| sum + x.at(i)))?;
        // This schedule has a kernel for each stage, and only the last has too many parameters to pass.
        let module = build(&Schedule::new([&first, &last])?, &inputs, &device)?;
        let ones = |length: usize| device.upload(&ndarray::Array1::<i32>::ones(length));
        let short = ones(3)?;
        let long = ones(4)?;
        // These arrays are as large as the table. Once they are dropped, the allocator puts the next table
        // where they were.
        let spacers = (0..8).map(|_| device.zeros(INPUTS, DType::I64)).collect::<Result<Vec<_>>>()?;
        let mut other_outputs = [ones(4)?, ones(4)?];
        let mut outputs = module.run([&short; INPUTS])?;
        let want = outputs[1].to_device(&device)?;
        // The second call with these arrays makes a graph.
        module.run_into([&short; INPUTS], &mut outputs)?;

        drop(spacers);
        // Each change of the sizes makes a new table.
        module.run_into([&long; INPUTS], &mut other_outputs)?;
        module.run_into([&short; INPUTS], &mut outputs)?;
        assert_eq!(difference(&outputs[1], &want, 0.0, 0.0), None);
        Ok(())
    })
}

#[test]
fn a_stream_that_is_being_captured_is_refused() -> Result<()> {
    simulated("a_stream_that_is_being_captured_is_refused", &[], || {
        let gpu = Cuda::open(0)?;
        let mut stream = ptr::null_mut();
        let mut graph = ptr::null_mut();
        // SAFETY: opening the GPU has given this thread its context, and the stream is one of that context.
        unsafe {
            sys::cuStreamCreate(&raw mut stream, 0).result().unwrap();
            sys::cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).result().unwrap();
            let refusal =
                gpu.in_stream(stream.addr(), &mut || -> Result<()> { panic!("work was queued in a capture") });
            assert!(refusal.unwrap_err().to_string().contains("cannot be captured"));
            sys::cuStreamEndCapture(stream, &raw mut graph).result().unwrap();
            gpu.in_stream(stream.addr(), &mut || Ok(()))
        }
    })
}
