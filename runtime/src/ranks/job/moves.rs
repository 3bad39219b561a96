//! Moves and combines elements in the hosts' memories, with MPI's collectives.

use bytemuck::Pod;
use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use tenweft_abi::DType;
use tenweft_abi::plan::{Collective, Members, Reduce};

use super::groups::with_group;
use crate::ranks::transfer::Transfer;

/// Gives all ranks the first rank's bytes.
pub(crate) fn broadcast(members: &Members, bytes: &mut [u8]) {
    with_group(members, |group| group.process_at_rank(0).broadcast_into(bytes));
}

/// Runs a collective on which the ranks have agreed.
pub(crate) fn move_bytes(transfer: &Transfer<'_>, source: &[u8], result: &mut [u8]) {
    // Only in `AllSwap` can a rank that sends nothing be sent something.
    if source.is_empty() && transfer.collective != Collective::AllSwap {
        return;
    }
    let run = match transfer.dtype {
        // Unsigned integers, and elements of under 4 bytes, are only moved, and never combined.
        DType::Bool | DType::U8 | DType::I8 => move_elements::<u8>,
        DType::U16 | DType::I16 | DType::F16 | DType::BF16 => move_elements::<i16>,
        DType::U32 | DType::I32 => move_elements::<i32>,
        DType::F32 => move_elements::<f32>,
        DType::F64 => move_elements::<f64>,
        _ => move_elements::<i64>,
    };
    with_group(transfer.members, |group| run(transfer, group, source, result));
}

fn move_elements<T: Equivalence + Pod>(
    transfer: &Transfer<'_>,
    group: &SimpleCommunicator,
    source: &[u8],
    result: &mut [u8],
) {
    // An empty slice need not be aligned, and then could not be cast.
    let source: &[T] = if source.is_empty() { &[] } else { bytemuck::cast_slice(source) };
    let result: &mut [T] = if result.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(result) };
    match transfer.collective {
        Collective::AllReduce(reduce) => group.all_reduce_into(source, result, operation(reduce)),
        Collective::ReduceScatter(reduce) => group.reduce_scatter_block_into(source, result, operation(reduce)),
        Collective::AllGather => group.all_gather_into(source, result),
        Collective::AllToAll => group.all_to_all_into(source, result),
        Collective::Broadcast(root) => {
            result.copy_from_slice(source);
            group.process_at_rank(root as i32).broadcast_into(result);
        }
        Collective::SumTo(root) if root == transfer.members.position => {
            group.this_process().reduce_into_root(source, result, SystemOperation::sum());
        }
        Collective::SumTo(root) => {
            result.fill(T::zeroed());
            group.process_at_rank(root as i32).reduce_into(source, SystemOperation::sum());
        }
        Collective::AllSwap => {
            let sent = Partition::new(source, counts(&transfer.sent), starts(&transfer.sent));
            let mut received = PartitionMut::new(result, counts(&transfer.received), starts(&transfer.received));
            group.all_to_all_varcount_into(&sent, &mut received);
        }
    }
}

fn operation(reduce: Reduce) -> SystemOperation {
    match reduce {
        Reduce::Sum => SystemOperation::sum(),
        Reduce::Product => SystemOperation::product(),
        Reduce::Max => SystemOperation::max(),
        _ => SystemOperation::min(),
    }
}

fn counts(lengths: &[usize]) -> Vec<i32> {
    lengths.iter().map(|&length| length as i32).collect()
}

/// Where each part starts, if the parts follow each other without gaps.
fn starts(lengths: &[usize]) -> Vec<i32> {
    let mut starts = Vec::new();
    let mut next = 0;
    for &length in lengths {
        starts.push(next as i32);
        next += length;
    }
    starts
}
