//! Turns a batch into the driver's descriptions of launches, and queues those. Nothing waits between them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUDA_KERNEL_NODE_PARAMS;
use tenweft_abi::Result;
use tenweft_abi::plan::MAX_GPU_PARAMETERS;

use super::context::failure;
use super::graph::Graphs;
use super::kernels::CudaKernels;
use super::memory::Allocation;
use crate::device::{Batch, Kernels, Launcher, Memory, SizedLaunch};

impl Kernels for CudaKernels {
    fn launcher(self: Arc<Self>) -> Box<dyn Launcher> {
        Box::new(CudaLauncher {
            graphs: HashMap::new(),
            loaded: self,
            parameters: Vec::new(),
            first_parameters: Vec::new(),
            pointers: Vec::new(),
            tables: HashMap::new(),
        })
    }
}

struct CudaLauncher {
    /// What has been recorded of each batch, by [`Batch::key`]. It comes before the kernels, so that it is dropped first.
    graphs: HashMap<usize, Graphs>,
    loaded: Arc<CudaKernels>,
    /// The parameters of all launches of the batch. Each is 64 bits wide.
    parameters: Vec<u64>,
    /// Where each launch's parameters start.
    first_parameters: Vec<usize>,
    /// The address of each parameter, which is how the driver takes them.
    pointers: Vec<usize>,
    /// Memory for the parameters of each launch that has too many to pass, by the launch's position in its phase
    /// and in its batch.
    tables: HashMap<(usize, usize), Allocation>,
}

impl Launcher for CudaLauncher {
    unsafe fn run(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.parameters.clear();
        self.first_parameters.clear();
        for launch in batch.launches {
            self.add_parameters(batch, launch)?;
        }
        // No kernel gets these. They make graphs of different launches differ in their parameters.
        self.parameters.extend(batch.launches.iter().map(|launch| launch.position as u64));
        self.pointers.clear();
        self.pointers.extend(self.parameters.iter().map(|parameter| ptr::from_ref(parameter).expose_provenance()));

        let pointers: *mut *mut c_void = self.pointers.as_mut_ptr().cast();
        let nodes = batch.launches.iter().zip(&self.first_parameters).map(|(launch, &first_parameter)| {
            describe(&self.loaded, batch, launch, pointers.wrapping_add(first_parameter))
        });
        let context = self.loaded.context;
        let failed = failure("launch a kernel");
        context.enter().map_err(&failed)?;
        let graphs = self.graphs.entry(batch.key()).or_insert_with(|| Graphs::new(context));
        // SAFETY: the compiler proved the kernels' accesses in bounds for these sizes.
        unsafe { graphs.launch(batch.sizes, &self.parameters, nodes) }.map_err(&failed)
    }
}

impl CudaLauncher {
    /// Appends a launch's buffers and sizes, or the address of a table that holds them.
    fn add_parameters(&mut self, batch: &Batch<'_>, launch: &SizedLaunch) -> Result<()> {
        let first = self.parameters.len();
        self.first_parameters.push(first);
        self.parameters.extend(batch.addresses[launch.arguments.clone()].iter().map(|&address| address as u64));
        self.parameters.extend(batch.sizes_of(launch).map(|size| size as u64));
        if self.parameters.len() - first <= MAX_GPU_PARAMETERS {
            return Ok(());
        }

        let context = self.loaded.context;
        let bytes: Vec<u8> = self.parameters.drain(first..).flat_map(u64::to_ne_bytes).collect();
        let table = match self.tables.entry((launch.position, self.first_parameters.len())) {
            Entry::Occupied(table) => table.into_mut(),
            Entry::Vacant(place) => place.insert(Allocation::new(context, bytes.len())?),
        };
        // SAFETY: a launch always has as many parameters, and the stream puts this copy after the table's last use.
        unsafe { context.write(table.address(), &bytes) }?;
        self.parameters.push(table.address() as u64);
        Ok(())
    }
}

/// A launch as the driver takes it. `parameters` points at the address of each of its parameters.
fn describe(
    loaded: &CudaKernels,
    batch: &Batch<'_>,
    launch: &SizedLaunch,
    parameters: *mut *mut c_void,
) -> CUDA_KERNEL_NODE_PARAMS {
    let [x, y, z] = batch.kernels[launch.kernel].threads;
    CUDA_KERNEL_NODE_PARAMS {
        func: loaded.functions[launch.kernel],
        gridDimX: launch.tasks as u32,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: x as u32,
        blockDimY: y as u32,
        blockDimZ: z as u32,
        sharedMemBytes: launch.task_bytes as u32,
        kernelParams: parameters,
        extra: ptr::null_mut(),
        kern: ptr::null_mut(),
        ctx: ptr::null_mut(),
    }
}
