//! A thread's floating-point mode: how it rounds, and whether it flushes subnormals to zero.
//!
//! Any thread may run any task of a launch. A result has the same bits on every run only if all use the caller's mode.

use std::cell::Cell;

thread_local! {
    static FLUSHES_SUBNORMALS: Cell<bool> = const { Cell::new(false) };
}

/// Sets whether the CPU's kernels take subnormal floats as 0, in the calls that this thread makes from now on.
///
/// Some processors compute many times more slowly with such numbers. The thread's own arithmetic does not change.
pub fn set_flush_subnormals(flushes: bool) {
    FLUSHES_SUBNORMALS.set(flushes);
}

/// The control bits of MXCSR on x86-64, and FPCR on AArch64. On other architectures each thread keeps its own mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FloatMode(u64);

impl FloatMode {
    /// The mode of this thread.
    pub fn current() -> Self {
        Self(register::read() & register::CONTROL_BITS)
    }

    /// The mode for the kernels that this thread launches.
    pub fn of_kernels() -> Self {
        if FLUSHES_SUBNORMALS.get() { Self::current().flushing() } else { Self::current() }
    }

    /// This mode, with subnormal operands and results taken as 0.
    pub fn flushing(self) -> Self {
        Self(self.0 | register::FLUSHING_BITS)
    }

    /// Runs `work` in this mode, and then gives the thread its own mode back.
    ///
    /// # Safety
    /// Rust assumes the default mode, so `work` must leave all arithmetic on floats to foreign code. It must not unwind.
    pub unsafe fn during(self, work: impl FnOnce()) {
        let before = register::read();
        if before & register::CONTROL_BITS == self.0 {
            return work();
        }
        // SAFETY: the bits were read from the same register, and the caller keeps Rust's floats out of `work`.
        unsafe { register::write(self.0) };
        work();
        // SAFETY: this is what the thread had.
        unsafe { register::write(before) };
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// The low six bits only record which exceptions have happened.
    pub const CONTROL_BITS: u64 = !0x3f;
    /// One bit is for results, and one for operands.
    pub const FLUSHING_BITS: u64 = 1 << 15 | 1 << 6;

    pub fn read() -> u64 {
        let mut bits = 0_u32;
        // SAFETY: the instruction stores 32 bits at the address.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        u64::from(bits)
    }

    pub unsafe fn write(bits: u64) {
        let bits = bits as u32;
        // SAFETY: the instruction loads 32 bits from the address.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// Exceptions are recorded in another register.
    pub const CONTROL_BITS: u64 = !0;
    pub const FLUSHING_BITS: u64 = 1 << 24;

    pub fn read() -> u64 {
        let bits;
        // SAFETY: any program may read this register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub unsafe fn write(bits: u64) {
        // SAFETY: any program may write this register.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const CONTROL_BITS: u64 = 0;
    pub const FLUSHING_BITS: u64 = 0;

    pub fn read() -> u64 {
        0
    }

    pub unsafe fn write(_bits: u64) {}
}
