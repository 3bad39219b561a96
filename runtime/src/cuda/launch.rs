//! Loads a plan's kernels on a GPU, and queues a phase's launches. Nothing waits between them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::result;
use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction, CUfunction_attribute, CUmodule};
use tenweft_abi::plan::{MAX_GPU_PARAMETERS, Phase};
use tenweft_abi::{Error, Plan, Result};

use super::Allocation;
use super::device::{Cuda, failure};
use super::graph::Graphs;
use crate::gpu::{Gpu, Memory};
use crate::kernels::{Kernels, Run, Times, Workspace, blocks, count};

/// A kernel must ask for more shared memory than this before it is launched.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// A plan's kernels.
pub(crate) struct Functions {
    gpu: &'static Cuda,
    modules: Vec<CUmodule>,
    functions: Vec<CUfunction>,
}

// SAFETY: the driver's handles belong to the context, not to a thread, and are not changed after `load`.
unsafe impl Send for Functions {}
// SAFETY: as above.
unsafe impl Sync for Functions {}

impl Functions {
    /// For each unit, the first of its `images` that the driver takes.
    pub fn load(plan: &Plan, gpu: &'static Cuda, images: &[Vec<Vec<u8>>]) -> Result<Self> {
        let (mut own, failed) = (Self { gpu, modules: Vec::new(), functions: Vec::new() }, failure("load the kernels"));
        gpu.enter().map_err(&failed)?;
        for choices in images {
            // SAFETY: NVRTC made the image, and the cache and a package check what they hand over.
            let load = |image: &Vec<u8>| unsafe { result::module::load_data(image.as_ptr().cast()) }.map_err(&failed);
            let none = Err(Error::invalid("the module has no code for a GPU"));
            own.modules.push(choices.iter().fold(none, |loaded, image| loaded.or_else(|_| load(image)))?);
        }
        for kernel in &plan.kernels {
            let symbol = CString::new(&*kernel.symbol).map_err(|_| Error::invalid("a kernel's name holds a 0 byte"))?;
            // SAFETY: the module is loaded.
            let function =
                unsafe { result::module::get_function(own.modules[kernel.unit], symbol) }.map_err(&failed)?;
            let shared = count(&kernel.scratch, &[])?;
            if shared > DEFAULT_SHARED_BYTES {
                let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                // SAFETY: the function is valid.
                unsafe { result::function::set_function_attribute(function, attribute, shared as i32) }
                    .map_err(&failed)?;
            }
            own.functions.push(function);
        }
        Ok(own)
    }
}

impl Drop for Functions {
    fn drop(&mut self) {
        if self.gpu.synchronize().is_ok() {
            // SAFETY: no launch of theirs is still running, and every workspace that could start one is gone.
            self.modules.iter().for_each(|&module| _ = unsafe { result::module::unload(module) });
        }
    }
}

impl Kernels for Functions {
    fn workspace(self: Arc<Self>) -> Box<dyn Workspace> {
        let (sizes, steps, words, pointers) = Default::default();
        Box::new(Launcher { graphs: HashMap::new(), kernels: self, sizes, steps, words, pointers })
    }
}

/// A launch that has blocks.
struct Step {
    /// Its position in the phase.
    launch: usize,
    blocks: u32,
    shared_bytes: u32,
    /// Where its parameters are in `words`.
    words: Range<usize>,
    /// A copy of them on the device, if they are too many to pass. Its address then follows them.
    table: Option<Allocation>,
}

struct Launcher {
    /// By the first step of each run between collectives. Before the kernels, so that they are dropped before them.
    graphs: HashMap<usize, Graphs>,
    kernels: Arc<Functions>,
    /// What it is laid out for.
    sizes: Option<Vec<i64>>,

    steps: Vec<Step>,
    /// The parameters of all steps. Each is 64 bits wide.
    words: Vec<u64>,
    /// The address of each word, which is how the driver takes them.
    pointers: Vec<usize>,
}

