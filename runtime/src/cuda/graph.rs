//! Launches kernels one by one, or as a CUDA graph once the same ones have been given the same parameters before.

use std::hash::{BuildHasher, RandomState};

use cudarc::driver::sys::{self, CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphExec};
use cudarc::driver::{DriverError, result};

use super::Cuda;

/// Enough for arrays that take turns, as a recurrence's states do, and those that the pool hands out again.
const REMEMBERED: usize = 8;

/// The calls of one phase that were seen last, latest first.
pub(super) struct Graphs {
    gpu: &'static Cuda,
    hasher: RandomState,
    /// The hashes of those that were seen once.
    seen: [u64; REMEMBERED],
    graphs: Vec<Graph>,
}

struct Graph {
    gpu: &'static Cuda,
    sizes: Vec<i64>,
    words: Vec<u64>,
    executable: CUgraphExec,
}

// SAFETY: a graph belongs to the context, not to a thread, and is used only through `&mut`.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Graphs {
    pub fn new(gpu: &'static Cuda) -> Self {
        Self { gpu, hasher: RandomState::new(), seen: [0; REMEMBERED], graphs: Vec::new() }
    }

    /// Queues the kernels in order. `sizes` and the parameters, `words`, must be all that several kernels differ in from call to call.
    ///
    /// # Safety
    /// The kernels must be safe to launch, and the GPU's context current.
    pub unsafe fn launch(
        &mut self,
        sizes: &[i64],
        words: &[u64],
        mut kernels: impl ExactSizeIterator<Item = CUDA_KERNEL_NODE_PARAMS>,
    ) -> Result<(), DriverError> {
        let stream = self.gpu.stream.cu_stream();
        let is_same = |graph: &Graph| kernels.len() > 1 && graph.words == words && graph.sizes == sizes;
        if let Some(position) = self.graphs.iter().position(is_same) {
            self.graphs[..=position].rotate_right(1);
        } else if kernels.len() > 1 && self.is_repeat(sizes, words) {
            self.graphs.truncate(REMEMBERED - 1);
            // SAFETY: the caller's promises are passed on.
            let executable = unsafe { instantiate(kernels) }?;
            self.graphs.insert(0, Graph { gpu: self.gpu, sizes: sizes.to_vec(), words: words.to_vec(), executable });
        } else {
            return kernels.try_for_each(|own| {
                let (x, y, z, shared) = (own.blockDimX, own.blockDimY, own.blockDimZ, own.sharedMemBytes);
                // SAFETY: as above. The driver copies the parameters.
                unsafe {
                    sys::cuLaunchKernel(
                        own.func,
                        own.gridDimX,
                        1,
                        1,
                        x,
                        y,
                        z,
                        shared,
                        stream,
                        own.kernelParams,
                        own.extra,
                    )
                }
                .result()
            });
        }
        // SAFETY: the graph holds the same launches.
        unsafe { result::graph::launch(self.graphs[0].executable, stream) }
    }

    /// Making a graph costs tens of launches, so it waits for a call that comes again.
    fn is_repeat(&mut self, sizes: &[i64], words: &[u64]) -> bool {
        let hash = self.hasher.hash_one((sizes, words));
        let is_repeat = self.seen.contains(&hash);
        self.seen.rotate_right(1);
        self.seen[0] = hash;
        is_repeat
    }
}

/// A chain of the kernels. It is built node by node, since capturing the stream would take in other threads' work.
unsafe fn instantiate(mut kernels: impl Iterator<Item = CUDA_KERNEL_NODE_PARAMS>) -> Result<CUgraphExec, DriverError> {
    let (mut graph, mut executable, mut last): (CUgraph, CUgraphExec, _) =
        (std::ptr::null_mut(), std::ptr::null_mut(), None);
    // SAFETY: each call gets the handles that the ones before made. The driver copies the parameters.
    unsafe {
        sys::cuGraphCreate(&raw mut graph, 0).result()?;
        let status = kernels.try_for_each(|kernel| {
            let (mut node, before) = (std::ptr::null_mut(), last.as_slice());
            let first = before.first().map_or(std::ptr::null(), std::ptr::from_ref);
            sys::cuGraphAddKernelNode_v2(&raw mut node, graph, first, before.len(), &raw const kernel).result()?;
            last = Some(node);
            Ok(())
        });
        let status = status.and_then(|()| sys::cuGraphInstantiateWithFlags(&raw mut executable, graph, 0).result());
        result::graph::destroy(graph).and(status).map(|()| executable)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again, and the driver lets a launch that is under way finish.
        let _ = self.gpu.enter().and_then(|()| unsafe { result::graph::exec_destroy(self.executable) });
    }
}
