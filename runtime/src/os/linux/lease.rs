//! Learns that a program wants to write to a file, before it can.
//!
//! While a process has a read lease on a file, Linux makes whoever opens the file for writing wait, for up to 45 seconds
//! by default. Only the file's owner gets a lease, and only on a local file system.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::os::mapping::Mapping;

/// The `libc` crate lacks this command. Its number is the same on every architecture that kernels are made for.
const F_SETSIG: c_int = 10;

fn control(file: &File, command: c_int, argument: c_int) -> io::Result<c_int> {
    // SAFETY: the file is open, and each command here takes an integer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        answer => Ok(answer),
    }
}

/// Takes a lease on a file that is open for reading. It lasts until [`yield_to_writer`] ends it, or until the file is closed.
pub(crate) fn take(file: &File) -> io::Result<()> {
    // A waiting writer is announced by a signal. `SIGURG` does nothing by default, and the last line turns it off.
    control(file, F_SETSIG, libc::SIGURG)?;
    control(file, libc::F_SETLEASE, libc::F_RDLCK)?;
    control(file, libc::F_SETOWN, 0).map(drop)
}

/// If a writer is waiting, moves the mapping off its file and lets the writer go on. Says whether the lease has ended.
pub(crate) fn yield_to_writer(mapping: &Mapping) -> bool {
    let file = &mapping.file;
    let has_waiting_writer = control(file, libc::F_GETLEASE, 0).is_ok_and(|lease| lease == libc::F_UNLCK);
    has_waiting_writer && detach(mapping).is_ok() && control(file, libc::F_SETLEASE, libc::F_UNLCK).is_ok()
}

/// Puts a copy of the file in the file's place, at the same address. Later writes to the file change nothing there.
fn detach(mapping: &Mapping) -> io::Result<()> {
    let bytes = mapping.bytes();
    let mut copy = File::from(memfd_create("tenweft-arrays", MemfdFlags::CLOEXEC)?);
    copy.write_all(bytes)?;
    let address = bytes.as_ptr().cast_mut().cast();
    // SAFETY: the range belongs to this mapping, and it holds the same bytes afterwards.
    unsafe { mmap(address, bytes.len(), ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, &copy, 0)? };
    Ok(())
}
