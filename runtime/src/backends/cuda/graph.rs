//! Launches kernels one by one, or as a CUDA graph once the same kernels have been given the same parameters before.
//!
//! Calls whose sizes keep changing, as those of a growing cache do, share one graph, whose nodes are updated.

use std::hash::{BuildHasher, RandomState};
use std::ptr;

use cudarc::driver::sys::{self, CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphExec, CUgraphNode, CUstream};
use cudarc::driver::{DriverError, result};

use super::context::Context;

/// How many calls are remembered. That is enough for arrays that take turns, as a recurrence's states do, and for
/// arrays that the pool hands out again.
const REMEMBERED_CALLS: usize = 8;

/// After this many changes of sizes in a row, more are expected.
const MIN_RESIZED_CALLS: usize = 2;

/// The last calls of one batch. In both lists the latest comes first.
pub(super) struct Graphs {
    context: &'static Context,
    hasher: RandomState,
    /// The hashes of calls that had no graph.
    seen: [u64; REMEMBERED_CALLS],
    graphs: Vec<Graph>,
    /// The kernels and the sizes of the last call.
    last_functions: Vec<usize>,
    last_sizes: Vec<i64>,
    /// How many calls in a row have had those kernels, each with other sizes than the call before it.
    resized_calls: usize,
    /// A graph of those kernels, for such calls.
    resizable: Option<Executable>,
}

struct Graph {
    sizes: Vec<i64>,
    parameters: Vec<u64>,
    executable: Executable,
}

/// A graph that runs some kernels in order, and is ready to launch.
struct Executable {
    context: &'static Context,
    /// The graph that the executable was made from, whose nodes name the executable's.
    template: CUgraph,
    nodes: Vec<CUgraphNode>,
    handle: CUgraphExec,
}

// SAFETY: a graph belongs to the context, not to a thread, and is used only through `&mut`.
unsafe impl Send for Executable {}
// SAFETY: as above.
unsafe impl Sync for Executable {}

impl Graphs {
    pub fn new(context: &'static Context) -> Self {
        Self {
            context,
            hasher: RandomState::new(),
            seen: [0; REMEMBERED_CALLS],
            graphs: Vec::new(),
            last_functions: Vec::new(),
            last_sizes: Vec::new(),
            resized_calls: 0,
            resizable: None,
        }
    }

    /// Queues the kernels in order. If there are several, they must differ from call to call only in `sizes` and `parameters`.
    ///
    /// # Safety
    /// The kernels must be safe to launch, and the GPU's context current.
    pub unsafe fn launch(
        &mut self,
        sizes: &[i64],
        parameters: &[u64],
        kernels: impl ExactSizeIterator<Item = CUDA_KERNEL_NODE_PARAMS> + Clone,
    ) -> Result<(), DriverError> {
        let stream = self.context.stream.cu_stream();
        // SAFETY: the caller's promises are passed on, and a graph that is found holds the same launches.
        unsafe {
            if kernels.len() < 2 {
                return launch_each(kernels, stream);
            }
            self.note_call(sizes, kernels.clone());
            if let Some(position) = self.find(sizes, parameters) {
                self.graphs[..=position].rotate_right(1);
            } else if self.is_repeat(sizes, parameters) {
                self.graphs.truncate(REMEMBERED_CALLS - 1);
                let executable = Executable::new(self.context, kernels)?;
                self.graphs.insert(0, Graph { sizes: sizes.to_vec(), parameters: parameters.to_vec(), executable });
            } else if self.resized_calls >= MIN_RESIZED_CALLS {
                let executable = match self.resizable.take() {
                    Some(executable) => executable.updated(kernels)?,
                    None => Executable::new(self.context, kernels)?,
                };
                return result::graph::launch(self.resizable.insert(executable).handle, stream);
            } else {
                return launch_each(kernels, stream);
            }
            result::graph::launch(self.graphs[0].executable.handle, stream)
        }
    }

