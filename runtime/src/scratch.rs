//! The memory of calls' temporary arrays. All modules on a device share it, since only a running call needs any.
//!
//! It is kept between calls, because fresh pages cost more than most kernels. A block is freed with the module that
//! made it as large as it is.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tenweft_abi::{DType, Result};

use crate::{Location, NdArray};

/// The scratch that no call is using. The last was used last, so it is the likeliest to be in a cache.
static IDLE: Mutex<Vec<Scratch>> = Mutex::new(Vec::new());

fn idle() -> MutexGuard<'static, Vec<Scratch>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A module's claim on the blocks that it had to allocate.
pub(crate) struct Claim(Option<Arc<()>>);

/// The memory of one call.
pub(crate) struct Scratch {
    location: Location,
    blocks: Vec<Option<Block>>,
}

struct Block {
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
            None => Self { location, blocks: Vec::new() },
        }
    }

    pub fn give_back(mut self) {
        let mut idle = idle();
        self.free_unclaimed();
        idle.push(self);
    }

    /// Makes room for slots of these sizes, and gives their `addresses`.
    pub fn lay_out(&mut self, slots: &[usize], claim: &Claim, addresses: &mut Vec<usize>) -> Result<()> {
        addresses.clear();
        if self.location == Location::Host {
            let total = slots.iter().copied().fold(0, usize::saturating_add);
            let mut next = self.block(0, total, claim)?;
            for bytes in slots {
                addresses.push(next);
                next += bytes;
            }
        } else {
            // Most GPUs' drivers hand out whole buffers, and no addresses within them.
            for (number, &bytes) in slots.iter().enumerate() {
                addresses.push(self.block(number, bytes, claim)?);
            }
        }
        Ok(())
    }

    /// The address of a block, which is replaced if it has fewer than `bytes`.
    fn block(&mut self, number: usize, bytes: usize, claim: &Claim) -> Result<usize> {
        if self.blocks.len() <= number {
            self.blocks.resize_with(number + 1, || None);
        }
        if let Some(block) = &self.blocks[number]
            && block.memory.shape()[0] >= bytes
        {
            return Ok(block.address);
        }
        self.blocks[number] = None;
        let mut memory = NdArray::for_output(&[bytes], DType::U8, self.location)
            .map_err(|error| error.context("temporary arrays"))?;
        let address = memory.address_to_fill()?;
        let claim = claim.0.as_ref().map_or_else(Weak::new, Arc::downgrade);
        self.blocks[number] = Some(Block { memory, address, claim });
        Ok(address)
    }

    fn free_unclaimed(&mut self) {
        for block in &mut self.blocks {
            block.take_if(|block| block.claim.strong_count() == 0);
        }
    }
}

impl Claim {
    pub fn new() -> Self {
        Self(Some(Arc::new(())))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0 = None;
        let mut idle = idle();
        idle.iter_mut().for_each(Scratch::free_unclaimed);
        idle.retain(|scratch| scratch.blocks.iter().any(Option::is_some));
    }
}
