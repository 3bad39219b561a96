//! Collectives between CUDA's GPUs. They are queued in the GPU's stream, so nothing waits for them.
//!
//! The types are `cudarc`'s. Its loader never looks for `libnccl.so.2`, the only file that most installations have.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};

use cudarc::driver::result;
use cudarc::nccl::sys::{ncclDataType_t as Type, ncclRedOp_t as Operation, ncclUniqueId};
use tenweft_abi::plan::{Collective, Members, Reduce};
use tenweft_abi::{DType, Error, Result, bail};

use super::context::{Context, failure};
use crate::device::Interconnect;
use crate::os::dynamic::{self, functions};
use crate::os::lock;
use crate::ranks::{self, Transfer, agree};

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
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the function gives a constant text for any status.
        let cause = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
        Err(Error::system(format!("NCCL failed: {cause}")))
    }
}

/// `ncclSuccess`.
const SUCCESS: c_int = 0;

/// One group's connection.
#[derive(Clone, Copy)]
struct Communicator {
    api: &'static Api,
    handle: Handle,
    /// The number of this rank's GPU.
    gpu: usize,
}

/// The communicators, by their groups' ranks. `None` for a group that cannot use NCCL, as when two ranks share a GPU.
static COMMUNICATORS: Mutex<BTreeMap<Arc<[usize]>, Option<Communicator>>> = Mutex::new(BTreeMap::new());

impl Interconnect for Context {
    fn kind(&self) -> &'static str {
        "cuda"
    }

    /// A rank has one GPU in each group.
    fn check(&self, members: &Members) -> Result<()> {
        if let Some(Some(communicator)) = lock(&COMMUNICATORS).get(&members.ranks)
            && communicator.gpu != self.number()
        {
            bail!("this rank's collectives in the group run on cuda:{}", communicator.gpu);
        }
        Ok(())
    }

    unsafe fn try_run(&self, transfer: &Transfer<'_>) -> Result<bool> {
        let members = transfer.members;
        if members.count() == 1 {
            return Ok(false);
        }
        let mut communicators = lock(&COMMUNICATORS);
        let communicator = communicators.entry(members.ranks.clone()).or_insert_with(|| {
            connect(members, self).inspect_err(|error| tracing::warn!(%error, "collectives go through the host")).ok()
        });
        let Some(communicator) = communicator else { return Ok(false) };
        // SAFETY: the caller's promise.
        unsafe { communicator.queue(transfer, self) }?;
        Ok(true)
    }
}

/// It is a collective, which fails on all ranks if it fails on any.
fn connect(members: &Members, context: &Context) -> Result<Communicator> {
    let mut id = ncclUniqueId { internal: [0; 128] };
    let api = agree(members, "starting NCCL", start(members, context, &mut id))?;
    ranks::broadcast(members, bytemuck::cast_slice_mut(&mut id.internal));
    let mut handle = 0;
    // SAFETY: the function writes one pointer, and the GPU's context is current.
    let status =
        unsafe { (api.ncclCommInitRank)(&raw mut handle, members.count() as c_int, id, members.position as c_int) };
    agree(members, "joining NCCL", api.check(status))?;
    Ok(Communicator { api, handle, gpu: context.number() })
}

/// Loads NCCL and enters the context. The group's first rank also makes the `id` of the new communicator.
fn start(members: &Members, context: &Context, id: &mut ncclUniqueId) -> Result<&'static Api> {
    let api = Api::load()?;
    context.enter().map_err(failure("enter its context"))?;
    if members.position == 0 {
        // SAFETY: the function writes one identifier.
        api.check(unsafe { (api.ncclGetUniqueId)(id) })?;
    }
    Ok(api)
}

