//! Launches kernels one by one, or as a CUDA graph once the same kernels have been given the same parameters before.

use std::hash::{BuildHasher, RandomState};
use std::ptr;

use cudarc::driver::sys::{self, CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphExec, CUgraphNode, CUstream};
use cudarc::driver::{DriverError, result};

use super::context::Context;

/// How many calls are remembered. That is enough for arrays that take turns, as a recurrence's states do, and for
/// arrays that the pool hands out again.
const REMEMBERED_CALLS: usize = 8;

/// The last calls of one batch. In both lists the latest comes first.
pub(super) struct Graphs {
    context: &'static Context,
    hasher: RandomState,
    /// The hashes of calls that had no graph.
    seen: [u64; REMEMBERED_CALLS],
    graphs: Vec<Graph>,
}

struct Graph {
    context: &'static Context,
    sizes: Vec<i64>,
    parameters: Vec<u64>,
    executable: CUgraphExec,
}

// SAFETY: a graph belongs to the context, not to a thread, and is used only through `&mut`.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Graphs {
    pub fn new(context: &'static Context) -> Self {
        Self { context, hasher: RandomState::new(), seen: [0; REMEMBERED_CALLS], graphs: Vec::new() }
    }

    /// Queues the kernels in order. If there are several, they must differ from call to call only in `sizes` and `parameters`.
    ///
    /// # Safety
    /// The kernels must be safe to launch, and the GPU's context current.
    pub unsafe fn launch(
        &mut self,
        sizes: &[i64],
        parameters: &[u64],
        kernels: impl ExactSizeIterator<Item = CUDA_KERNEL_NODE_PARAMS>,
    ) -> Result<(), DriverError> {
        let stream = self.context.stream.cu_stream();
        // SAFETY: the caller's promises are passed on, and a graph that is found holds the same launches.
        unsafe {
            if kernels.len() < 2 {
                return launch_each(kernels, stream);
            }
            if let Some(position) = self.find(sizes, parameters) {
                self.graphs[..=position].rotate_right(1);
            } else if self.is_repeat(sizes, parameters) {
                self.graphs.truncate(REMEMBERED_CALLS - 1);
                let executable = instantiate(kernels)?;
                let graph =
                    Graph { context: self.context, sizes: sizes.to_vec(), parameters: parameters.to_vec(), executable };
                self.graphs.insert(0, graph);
            } else {
                return launch_each(kernels, stream);
            }
            result::graph::launch(self.graphs[0].executable, stream)
        }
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

/// A graph that runs the kernels in order. It is built node by node, since capturing the stream would take in other
/// threads' work.
///
/// # Safety
/// As for [`Graphs::launch`].
unsafe fn instantiate(kernels: impl Iterator<Item = CUDA_KERNEL_NODE_PARAMS>) -> Result<CUgraphExec, DriverError> {
    let mut graph: CUgraph = ptr::null_mut();
    let mut executable: CUgraphExec = ptr::null_mut();
    // SAFETY: each call gets the handles that the calls before it made.
    unsafe {
        sys::cuGraphCreate(&raw mut graph, 0).result()?;
        let outcome = add_chain(graph, kernels)
            .and_then(|()| sys::cuGraphInstantiateWithFlags(&raw mut executable, graph, 0).result());
        result::graph::destroy(graph)?;
        outcome?;
    }
    Ok(executable)
}

/// Adds a node for each kernel, which depends on the node before it.
///
/// # Safety
/// As for [`Graphs::launch`], and `graph` must be valid.
unsafe fn add_chain(graph: CUgraph, kernels: impl Iterator<Item = CUDA_KERNEL_NODE_PARAMS>) -> Result<(), DriverError> {
    let mut previous: Option<CUgraphNode> = None;
    for kernel in kernels {
        let dependencies = previous.as_slice();
        let list = dependencies.first().map_or(ptr::null(), ptr::from_ref);
        let mut node = ptr::null_mut();
        // SAFETY: the caller's promise. The driver copies the parameters.
        unsafe { sys::cuGraphAddKernelNode_v2(&raw mut node, graph, list, dependencies.len(), &raw const kernel) }
            .result()?;
        previous = Some(node);
    }
    Ok(())
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.context.enter().is_ok() {
            // SAFETY: the handle is not used again, and the driver lets a launch that is under way finish.
            let _ = unsafe { result::graph::exec_destroy(self.executable) };
        }
    }
}
