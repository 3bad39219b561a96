//! Collectives between CUDA's GPUs. They are queued in the GPU's stream, so nothing waits for them.
//!
//! The types are `cudarc`'s. Its loader never looks for `libnccl.so.2`, the only file that most installations have.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cudarc::nccl::sys::{ncclDataType_t as Type, ncclRedOp_t as Operation, ncclUniqueId};
use tenweft_abi::plan::{Collective, Members, Reduce};
use tenweft_abi::{DType, Error, Result, bail};

use super::transfer::{Ready, Transfer};
use super::{agree, job};
use crate::Cuda;
use crate::dynamic::{self, functions};

/// A pointer into the GPU's memory, or to a communicator or a stream.
type Handle = usize;

functions! {
    Api,
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    ncclCommInitRank(*mut Handle, c_int, ncclUniqueId, c_int) -> c_int;
    ncclAllReduce(Handle, Handle, usize, Type, Operation, Handle, Handle) -> c_int;
    ncclReduceScatter(Handle, Handle, usize, Type, Operation, Handle, Handle) -> c_int;
    ncclAllGather(Handle, Handle, usize, Type, Handle, Handle) -> c_int;
    ncclBroadcast(Handle, Handle, usize, Type, c_int, Handle, Handle) -> c_int;
    ncclReduce(Handle, Handle, usize, Type, Operation, c_int, Handle, Handle) -> c_int;
    ncclSend(Handle, usize, Type, c_int, Handle, Handle) -> c_int;
    ncclRecv(Handle, usize, Type, c_int, Handle, Handle) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
}

impl Api {
    fn load() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Api>> = LazyLock::new(|| {
            let files = ["libnccl.so.2", "libnccl.so"].map(PathBuf::from);
            dynamic::first_suitable(files, Error::unavailable("libnccl.so.2 was not found"), Api::find)
        });
        LOADED.as_ref().map_err(Error::clone)
    }

    fn check(&self, status: c_int) -> Result<()> {
        // SAFETY: it gives a constant text for any status.
        let cause = || unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
        if status == 0 { Ok(()) } else { Err(Error::system(format!("NCCL failed: {}", cause()))) }
    }
}

/// A group's, for the GPU with this number.
#[derive(Clone, Copy)]
struct Communicator {
    api: &'static Api,
    handle: Handle,
    gpu: usize,
}

/// By their groups' ranks. `None` for a group that cannot use NCCL.
static OPEN: Mutex<BTreeMap<Arc<[usize]>, Option<Communicator>>> = Mutex::new(BTreeMap::new());

/// A rank has one GPU in each group.
pub(super) fn check(members: &Members, gpu: &Cuda) -> Result<()> {
    match OPEN.lock().unwrap_or_else(PoisonError::into_inner).get(&members.ranks) {
        Some(Some(own)) if own.gpu != gpu.index() => {
            bail!("this rank's collectives in the group run on cuda:{}", own.gpu)
        }
        _ => Ok(()),
    }
}

/// Queues the collective. `None` on all ranks if any of them cannot use NCCL, as when two share a GPU.
///
/// # Safety
/// As for [`Ready::run`], with the arrays on `gpu`.
pub(super) unsafe fn run(ready: &Ready<'_>, gpu: &'static Cuda) -> Option<Result<()>> {
    let (members, mut open) = (ready.transfer.members, OPEN.lock().unwrap_or_else(PoisonError::into_inner));
    let connect =
        || connect(members, gpu).inspect_err(|error| tracing::warn!(%error, "collectives go through the host")).ok();
    let communicator = (members.count() > 1).then(|| *open.entry(members.ranks.clone()).or_insert_with(connect))??;
    // SAFETY: the caller's promise.
    Some(unsafe { communicator.queue(ready, gpu) })
}

fn connect(members: &Members, gpu: &Cuda) -> Result<Communicator> {
    let (mut id, mut handle) = (ncclUniqueId { internal: [0; 128] }, 0);
    let mut start = || {
        let api = Api::load()?;
        gpu.stream_handle()?;
        // SAFETY: it writes one identifier.
        api.check(if members.position == 0 { unsafe { (api.ncclGetUniqueId)(&raw mut id) } } else { 0 }).map(|()| api)
    };
    let api = agree(members, "starting NCCL", start())?;
    job::broadcast(members, bytemuck::cast_slice_mut(&mut id.internal));
    // SAFETY: it writes one pointer, and the GPU's context is current.
    let status =
        unsafe { (api.ncclCommInitRank)(&raw mut handle, members.count() as c_int, id, members.position as c_int) };
    agree(members, "joining NCCL", api.check(status)).map(|()| Communicator { api, handle, gpu: gpu.index() })
}

impl Communicator {
    unsafe fn queue(self, ready: &Ready<'_>, gpu: &Cuda) -> Result<()> {
        let (Transfer { collective, members, dtype, sources, result, .. }, api) = (ready.transfer, self.api);
        let (from, to, length, width) = (sources[0].address, result.address, sources[0].length(), dtype.bytes());
        let (own, stream) = (self.handle, gpu.stream_handle()?);
        let kind = match dtype {
            DType::I32 => Type::ncclInt32,
            DType::I64 => Type::ncclInt64,
            DType::F32 => Type::ncclFloat32,
            DType::F64 => Type::ncclFloat64,
            // Those under 4 bytes are only moved.
            _ if width == 2 => Type::ncclFloat16,
            _ => Type::ncclUint8,
        };
        let operation = |reduce| match reduce {
            Reduce::Sum => Operation::ncclSum,
            Reduce::Product => Operation::ncclProd,
            Reduce::Max => Operation::ncclMax,
            _ => Operation::ncclMin,
        };
        // SAFETY: the caller promised arrays of these sizes, and `prepare` checked the counts against them.
        unsafe {
            if matches!(collective, Collective::AllSwap | Collective::SumTo(_)) {
                gpu.clear(to, result.length() * width)?;
            }
            api.check(match *collective {
                Collective::AllToAll | Collective::AllSwap => {
                    let (mut starts, mut status) = ([from, to], (api.ncclGroupStart)());
                    for peer in 0..members.count() {
                        for (side, call) in [api.ncclSend, api.ncclRecv].into_iter().enumerate() {
                            let count = ready.counts[side][peer];
                            if count > 0 && status == 0 {
                                status = call(starts[side], count, kind, peer as c_int, own, stream);
                            }
                            starts[side] += count * width;
                        }
                    }
                    status.max((api.ncclGroupEnd)())
                }
                _ if length == 0 => 0,
                Collective::AllReduce(reduce) => {
                    (api.ncclAllReduce)(from, to, length, kind, operation(reduce), own, stream)
                }
                Collective::ReduceScatter(reduce) => {
                    (api.ncclReduceScatter)(from, to, result.length(), kind, operation(reduce), own, stream)
                }
                Collective::AllGather => (api.ncclAllGather)(from, to, length, kind, own, stream),
                Collective::Broadcast(root) => (api.ncclBroadcast)(from, to, length, kind, root as c_int, own, stream),
                Collective::SumTo(root) => {
                    (api.ncclReduce)(from, to, length, kind, Operation::ncclSum, root as c_int, own, stream)
                }
            })
        }
    }
}
