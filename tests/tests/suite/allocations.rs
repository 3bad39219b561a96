//! Counts the allocations of calls that promise to make none.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tenweft::prelude::*;
use tenweft_tests::{cpu, in_own_process};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// The system's allocator. It counts for each thread, since other tests run meanwhile.
struct Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, address: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.realloc(address, layout, new_size) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Other tests would take this one's temporary memory, which all modules share.
#[test]
fn appending_to_a_cache_allocates_nothing() -> Result<()> {
    in_own_process("allocations::appending_to_a_cache_allocates_nothing", &[], append_rows)
}

fn append_rows() -> Result<()> {
    let graph = Program::parse(crate::state::DECODER)?.graph()?;
    let module = compile(graph.inputs(), graph.outputs(), &cpu())?;
    let row = cpu().zeros((1, 4), DType::F32)?;
    let mut outputs = [cpu().zeros(4, DType::F32)?, cpu().zeros((4096, 4), DType::F32)?];
    // The first call has the most rows to sum, and so makes all the temporary memory that later calls need.
    module.run_in_place([&NdArray::size(4095)?, &row], &mut outputs)?;
    let before = ALLOCATIONS.get();
    assert!(before > 0, "the allocator does not count");
    for n in 0..4096 {
        module.run_in_place([&NdArray::size(n)?, &row], &mut outputs)?;
    }
    assert_eq!(ALLOCATIONS.get(), before);
    Ok(())
}
