//! The cores that tenweft's threads may use. `export/src/support/cores.h` finds them in the same way.
//!
//! A new thread inherits the cores of the thread that starts it. But if OpenMP is told to bind its threads, it narrows
//! the program's first thread to one of its *places*. Together its places are the cores that the program was given, by
//! `taskset` for example, so those are used instead.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::path::Path;
use std::{env, fs};

use libloading::Library;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// OpenMP binds no thread unless one of these is set. Without them OpenMP is not asked, since asking may start it.
const BINDING_VARIABLES: [&str; 4] = ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
/// How the files of GNU's, LLVM's and Intel's OpenMP start. Python's wheels add a hash to the name.
const OPENMP_LIBRARIES: [&str; 3] = ["libgomp", "libomp", "libiomp"];

/// Runs `work` as if OpenMP had not bound the calling thread. Threads and processes that it starts keep those cores.
pub(crate) fn on_all_cores<T>(work: impl FnOnce() -> T) -> T {
    if BINDING_VARIABLES.iter().all(|name| env::var_os(name).is_none()) {
        return work();
    }
    let Ok(bound) = sched_getaffinity(None) else { return work() };
    let mut all = bound;
    for file in openmp_files() {
        for place in places_around(&file, &bound).unwrap_or_default() {
            for core in place {
                all.set(core);
            }
        }
    }
    // If the system refuses, the thread keeps the cores that it has.
    let _ = sched_setaffinity(None, &all);
    let result = work();
    let _ = sched_setaffinity(None, &bound);
    result
}

/// The OpenMP libraries in this process. Python loads each package's own copy privately, so a symbol would not find them.
fn openmp_files() -> BTreeSet<String> {
    let mappings = fs::read("/proc/self/maps").unwrap_or_default();
    let mut files = BTreeSet::new();
    for line in String::from_utf8_lossy(&mappings).lines() {
        let Some(start) = line.find('/') else { continue };
        let file = &line[start..];
        let name = Path::new(file).file_name().unwrap_or_default().to_string_lossy();
        if OPENMP_LIBRARIES.iter().any(|library| name.starts_with(library)) {
            files.insert(file.to_owned());
        }
    }
    files
}

/// The cores of each place of the OpenMP library in `file`, if that library has bound the calling thread to `bound`.
fn places_around(file: &str, bound: &CpuSet) -> Option<Vec<Vec<usize>>> {
    // SAFETY: the library is loaded already, and these are the signatures of OpenMP 4.5. Each list of cores has room
    // for as many as the library has said.
    unsafe {
        let loaded = libloading::os::unix::Library::open(Some(file), libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        let library = Library::from(loaded);
        let count_places = library.get::<extern "C" fn() -> c_int>("omp_get_num_places").ok()?;
        let count_cores = library.get::<extern "C" fn(c_int) -> c_int>("omp_get_place_num_procs").ok()?;
        let list_cores = library.get::<unsafe extern "C" fn(c_int, *mut c_int)>("omp_get_place_proc_ids").ok()?;
        let in_parallel = library.get::<extern "C" fn() -> c_int>("omp_in_parallel").ok()?;
        let mut places: Vec<Vec<usize>> = Vec::new();
        for place in 0..count_places() {
            let mut cores = vec![0; count_cores(place).max(0) as usize];
            list_cores(place, cores.as_mut_ptr());
            places.push(cores.into_iter().map(|core| core as usize).filter(|&core| core < CpuSet::MAX_CPU).collect());
        }
        // Outside a parallel region OpenMP binds only to its first place. Any other narrowing is the program's own.
        let is_openmps_doing = in_parallel() != 0 || is_exactly(bound, places.first()?);
        if is_openmps_doing { Some(places) } else { None }
    }
}

fn is_exactly(set: &CpuSet, cores: &[usize]) -> bool {
    set.count() as usize == cores.len() && cores.iter().all(|&core| set.is_set(core))
}
