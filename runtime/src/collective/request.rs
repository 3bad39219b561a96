//! One collective with its arrays: what is checked before the ranks meet, and how it then runs.

use std::{fmt, ptr, slice};

use tenweft_abi::plan::{Collective, Exchange, Formula, Members};
use tenweft_abi::{DType, HostArray, Result, ensure};

use crate::device::Location;
use crate::ranks::{self, Operand, Transfer, agree};

/// A collective that has not been checked yet. It prints as what must be the same on all ranks.
pub(crate) struct Request<'a> {
    collective: Collective,
    members: &'a Members,
    /// What the user asked for.
    purpose: String,
    dtype: DType,
    /// Where all operands are.
    location: Location,
    source: Operand,
    result: Operand,
    /// Set for [`Collective::AllSwap`].
    row_counts: Option<RowCounts>,
}

/// Two `i64` arrays with an element for each rank.
struct RowCounts {
    sent: Operand,
    received: Operand,
}

impl<'a> Request<'a> {
    /// A plan's exchange, given the address of each of its arguments.
    pub fn of_exchange(exchange: &'a Exchange, location: Location, sizes: &[i64], addresses: &[usize]) -> Result<Self> {
        let counts_at = |address| Operand { address, shape: vec![exchange.members.count()] };
        let row_counts = match *addresses {
            [_, sent, received, _] => Some(RowCounts { sent: counts_at(sent), received: counts_at(received) }),
            _ => None,
        };
        Ok(Self {
            collective: exchange.collective,
            members: &exchange.members,
            purpose: exchange.purpose.map(|size| size.evaluate(sizes).unwrap_or(-1)).to_string(),
            dtype: exchange.dtype,
            location,
            source: Operand { address: addresses[0], shape: evaluate_shape(&exchange.source_shape, sizes)? },
            result: Operand {
                address: addresses[addresses.len() - 1],
                shape: evaluate_shape(&exchange.result_shape, sizes)?,
            },
            row_counts,
        })
    }

    /// The request holds the arrays' addresses, so it must not outlive them.
    pub(super) fn of_host_arrays(
        collective: Collective,
        members: &'a Members,
        purpose: &str,
        sources: &[&HostArray],
        result: &mut HostArray,
    ) -> Self {
        let operand = |array: &HostArray| Operand {
            address: array.bytes().as_ptr().expose_provenance(),
            shape: array.shape().to_vec(),
        };
        let row_counts = match *sources {
            [_, sent, received] => Some(RowCounts { sent: operand(sent), received: operand(received) }),
            _ => None,
        };
        let result_address = result.bytes_mut().as_mut_ptr().expose_provenance();
        Self {
            collective,
            members,
            purpose: purpose.to_owned(),
            dtype: result.dtype(),
            location: Location::Host,
            source: operand(sources[0]),
            result: Operand { address: result_address, shape: result.shape().to_vec() },
            row_counts,
        }
    }

