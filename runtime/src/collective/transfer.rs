//! One collective with its arrays: what is checked and copied before the ranks meet, and after.

use std::fmt;

use tenweft_abi::plan::{Collective, Exchange, Members};
use tenweft_abi::{DType, HostArray, Result, ensure};

use crate::Location;
use crate::kernels::count;

/// An array at the transfer's location.
pub(crate) struct Operand {
    pub address: usize,
    pub shape: Vec<usize>,
}

pub(crate) struct Transfer<'a> {
    pub collective: Collective,
    pub members: &'a Members,
    /// What the user asked for.
    pub purpose: String,
    pub dtype: DType,
    pub location: Location,
    /// The array, and any counts.
    pub sources: Vec<Operand>,
    pub result: Operand,
}

/// A transfer that can no longer fail for a fault of this rank's program.
pub(super) struct Ready<'a> {
    pub transfer: &'a Transfer<'a>,
    /// For the collectives from all to all: the elements that go to each rank, and those that come from each.
    pub counts: [Vec<usize>; 2],
}

impl Operand {
    pub fn length(&self) -> usize {
        self.shape.iter().product()
    }
}

impl<'a> Transfer<'a> {
    /// A plan's step, given the address of each argument.
    pub fn of(
        exchange: &'a Exchange,
        location: Location,
        sizes: &[i64],
        addresses: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let Exchange { collective, ref members, dtype, ref arguments, .. } = *exchange;
        let [source, result] = [&exchange.source_shape, &exchange.result_shape]
            .map(|shape| shape.iter().map(|size| count(size, sizes)).collect::<Result<_>>());
        let counts = std::iter::repeat_n(vec![members.count()], arguments.len() - 2);
        let shapes = [source?].into_iter().chain(counts).chain([result?]);
        let mut sources: Vec<Operand> =
            addresses.zip(shapes).map(|(address, shape)| Operand { address, shape }).collect();
        let result = sources.remove(arguments.len() - 1);
        let purpose = exchange.purpose.map(|size| size.evaluate(sizes).unwrap_or(-1)).to_string();
        Ok(Self { collective, members, purpose, dtype, location, sources, result })
    }

    /// # Safety
    /// The operands must be at their location, with their shapes.
    pub(super) unsafe fn prepare(&self) -> Result<Ready<'_>> {
        let (ranks, arrays) = (self.members.count(), [&self.sources[0], &self.result]);
        let longest = arrays.map(Operand::length).into_iter().fold(0, usize::max);
        ensure!(i32::try_from(longest).is_ok(), "{}: MPI moves fewer than 2^31 elements at once", self.purpose);
        #[cfg(feature = "mpi")]
        self.location.cuda().map_or(Ok(()), |gpu| super::nccl::check(self.members, gpu))?;
        let mut counts = arrays.map(|array| vec![array.length() / ranks; ranks]);
        for (side, rows) in self.sources[1..].iter().enumerate() {
            // SAFETY: the caller's promise.
            let rows = unsafe { self.on_host(rows, DType::I64) }?.to_vec::<i64>()?;
            let (room, verb) = (arrays[side].shape[0], ["sends", "is sent"][side]);
            let total: i128 = rows.iter().map(|&count| i128::from(count)).sum();
            ensure!(
                rows.iter().all(|&count| count >= 0),
                "all_swap: this rank {verb} {rows:?} rows, and a count cannot be negative"
            );
            ensure!(total <= room as i128, "all_swap: this rank {verb} {rows:?} rows, and the array has only {room}");
            let width: usize = arrays[side].shape[1..].iter().product();
            counts[side] = rows.iter().map(|&count| count as usize * width).collect();
        }
        Ok(Ready { transfer: self, counts })
    }

    /// # Safety
    /// As for [`Self::prepare`].
    unsafe fn on_host(&self, operand: &Operand, dtype: DType) -> Result<HostArray> {
        let mut copy = HostArray::zeros(&operand.shape, dtype)?;
        // SAFETY: the caller's promise.
        unsafe { self.location.read(operand.address, copy.bytes_mut()) }.map(|()| copy)
    }
}

impl Ready<'_> {
    /// # Safety
    /// As for [`Transfer::prepare`]. Nothing else may use the result, and all ranks must be running the same.
    pub unsafe fn run(&self) -> Result<()> {
        let own @ Transfer { location, dtype, sources, result, .. } = self.transfer;
        let bytes = |array: &Operand| array.length() * dtype.bytes();
        // SAFETY: here and below, the caller's promises.
        unsafe {
            if *location == Location::Host {
                let source = std::ptr::with_exposed_provenance(sources[0].address);
                let target = std::ptr::with_exposed_provenance_mut(result.address);
                let source = std::slice::from_raw_parts(source, bytes(&sources[0]));
                self.on_host(source, std::slice::from_raw_parts_mut(target, bytes(result)));
                return Ok(());
            }
            #[cfg(feature = "mpi")]
            if let Some(outcome) = location.cuda().and_then(|gpu| super::nccl::run(self, gpu)) {
                return outcome;
            }
            let staged = own
                .on_host(&sources[0], *dtype)
                .and_then(|source| Ok((source, HostArray::zeros(&result.shape, *dtype)?)));
            let (source, mut target) = super::agree(own.members, "a copy to the host", staged)?;
            self.on_host(source.bytes(), target.bytes_mut());
            location.write(result.address, target.bytes())
        }
    }

    fn on_host(&self, source: &[u8], result: &mut [u8]) {
        let Transfer { collective, members, dtype, .. } = self.transfer;
        let received = self.counts[1].iter().sum::<usize>() * dtype.bytes();
        if *collective == Collective::AllSwap {
            result[received..].fill(0);
        }
        if members.count() == 1 {
            result[..received].copy_from_slice(&source[..received]);
        }
        #[cfg(feature = "mpi")]
        if members.count() > 1 {
            super::job::transfer(self, source, result);
        }
    }
}

/// What must be the same on all ranks: the purpose, and on a second line this step of it.
impl fmt::Display for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = &self.sources[0].shape;
        writeln!(f, "{}", self.purpose)?;
        match self.collective {
            Collective::AllSwap => write!(f, "all_swap of rows of {}{:?}", self.dtype, &shape[1..])?,
            other => write!(f, "{other} of {}{shape:?}", self.dtype)?,
        }
        f.write_str(match self.location {
            Location::Host => "",
            _ if self.location.cuda().is_some() => " on cuda",
            _ => " on a GPU",
        })
    }
}
