//! The passes that tune a specialized kernel for a CPU and its C compiler. None changes what the kernel computes.

pub(crate) mod carry;
pub(crate) mod rare;
pub(crate) mod read_ahead;
pub(crate) mod registers;
pub(crate) mod transposes;
