//! The memory of calls' temporary arrays. All modules on a device share it, since only a running call needs any.
//!
//! The memory is kept between calls, because fresh pages cost more than most kernels. An allocation is freed with the
//! module that last had to enlarge it.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

use tenweft_abi::{DType, Result};

use crate::array::NdArray;
use crate::device::Location;
use crate::os;

/// The scratch that no call is using. The most recently used comes last, since it is the likeliest to be in a cache.
static IDLE: Mutex<Vec<Scratch>> = Mutex::new(Vec::new());

fn idle() -> MutexGuard<'static, Vec<Scratch>> {
    os::lock(&IDLE)
}

/// Makes `fork` hold the lock, so that a child never inherits it from a thread that the child does not have.
fn lock_across_forks() {
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, Vec<Scratch>>>> = const { Cell::new(None) });
    extern "C" fn lock() {
        HELD.set(Some(idle()));
    }
    extern "C" fn unlock() {
        HELD.set(None);
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handlers are plain functions, and touch only this lock.
        unsafe { os::around_fork(Some(lock), Some(unlock), Some(unlock)) };
    });
}

/// A module's claim on the allocations that it had to make.
///
/// `drop` releases the `Arc` first, so that its own sweep sees those allocations as unclaimed.
pub(super) struct Claim(Option<Arc<()>>);

/// The memory of one call.
pub(super) struct Scratch {
    location: Location,
    allocations: Vec<Option<Allocation>>,
}

struct Allocation {
    memory: NdArray,
    address: usize,
    claim: Weak<()>,
}

impl Scratch {
    /// Scratch for one call. [`Self::give_back`] keeps it for the next.
    pub fn take(location: Location) -> Self {
        let mut idle = idle();
        match idle.iter().rposition(|scratch| scratch.location == location) {
            Some(position) => idle.remove(position),
            None => Self { location, allocations: Vec::new() },
        }
    }

    pub fn give_back(mut self) {
        let mut idle = idle();
        let unclaimed = self.take_unclaimed();
        idle.push(self);
        // Freeing can be slow, so other calls do not wait for it.
        drop(idle);
        drop(unclaimed);
    }

    /// Makes room for slots of these sizes, and adds their `addresses`. `segment` is the number of the call's segment.
    ///
    /// The last slot is the tasks' scratch, whose address the caller must take off again before the next segment.
    pub fn place(&mut self, segment: usize, slots: &[usize], claim: &Claim, addresses: &mut Vec<usize>) -> Result<()> {
        if self.location == Location::Host {
            // On the host a segment's slots share one allocation. Lowering has rounded each slot up, so all stay aligned.
            let total = slots.iter().copied().fold(0, usize::saturating_add);
            let mut next = self.allocation(segment, total, claim)?;
            for bytes in slots {
                addresses.push(next);
                next += bytes;
            }
        } else {
            // Most GPUs' drivers hand out whole buffers, and no addresses within them.
            for (number, &bytes) in (addresses.len() + segment..).zip(slots) {
                addresses.push(self.allocation(number, bytes, claim)?);
            }
        }
        Ok(())
    }

    /// The address of an allocation, which is replaced if it has fewer than `bytes`.
    fn allocation(&mut self, number: usize, bytes: usize, claim: &Claim) -> Result<usize> {
        if self.allocations.len() <= number {
            self.allocations.resize_with(number + 1, || None);
        }
        if let Some(allocation) = &self.allocations[number]
            && allocation.memory.shape()[0] >= bytes
        {
            return Ok(allocation.address);
        }
        // The old allocation is freed first, so that both never take memory at once.
        self.allocations[number] = None;
        let mut memory = NdArray::for_output(&[bytes], DType::U8, self.location)
            .map_err(|error| error.context("temporary arrays"))?;
        let address = memory.address_to_fill()?;
        let claim = claim.0.as_ref().map_or_else(Weak::new, Arc::downgrade);
        self.allocations[number] = Some(Allocation { memory, address, claim });
        Ok(address)
    }

    /// Removes the allocations whose modules are gone.
    fn take_unclaimed(&mut self) -> Vec<Allocation> {
        let mut unclaimed = Vec::new();
        for place in &mut self.allocations {
            if let Some(allocation) = place.take_if(|allocation| allocation.claim.strong_count() == 0) {
                unclaimed.push(allocation);
            }
        }
        unclaimed
    }
}

impl Claim {
    pub fn new() -> Self {
        lock_across_forks();
        Self(Some(Arc::new(())))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0 = None;
        let mut idle = idle();
        let unclaimed: Vec<Allocation> = idle.iter_mut().flat_map(Scratch::take_unclaimed).collect();
        idle.retain(|scratch| scratch.allocations.iter().any(Option::is_some));
        // Freeing can be slow, so calls do not wait for it.
        drop(idle);
        drop(unclaimed);
    }
}