impl Communicator {
    /// # Safety
    /// As for [`Interconnect::try_run`].
    unsafe fn queue(&self, transfer: &Transfer<'_>, context: &Context) -> Result<()> {
        context.enter().map_err(failure("enter its context"))?;
        let stream = context.stream.cu_stream();
        // NCCL leaves alone what these collectives define as zeros.
        let result_bytes = transfer.result.length() * transfer.dtype.bytes();
        if matches!(transfer.collective, Collective::AllSwap | Collective::SumTo(_)) && result_bytes > 0 {
            // SAFETY: the caller's promise.
            unsafe { result::memset_d8_async(transfer.result.address as u64, 0, result_bytes, stream) }
                .map_err(failure("clear memory"))?;
        }
        // SAFETY: the caller's promise.
        self.api.check(unsafe { self.call_collective(transfer, stream.expose_provenance()) })
    }

    /// Gives NCCL's status.
    ///
    /// # Safety
    /// As for [`Self::queue`], with the GPU's context current.
    unsafe fn call_collective(&self, transfer: &Transfer<'_>, stream: Handle) -> c_int {
        let Self { api, handle, .. } = *self;
        let from = transfer.source.address;
        let to = transfer.result.address;
        let length = transfer.source.length();
        let element = element_type(transfer.dtype);
        // SAFETY: the caller promised arrays of these sizes.
        unsafe {
            match transfer.collective {
                Collective::AllToAll | Collective::AllSwap => self.send_and_receive(transfer, stream),
                _ if length == 0 => SUCCESS,
                Collective::AllReduce(reduce) => {
                    (api.ncclAllReduce)(from, to, length, element, operation(reduce), handle, stream)
                }
                Collective::ReduceScatter(reduce) => {
                    let part = transfer.result.length();
                    (api.ncclReduceScatter)(from, to, part, element, operation(reduce), handle, stream)
                }
                Collective::AllGather => (api.ncclAllGather)(from, to, length, element, handle, stream),
                Collective::Broadcast(root) => {
                    (api.ncclBroadcast)(from, to, length, element, root as c_int, handle, stream)
                }
                Collective::SumTo(root) => {
                    (api.ncclReduce)(from, to, length, element, Operation::ncclSum, root as c_int, handle, stream)
                }
            }
        }
    }

    /// Sends each rank its part, and receives each rank's, in one group of calls. Gives NCCL's status.
    ///
    /// # Safety
    /// As for [`Self::call_collective`].
    unsafe fn send_and_receive(&self, transfer: &Transfer<'_>, stream: Handle) -> c_int {
        let Self { api, handle, .. } = *self;
        let element = element_type(transfer.dtype);
        let mut from = transfer.source.address;
        let mut to = transfer.result.address;
        // SAFETY: the counts were checked against the arrays when the transfer was made.
        unsafe {
            let mut status = (api.ncclGroupStart)();
            for (peer, (&sent, &received)) in transfer.sent.iter().zip(&transfer.received).enumerate() {
                if sent > 0 && status == SUCCESS {
                    status = (api.ncclSend)(from, sent, element, peer as c_int, handle, stream);
                }
                if received > 0 && status == SUCCESS {
                    status = (api.ncclRecv)(to, received, element, peer as c_int, handle, stream);
                }
                from += sent * transfer.dtype.bytes();
                to += received * transfer.dtype.bytes();
            }
            // The group is ended even after a failure.
            status.max((api.ncclGroupEnd)())
        }
    }
}

fn element_type(dtype: DType) -> Type {
    match dtype {
        DType::I32 => Type::ncclInt32,
        DType::I64 => Type::ncclInt64,
        DType::U32 => Type::ncclUint32,
        DType::U64 => Type::ncclUint64,
        DType::F32 => Type::ncclFloat32,
        DType::F64 => Type::ncclFloat64,
        // Elements of under 4 bytes are only moved, and never combined.
        _ if dtype.bytes() == 2 => Type::ncclFloat16,
        _ => Type::ncclUint8,
    }
}

fn operation(reduce: Reduce) -> Operation {
    match reduce {
        Reduce::Sum => Operation::ncclSum,
        Reduce::Product => Operation::ncclProd,
        Reduce::Max => Operation::ncclMax,
        _ => Operation::ncclMin,
    }
}
