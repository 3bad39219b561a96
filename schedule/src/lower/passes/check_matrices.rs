//! The pass `check-matrices`: refuses a kernel with a matrix block that does not suit its instruction. It changes nothing.
//!
//! It follows `specialize`, which simplifies the offsets that strides and alignments are read from.

use tenweft_abi::{Error, Result, Target, list};

use crate::lower::ir::{Kernel, MatrixStep, Stmt};

pub(crate) fn run(kernel: &mut Kernel, _: &Target) -> Result<()> {
    for block in Stmt::blocks(&kernel.body) {
        if block.teamwork.matrix().is_some() && MatrixStep::of(block).is_none() {
            let names = list(block.code.reads().map(|load| &kernel.buffer(load.buffer).name.0));
            let message = format!(
                "tensorize: in the kernel of `{}`, the tiles for {names} do not suit tensor cores",
                kernel.name.0
            );
            return Err(
                Error::invalid(message).help("`Schedule::tensorize` lists the layouts; `storage_align` fixes one")
            );
        }
    }
    Ok(())
}
