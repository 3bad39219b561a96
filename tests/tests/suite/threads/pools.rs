//! Tests what decides the threads of modules that run in this process.

use rustix::thread::{CpuSet, sched_setaffinity};
use tenweft::prelude::*;
use tenweft_runtime::thread_count;
use tenweft_tests::in_own_process;

use super::{allowed_cores, several_threads};

/// An empty RAYON_NUM_THREADS counts as none.
const BOUND_BY_OPENMP: [(&str, &str); 2] = [("OMP_PROC_BIND", "close"), ("RAYON_NUM_THREADS", "")];

/// Loads libgomp privately, as Python would. The library binds the calling thread to one core.
fn load_libgomp() {
    // SAFETY: the name ends in a 0, and the library is gcc's.
    assert!(!unsafe { libc::dlopen(c"libgomp.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) }.is_null());
    assert_eq!(allowed_cores().len(), 1);
}

fn pin_to(core: usize) {
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set).unwrap();
}

#[test]
fn openmps_binding_takes_no_threads_or_cores() -> Result<()> {
    let Some(threads) = several_threads("OpenMP's binding") else { return Ok(()) };
    in_own_process("threads::pools::openmps_binding_takes_no_threads_or_cores", &BOUND_BY_OPENMP, || {
        let cores = allowed_cores();
        load_libgomp();
        assert_eq!(thread_count(), threads);
        assert_eq!(rayon::broadcast(|_| allowed_cores()), vec![cores.clone(); threads]);
        assert_eq!(allowed_cores(), cores[..1]);
        Ok(())
    })
}

#[test]
fn cores_that_were_taken_before_openmp_loaded_stay_taken() -> Result<()> {
    let Some(_) = several_threads("taskset and OpenMP") else { return Ok(()) };
    in_own_process("threads::pools::cores_that_were_taken_before_openmp_loaded_stay_taken", &BOUND_BY_OPENMP, || {
        pin_to(allowed_cores()[0]);
        load_libgomp();
        assert_eq!(thread_count(), 1);
        Ok(())
    })
}

#[test]
fn cores_that_were_taken_after_openmp_loaded_stay_taken() -> Result<()> {
    let Some(_) = several_threads("pinning and OpenMP") else { return Ok(()) };
    in_own_process("threads::pools::cores_that_were_taken_after_openmp_loaded_stay_taken", &BOUND_BY_OPENMP, || {
        let cores = allowed_cores();
        load_libgomp();
        pin_to(cores[1]);
        assert_eq!(thread_count(), 1);
        Ok(())
    })
}

#[test]
fn a_global_pool_that_the_program_made_decides_the_count() -> Result<()> {
    let name = "threads::pools::a_global_pool_that_the_program_made_decides_the_count";
    in_own_process(name, &[("RAYON_NUM_THREADS", "3")], || {
        rayon::ThreadPoolBuilder::new().num_threads(5).build_global().unwrap();
        assert_eq!(thread_count(), 5);
        Ok(())
    })
}
