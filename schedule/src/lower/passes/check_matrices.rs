//! The pass `check-matrices`: refuses a kernel with a matrix block that does not suit its instruction. It changes nothing.
//!
//! It follows `specialize`, which simplifies the offsets that strides and alignments are read from.

use tenweft_abi::{Error, Result, Target, list};

use crate::lower::ir::{Kernel, MatrixStep, Stmt, Teamwork, TileProduct};

pub(crate) fn run(kernel: &mut Kernel, _: &Target) -> Result<()> {
    for block in Stmt::blocks(&kernel.body) {
        let instructions = match block.teamwork {
            Teamwork::Matrix(_) if MatrixStep::of(block).is_none() => "tensor cores",
            Teamwork::Tile(_) if TileProduct::of(block).is_none() => "a CPU's instructions",
            _ => continue,
        };
        let names = list(block.code.reads().map(|load| &kernel.buffer(load.buffer).name.0));
        let message = format!(
            "tensorize: in the kernel of `{}`, the tiles for {names} do not suit {instructions}",
            kernel.name.0
        );
        return Err(Error::invalid(message).help("`Schedule::tensorize` lists the layouts; `storage_align` fixes one"));
    }
    Ok(())
}
