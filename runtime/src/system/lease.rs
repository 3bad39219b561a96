//! Learns that a program wants to write to a file, before it can.
//!
//! While a process has a read lease on a file, Linux makes whoever opens the file for writing wait, for up to 45 seconds
//! by default. Only the file's owner gets a lease, and only on a local file system.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The `libc` crate lacks this command. Its number is the same on every architecture that kernels are made for.
const F_SETSIG: c_int = 10;

fn control(file: &File, command: c_int, argument: c_int) -> io::Result<c_int> {
    // SAFETY: the file is open, and each command here takes an integer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        answer => Ok(answer),
    }
}

/// Takes a lease on a file that is open for reading. It lasts until [`end`], or until the file is closed.
pub(crate) fn take(file: &File) -> io::Result<()> {
    // A waiting writer is announced by a signal. `SIGURG` does nothing by default, and the last line turns it off.
    control(file, F_SETSIG, libc::SIGURG)?;
    control(file, libc::F_SETLEASE, libc::F_RDLCK)?;
    control(file, libc::F_SETOWN, 0).map(drop)
}

pub(crate) fn has_waiting_writer(file: &File) -> bool {
    control(file, libc::F_GETLEASE, 0).is_ok_and(|lease| lease == libc::F_UNLCK)
}

/// Lets writers go on.
pub(crate) fn end(file: &File) -> io::Result<()> {
    control(file, libc::F_SETLEASE, libc::F_UNLCK).map(drop)
}
