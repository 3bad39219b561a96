//! The ranks that take part in a collective.

use std::fmt;

use tenweft_abi::plan::{Collective, Members};
use tenweft_abi::{HostArray, Result, ensure};
use tenweft_runtime::collective::{self, Agenda};
use tenweft_te::collective::Party;

/// Some ranks, this one among them. They are numbered from 0 within the group.
#[derive(Clone, PartialEq, Eq)]
pub struct Group(pub(crate) Members);

impl Group {
    /// The ranks that `mpiexec` started, or this process alone.
    ///
    /// The first call starts MPI, unless the program has, and waits for all ranks, so make it before anything that may fail. MPI is ended when the process exits.
    pub fn world() -> Result<Self> {
        collective::world().map(Self)
    }

    /// The group of these `ranks` of this one, in this order. `None` if this rank is not among them.
    ///
    /// All ranks of this group must call it. They may give different lists, to make several groups at once, if each rank in a list gives that list.
    pub fn subgroup(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Option<Self>> {
        let (ranks, mut is_listed): (Vec<usize>, _) = (ranks.into_iter().collect(), vec![false; self.size()]);
        let valid = ranks.iter().try_for_each(|&rank| {
            ensure!(rank < self.size(), "subgroup: a group of {} has no rank {rank}", self.size());
            ensure!(!std::mem::replace(&mut is_listed[rank], true), "subgroup: rank {rank} is listed twice");
            Ok(())
        });
        self.agree("subgroup", valid)?;
        Ok(collective::subgroup(&self.0, &ranks)?.map(Self))
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.0.position
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.count()
    }

    /// Waits until all ranks have called it.
    pub fn barrier(&self) -> Result<()> {
        self.agree("barrier", Ok(()))
    }

    /// `outcome` if all ranks have succeeded in doing `what`, and else an error on all.
    pub(crate) fn agree<T>(&self, what: &str, outcome: Result<T>) -> Result<T> {
        collective::agree(&self.0, what, outcome)
    }

    pub(super) fn party(&self) -> Party {
        Party::from(&self.0)
    }

    fn run(&self, collective: Collective, sources: &[&HostArray], shape: &[usize]) -> Result<HostArray> {
        Agenda::follow([&self.0].into_iter(), |agenda| {
            let mut result = HostArray::zeros(shape, sources[0].dtype())?;
            agenda
                .run_on_host(collective, (&self.0, "an exchange of parameters"), sources, &mut result)
                .map(|()| result)
        })
    }

    /// The first rank's array.
    pub(crate) fn broadcast(&self, array: &HostArray) -> Result<HostArray> {
        self.run(Collective::Broadcast(0), &[array], array.shape())
    }

    /// On the first rank, every rank's array, which may differ in their sizes. On the others, nothing.
    pub(crate) fn collect(&self, array: &HostArray) -> Result<Vec<HostArray>> {
        let numbers =
            |values: Vec<usize>| HostArray::from_elements(&[values.len()], values.into_iter().map(|it| it as i64));
        // A first size of 1 keeps the shape of a scalar from being empty.
        let (own, is_first) = (numbers([&[1], array.shape()].concat())?, self.rank() == 0);
        let shapes = self.run(Collective::AllGather, &[&own], &[self.size(), own.shape()[0]])?.to_vec::<i64>()?;
        let shapes: Vec<Vec<usize>> =
            shapes.chunks(own.shape()[0]).map(|it| it[1..].iter().map(|&size| size as usize).collect()).collect();
        let lengths: Vec<usize> = shapes.iter().map(|shape| shape.iter().product()).collect();

        let (mut flat, mut sent) = (HostArray::zeros(&[lengths[self.rank()]], array.dtype())?, vec![0; self.size()]);
        flat.bytes_mut().copy_from_slice(array.bytes());
        sent[0] = lengths[self.rank()];
        let received: Vec<usize> = lengths.iter().map(|&length| if is_first { length } else { 0 }).collect();
        let total = received.iter().sum();
        let all = self.run(Collective::AllSwap, &[&flat, &numbers(sent)?, &numbers(received)?], &[total])?;
        let mut rest = all.bytes();
        let part = |shape: &Vec<usize>| {
            let mut part = HostArray::zeros(shape, array.dtype())?;
            let bytes;
            (bytes, rest) = rest.split_at(part.bytes().len());
            part.bytes_mut().copy_from_slice(bytes);
            Ok(part)
        };
        shapes.iter().filter(|_| is_first).map(part).collect()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of the world's {:?}", self.rank(), self.0.ranks)
    }
}
