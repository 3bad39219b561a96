//! Compiles and launches printed CUDA for the tests, since the product cannot run it yet.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, DevicePtr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts};
use tenweft::prelude::*;
use tenweft_abi::HostArray;
use tenweft_abi::plan::{Phase, Storage};
use tenweft_tests::{Problem, report};

/// CI sets `TENWEFT_TEST_NVRTC`, so that there it cannot be skipped.
pub fn has_nvrtc() -> bool {
    // SAFETY: this only tries to load NVIDIA's library.
    let is_present = unsafe { cudarc::nvrtc::sys::is_culib_present() };
    if !is_present {
        assert!(std::env::var_os("TENWEFT_TEST_NVRTC").is_none(), "NVRTC is required, and was not found");
        report("compiling CUDA: skipped, since NVRTC is absent");
    }
    is_present
}

pub fn compile_with_nvrtc(source: &str) -> Ptx {
    let options = CompileOptions { fmad: Some(false), arch: Some("compute_80"), ..CompileOptions::default() };
    compile_ptx_with_opts(source, options).unwrap_or_else(|error| panic!("{error}\n{source}"))
}

pub struct Gpu(Arc<CudaContext>);

impl Gpu {
    pub fn open() -> Option<Self> {
        // SAFETY: this only tries to load NVIDIA's library.
        let has_driver = unsafe { cudarc::driver::sys::is_culib_present() };
        let context = (has_driver && has_nvrtc()).then(|| CudaContext::new(0).ok()).flatten();
        if context.is_none() {
            report("running CUDA: skipped, since there is no GPU");
        }
        context.map(Self)
    }

    /// The outputs. Every array that a kernel writes starts as NaNs.
    pub fn run(&self, problem: &Problem, schedule: &Schedule, target: &Target) -> Vec<NdArray> {
        let program = tenweft_schedule::lower(schedule, problem.graph.inputs(), target).unwrap();
        let (graph, signature, stream) = (&program.graph, program.graph.signature(), self.0.default_stream());
        let source = lower(schedule, problem.graph.inputs(), target).unwrap().source();
        let symbols: Vec<&str> = source.split([' ', '(']).filter(|word| word.starts_with("tenweft_")).collect();
        let module = self.0.load_module(compile_with_nvrtc(&source)).unwrap();

        let named: Vec<_> = problem.arrays.iter().map(|(name, array)| (name.as_str(), array.host())).collect();
        let (params, inputs) = (signature.pick_params(&named).unwrap(), problem.inputs());
        let inputs: Vec<&HostArray> = inputs.iter().map(|array| array.host()).collect();
        let sizes = signature.solve_call(&signature.solve_params(&params).unwrap(), &inputs).unwrap();
        let mut outputs = signature.allocate_outputs(&sizes).unwrap();

        let upload = |bytes: &[u8]| stream.clone_htod(&[bytes, &[0xff]].concat()).unwrap();
        let copies = |arrays: &[&HostArray]| arrays.iter().map(|array| upload(array.bytes())).collect::<Vec<_>>();
        let slots = |phase: &Phase| -> Vec<CudaSlice<u8>> {
            phase.slots.iter().map(|bytes| upload(&vec![0xff; bytes.evaluate(&sizes).unwrap() as usize])).collect()
        };
        let (inputs, params, bound, temporary) =
            (copies(&inputs), copies(&params), slots(&program.bind), slots(&program.call));
        let results: Vec<_> = outputs.iter().map(|array| upload(&vec![0xff; array.bytes().len()])).collect();

        for launch in program.bind.launches.iter().chain(&program.call.launches) {
            let kernel = &program.kernels[launch.kernel];
            let pointers = launch.arguments.iter().map(|argument| {
                let buffer = match argument.storage {
                    Storage::Input(position) => &inputs[position],
                    Storage::Param(position) => &params[position],
                    Storage::Output(position) => &results[position],
                    Storage::Bound(slot) => &bound[slot],
                    Storage::Temporary(slot) => &temporary[slot],
                };
                buffer.device_ptr(&stream).0.wrapping_add_signed(argument.offset)
            });
            let words: Vec<u64> =
                pointers.chain(kernel.sizes().iter().map(|name| sizes[graph.size_position(name)] as u64)).collect();
            let blocks: i64 =
                kernel.grid.iter().map(|(_, extent)| graph.formula(extent).evaluate(&sizes).unwrap()).product();
            let config = LaunchConfig {
                grid_dim: (blocks as u32, 1, 1),
                block_dim: kernel.block_shape().map(|it| it as u32).into(),
                shared_mem_bytes: 0,
            };
            let function = module.load_function(symbols[launch.kernel]).unwrap();
            let mut call = stream.launch_builder(&function);
            words.iter().for_each(|word| _ = call.arg(word));
            if blocks > 0 {
                // SAFETY: a kernel takes its buffers and then its sizes, and the signature checked both.
                unsafe { call.launch(config) }.unwrap();
            }
        }
        for (output, result) in outputs.iter_mut().zip(&results) {
            output.bytes_mut().copy_from_slice(stream.clone_dtoh(result).unwrap().split_last().unwrap().1);
        }
        outputs.into_iter().map(NdArray::from_host).collect()
    }
}