    /// Makes every check that involves this rank alone.
    ///
    /// # Safety
    /// The operands must be at their location, with their shapes.
    pub(super) unsafe fn check(&self) -> Result<Transfer<'_>> {
        let Self { collective, members, dtype, ref source, ref result, .. } = *self;
        let longest = source.length().max(result.length());
        ensure!(i32::try_from(longest).is_ok(), "{}: MPI moves fewer than 2^31 elements at once", self.purpose);
        if let Some(interconnect) = self.location.interconnect() {
            interconnect.check(members)?;
        }
        let equal_parts = |array: &Operand| vec![array.length() / members.count(); members.count()];
        let mut sent = equal_parts(source);
        let mut received = equal_parts(result);
        if let Some(row_counts) = &self.row_counts {
            // SAFETY: the caller's promise.
            unsafe {
                sent = self.counted_parts(source, &row_counts.sent, "sends")?;
                received = self.counted_parts(result, &row_counts.received, "is sent")?;
            }
        }
        Ok(Transfer { collective, members, dtype, source, result, sent, received })
    }

    /// The number of elements in each rank's part of `array`, from the number of rows in each.
    ///
    /// # Safety
    /// As for [`Self::check`].
    unsafe fn counted_parts(&self, array: &Operand, row_counts: &Operand, verb: &str) -> Result<Vec<usize>> {
        // SAFETY: the caller's promise.
        let rows = unsafe { self.download(row_counts, DType::I64) }?.to_vec::<i64>()?;
        ensure!(
            rows.iter().all(|&count| count >= 0),
            "all_swap: this rank {verb} {rows:?} rows, and a count cannot be negative"
        );
        let total: i128 = rows.iter().map(|&count| i128::from(count)).sum();
        let room = array.shape[0];
        ensure!(total <= room as i128, "all_swap: this rank {verb} {rows:?} rows, and the array has only {room}");
        let row_length: usize = array.shape[1..].iter().product();
        Ok(rows.iter().map(|&count| count as usize * row_length).collect())
    }

    /// Runs the transfer that [`Self::check`] gave.
    ///
    /// # Safety
    /// As for [`Self::check`]. Nothing else may use the result, and all ranks must be running the same transfer.
    pub(super) unsafe fn run(&self, transfer: &Transfer<'_>) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            if self.location == Location::Host {
                self.run_in_place(transfer);
                return Ok(());
            }
            if let Some(interconnect) = self.location.interconnect()
                && interconnect.try_run(transfer)?
            {
                return Ok(());
            }
            self.run_through_host(transfer)
        }
    }

    /// # Safety
    /// As for [`Self::run`], with the operands on the host.
    unsafe fn run_in_place(&self, transfer: &Transfer<'_>) {
        let source_bytes = self.source.length() * self.dtype.bytes();
        let result_bytes = self.result.length() * self.dtype.bytes();
        // SAFETY: the caller's promise.
        unsafe {
            let source = slice::from_raw_parts(ptr::with_exposed_provenance(self.source.address), source_bytes);
            let result = slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.result.address), result_bytes);
            ranks::run_on_host(transfer, source, result);
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn run_through_host(&self, transfer: &Transfer<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let source = unsafe { self.download(&self.source, self.dtype) };
        let staged = source.and_then(|source| Ok((source, HostArray::zeros(&self.result.shape, self.dtype)?)));
        // A rank may lack the memory for these copies, and the others must then not wait for it.
        let (source, mut result) = agree(self.members, "a copy to the host", staged)?;
        ranks::run_on_host(transfer, source.bytes(), result.bytes_mut());
        // SAFETY: the caller's promise.
        unsafe { self.location.write(self.result.address, result.bytes()) }
    }

    /// # Safety
    /// As for [`Self::check`].
    unsafe fn download(&self, operand: &Operand, dtype: DType) -> Result<HostArray> {
        let mut copy = HostArray::zeros(&operand.shape, dtype)?;
        // SAFETY: the caller's promise.
        unsafe { self.location.read(operand.address, copy.bytes_mut()) }?;
        Ok(copy)
    }
}

fn evaluate_shape(shape: &[Formula], sizes: &[i64]) -> Result<Vec<usize>> {
    shape.iter().map(|size| size.count(sizes)).collect()
}

/// The purpose, and on a second line this step of the purpose.
impl fmt::Display for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = &self.source.shape;
        writeln!(f, "{}", self.purpose)?;
        match self.collective {
            // Ranks may have different numbers of rows.
            Collective::AllSwap => write!(f, "all_swap of rows of {}{:?}", self.dtype, &shape[1..])?,
            other => write!(f, "{other} of {}{shape:?}", self.dtype)?,
        }
        // Each of these places runs a collective in another way, so ranks cannot mix them.
        match (self.location, self.location.interconnect()) {
            (Location::Host, _) => Ok(()),
            (_, Some(interconnect)) => write!(f, " on {}", interconnect.kind()),
            (_, None) => f.write_str(" on a GPU"),
        }
    }
}
