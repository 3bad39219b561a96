//! Prints the tensorized loops of a CPU's kernel, as a call of a routine in `support/tiles.h` or `support/amx.h`.

use tenweft_abi::list;
use tenweft_schedule::ir::{TileProduct, WordMatrix};

use super::Printer;
use crate::types::Type;

pub(super) fn print(printer: &mut Printer<'_>, product: &TileProduct) {
    let target = printer.support.target;
    let manner = if target.has_tile_dot(product.dot) { "tiles" } else { "vectors" };
    let sum_dtype = product.dot.sum_dtype();
    let vector = Type::stored(sum_dtype, Some(target.vector_bytes() / sum_dtype.bytes()));
    let matrices = list(product.matrices.iter().map(|matrix| argument(printer, matrix)));
    let extents = list(product.extents.iter().map(|extent| printer.indices.print(extent)));
    printer.line(&format!("by_{manner}_{}_{vector}({matrices}, {extents});", product.dot.name()));
}

fn argument(printer: &Printer<'_>, matrix: &WordMatrix) -> String {
    let stride = &matrix.stride * printer.kernel.buffer(matrix.buffer).dtype.bytes();
    let [start, stride] = [&matrix.start, &stride].map(|index| printer.indices.print(index));
    format!("(Matrix){{(char *)&{}[{start}], {stride}}}", printer.buffers[matrix.buffer.0])
}
