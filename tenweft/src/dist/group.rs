//! The ranks that take part in a collective.

use std::fmt;

use tenweft_abi::plan::{Collective, Members};
use tenweft_abi::{HostArray, Result, ensure};
use tenweft_runtime::collective::{self, Agenda};
use tenweft_te::Sharding;
use tenweft_te::collective::Party;

/// A set of ranks that includes this process. The ranks are numbered from 0 within the group.
#[derive(Clone, PartialEq, Eq)]
pub struct Group(pub(crate) Members);

impl Group {
    /// The group of all ranks that `mpiexec` started, or of this process alone.
    ///
    /// The first call starts MPI, unless the program has started MPI already, and waits for all ranks. So call `world`
    /// before anything that may fail. MPI is ended when the process exits.
    pub fn world() -> Result<Self> {
        collective::world().map(Self)
    }

    /// Makes a group of the listed `ranks` of this group, in the listed order. A rank that is not listed gets `None`.
    ///
    /// All ranks of this group must call `subgroup`. They may give different lists, to make several groups at once, as
    /// long as each rank in a list gives that same list.
    pub fn subgroup(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Option<Self>> {
        let ranks: Vec<usize> = ranks.into_iter().collect();
        self.agree("subgroup", self.check_subgroup(&ranks))?;
        Ok(collective::subgroup(&self.0, &ranks)?.map(Self))
    }

    fn check_subgroup(&self, ranks: &[usize]) -> Result<()> {
        let mut is_listed = vec![false; self.size()];
        for &rank in ranks {
            ensure!(rank < self.size(), "subgroup: a group of {} has no rank {rank}", self.size());
            ensure!(!is_listed[rank], "subgroup: rank {rank} is listed twice");
            is_listed[rank] = true;
        }
        Ok(())
    }

    /// The number of this process within the group.
    pub fn rank(&self) -> usize {
        self.0.position
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.0.count()
    }

    /// Waits until all ranks of the group have called `barrier`.
    pub fn barrier(&self) -> Result<()> {
        self.agree("barrier", Ok(()))
    }

    /// Gives `outcome` if all ranks have succeeded in doing `what`. Otherwise every rank gets an error.
    pub(crate) fn agree<T>(&self, what: &str, outcome: Result<T>) -> Result<T> {
        collective::agree(&self.0, what, outcome)
    }

    pub(super) fn party(&self) -> Party {
        Party::from(&self.0)
    }

    /// Runs one collective on host arrays. The result has this `shape`, and the dtype of the first source.
    fn run(&self, collective: Collective, sources: &[&HostArray], shape: &[usize]) -> Result<HostArray> {
        Agenda::follow([&self.0].into_iter(), |agenda| {
            let mut result = HostArray::zeros(shape, sources[0].dtype())?;
            agenda.run_on_host(collective, (&self.0, "an exchange of parameters"), sources, &mut result)?;
            Ok(result)
        })
    }

    /// Gives every rank the first rank's array.
    pub(crate) fn broadcast(&self, array: &HostArray) -> Result<HostArray> {
        self.run(Collective::Broadcast(0), &[array], array.shape())
    }

    /// This rank's part of `array` along `axis`.
    pub(crate) fn part(&self, array: &HostArray, axis: usize) -> Result<HostArray> {
        Sharding::cut(array, axis, &self.0)
    }

    /// Gives every rank the array of which each rank has an equal `part` along `axis`.
    pub(crate) fn all_gather(&self, part: &HostArray, axis: usize) -> Result<HostArray> {
        let stacked = self.run(Collective::AllGather, &[part], &[&[self.size()], part.shape()].concat())?;
        let mut shape = part.shape().to_vec();
        shape[axis] *= self.size();
        let mut whole = HostArray::zeros(&shape, part.dtype())?;
        // In the memory of the whole array, the ranks' parts take turns in runs of this many bytes.
        let run_bytes = (part.shape()[axis..].iter().product::<usize>() * part.dtype().bytes()).max(1);
        for (rank, rank_part) in stacked.bytes().chunks(part.bytes().len().max(1)).enumerate() {
            let destinations = whole.bytes_mut().chunks_mut(run_bytes).skip(rank).step_by(self.size());
            for (destination, run) in destinations.zip(rank_part.chunks(run_bytes)) {
                destination.copy_from_slice(run);
            }
        }
        Ok(whole)
    }

    /// Gives the first rank every rank's array, and the other ranks an empty list. The arrays' sizes may differ.
    pub(crate) fn gather_on_first(&self, array: &HostArray) -> Result<Vec<HostArray>> {
        let shapes = self.gather_shapes(array.shape())?;
        let lengths: Vec<usize> = shapes.iter().map(|shape| shape.iter().product()).collect();
        let is_first = self.rank() == 0;

        // The gather is a swap in which every rank sends all of its elements to the first rank.
        let mut flat = HostArray::zeros(&[lengths[self.rank()]], array.dtype())?;
        flat.bytes_mut().copy_from_slice(array.bytes());
        let mut sent_counts = vec![0; self.size()];
        sent_counts[0] = lengths[self.rank()];
        let received_counts = if is_first { lengths } else { vec![0; self.size()] };
        let sources = [&flat, &i64_array(&sent_counts)?, &i64_array(&received_counts)?];
        let received = self.run(Collective::AllSwap, &sources, &[received_counts.iter().sum()])?;
        if !is_first {
            return Ok(Vec::new());
        }

        let mut arrays = Vec::new();
        let mut start = 0;
        for shape in &shapes {
            let mut rank_array = HostArray::zeros(shape, array.dtype())?;
            let end = start + rank_array.bytes().len();
            rank_array.bytes_mut().copy_from_slice(&received.bytes()[start..end]);
            arrays.push(rank_array);
            start = end;
        }
        Ok(arrays)
    }

    /// Gives every rank the `shape` of each rank. The shapes must have the same number of axes.
    fn gather_shapes(&self, shape: &[usize]) -> Result<Vec<Vec<usize>>> {
        // A leading 1 keeps the message from being empty when the shape is that of a scalar.
        let message = [&[1], shape].concat();
        let gathered = self.run(Collective::AllGather, &[&i64_array(&message)?], &[self.size(), message.len()])?;
        let mut shapes = Vec::new();
        for rank_message in gathered.to_vec::<i64>()?.chunks(message.len()) {
            shapes.push(rank_message[1..].iter().map(|&size| size as usize).collect());
        }
        Ok(shapes)
    }
}

fn i64_array(values: &[usize]) -> Result<HostArray> {
    HostArray::from_elements(&[values.len()], values.iter().map(|&value| value as i64))
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of the world's {:?}", self.rank(), self.0.ranks)
    }
}