impl Launcher {
    fn prepare(&mut self, plan: &Plan, phase: &Phase, sizes: &[i64]) -> Result<()> {
        let (gpu, mut known) = (self.kernels.gpu, self.sizes.take().unwrap_or_default());

        self.steps.clear();
        self.words.clear();
        for (position, launch) in phase.launches.iter().enumerate() {
            let kernel = &plan.kernels[launch.kernel];
            let (blocks, shared_bytes) = (blocks(kernel, sizes)?, count(&kernel.scratch, sizes)? as u32);
            if blocks > 0 {
                let first = self.words.len();
                self.words.extend(
                    launch.arguments.iter().map(|_| 0).chain(kernel.sizes.iter().map(|&size| sizes[size] as u64)),
                );
                let words = first..self.words.len();
                let table =
                    (words.len() > MAX_GPU_PARAMETERS).then(|| Allocation::new(gpu, 8 * words.len())).transpose()?;
                self.words.extend(table.as_ref().map(|table| table.address() as u64));
                self.steps.push(Step { launch: position, blocks: blocks as u32, shared_bytes, words, table });
            }
        }
        sizes.clone_into(&mut known);
        self.sizes = Some(known);
        Ok(())
    }

    /// # Safety
    /// As for [`Workspace::run`], with the addresses in `words`.
    unsafe fn queue(&mut self, plan: &Plan, phase: &Phase, sizes: &[i64], steps: Range<usize>) -> Result<()> {
        let (gpu, pointers) = (self.kernels.gpu, self.pointers.as_mut_ptr().cast::<*mut c_void>());
        gpu.enter().map_err(failure("launch a kernel"))?;
        let (graphs, steps) = (self.graphs.entry(steps.start).or_insert_with(|| Graphs::new(gpu)), &self.steps[steps]);
        // A step's table is passed by its address, which follows the step's words, and which a graph holds too.
        let end = |step: &Step| step.words.end + usize::from(step.table.is_some());
        let words = steps.first().zip(steps.last()).map_or(0..0, |(first, last)| first.words.start..end(last));
        let nodes = steps.iter().map(|step| {
            let kernel = phase.launches[step.launch].kernel;
            let [x, y, z] = plan.kernels[kernel].threads.map(|count| count as u32);
            CUDA_KERNEL_NODE_PARAMS {
                func: self.kernels.functions[kernel],
                gridDimX: step.blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: x,
                blockDimY: y,
                blockDimZ: z,
                sharedMemBytes: step.shared_bytes,
                kernelParams: pointers.wrapping_add(if step.table.is_some() {
                    step.words.end
                } else {
                    step.words.start
                }),
                extra: std::ptr::null_mut(),
                kern: std::ptr::null_mut(),
                ctx: std::ptr::null_mut(),
            }
        });
        // SAFETY: the compiler proved the kernels' accesses in bounds for these sizes.
        unsafe { graphs.launch(sizes, &self.words[words], nodes) }.map_err(failure("launch a kernel"))
    }
}

impl Workspace for Launcher {
    unsafe fn run(&mut self, run: &Run<'_>, times: Times<'_>) -> Result<()> {
        let Run { plan, phase, ref launches, sizes, .. } = *run;
        if self.sizes.as_deref() != Some(sizes) {
            self.prepare(plan, phase, sizes)?;
        }
        let [first, end] = [launches.start, launches.end].map(|it| self.steps.partition_point(|step| step.launch < it));
        for step in &mut self.steps[first..end] {
            let words = &mut self.words[step.words.clone()];
            for (word, argument) in words.iter_mut().zip(&phase.launches[step.launch].arguments) {
                *word = run.address(argument)? as u64;
            }
            if let Some(table) = &mut step.table {
                table.write(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())?;
            }
        }
        self.pointers.clear();
        self.pointers.extend(self.words.iter().map(|word| std::ptr::from_ref(word).expose_provenance()));
        let gpu = self.kernels.gpu;
        match times {
            // SAFETY: the caller's promises are passed on.
            None => unsafe { self.queue(plan, phase, sizes, first..end) }?,
            Some(times) => {
                for step in first..end {
                    // SAFETY: as above, and the steps keep their order.
                    let time = gpu.time(Box::new(|| unsafe { self.queue(plan, phase, sizes, step..step + 1) }))?;
                    times[self.steps[step].launch] = time;
                }
            }
        }
        Ok(())
    }
}