    fn note_call(&mut self, sizes: &[i64], kernels: impl Iterator<Item = CUDA_KERNEL_NODE_PARAMS> + Clone) {
        let functions = kernels.map(|kernel| kernel.func.addr());
        if !functions.clone().eq(self.last_functions.iter().copied()) {
            self.last_functions.clear();
            self.last_functions.extend(functions);
            self.resizable = None;
            self.resized_calls = 0;
        } else if sizes == self.last_sizes {
            self.resized_calls = 0;
        } else {
            self.resized_calls += 1;
        }
        sizes.clone_into(&mut self.last_sizes);
    }

    fn find(&self, sizes: &[i64], parameters: &[u64]) -> Option<usize> {
        self.graphs.iter().position(|graph| graph.parameters == parameters && graph.sizes == sizes)
    }

    /// Notes a call, and says whether it was seen before. Making a graph costs tens of launches, so only a repeat gets one.
    fn is_repeat(&mut self, sizes: &[i64], parameters: &[u64]) -> bool {
        let hash = self.hasher.hash_one((sizes, parameters));
        let is_repeat = self.seen.contains(&hash);
        self.seen.rotate_right(1);
        self.seen[0] = hash;
        is_repeat
    }
}

/// # Safety
/// As for [`Graphs::launch`].
unsafe fn launch_each(
    kernels: impl Iterator<Item = CUDA_KERNEL_NODE_PARAMS>,
    stream: CUstream,
) -> Result<(), DriverError> {
    for kernel in kernels {
        // SAFETY: the caller's promise. The driver copies the parameters.
        let status = unsafe {
            sys::cuLaunchKernel(
                kernel.func,
                kernel.gridDimX,
                kernel.gridDimY,
                kernel.gridDimZ,
                kernel.blockDimX,
                kernel.blockDimY,
                kernel.blockDimZ,
                kernel.sharedMemBytes,
                stream,
                kernel.kernelParams,
                kernel.extra,
            )
        };
        status.result()?;
    }
    Ok(())
}

impl Executable {
    /// The graph is built node by node, since capturing the stream would take in other threads' work.
    ///
    /// # Safety
    /// As for [`Graphs::launch`].
    unsafe fn new(
        context: &'static Context,
        kernels: impl Iterator<Item = CUDA_KERNEL_NODE_PARAMS>,
    ) -> Result<Self, DriverError> {
        let mut graph = Self { context, template: ptr::null_mut(), nodes: Vec::new(), handle: ptr::null_mut() };
        // SAFETY: each call gets the handles that the calls before it made. The driver copies the parameters.
        unsafe {
            sys::cuGraphCreate(&raw mut graph.template, 0).result()?;
            for kernel in kernels {
                let previous = graph.nodes.last().map_or(ptr::null(), ptr::from_ref);
                let count = graph.nodes.len().min(1);
                let mut node = ptr::null_mut();
                sys::cuGraphAddKernelNode_v2(&raw mut node, graph.template, previous, count, &raw const kernel)
                    .result()?;
                graph.nodes.push(node);
            }
            sys::cuGraphInstantiateWithFlags(&raw mut graph.handle, graph.template, 0).result()?;
        }
        Ok(graph)
    }

    /// The graph with new grids and parameters. Launches of it that are queued already keep the old ones.
    ///
    /// # Safety
    /// As for [`Graphs::launch`], and the kernels must be those that the graph was made of.
    unsafe fn updated(self, kernels: impl Iterator<Item = CUDA_KERNEL_NODE_PARAMS>) -> Result<Self, DriverError> {
        for (&node, kernel) in self.nodes.iter().zip(kernels) {
            // SAFETY: the caller's promise, and the node is still in the template.
            unsafe { sys::cuGraphExecKernelNodeSetParams_v2(self.handle, node, &raw const kernel) }.result()?;
        }
        Ok(self)
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        if self.context.enter().is_err() {
            return;
        }
        // SAFETY: the handles are not used again, and the driver lets a launch that is under way finish.
        unsafe {
            if !self.handle.is_null() {
                let _ = result::graph::exec_destroy(self.handle);
            }
            if !self.template.is_null() {
                let _ = result::graph::destroy(self.template);
            }
        }
    }
}
