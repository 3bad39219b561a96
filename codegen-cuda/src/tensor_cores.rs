//! Prints matrix instructions as calls of the routines in `support/tensor_cores.h`.

use tenweft_codegen_c::Address;
use tenweft_schedule::ir::{MatrixStep, Operation, Tile};

pub(crate) fn print(steps: &[MatrixStep], address: &Address<'_>) -> Vec<String> {
    let is_asynchronous = |step: &MatrixStep| step.is_warpgroup && matches!(step.operation, Operation::Multiply(..));
    let (mut lines, mut loaded) = (Vec::new(), Vec::<(&str, &Tile)>::new());
    let start = |tile: &Tile| address(tile.buffer, &tile.start);
    let layout = |tile: &Tile| if tile.is_row_major { "row" } else { "col" };
    for (number, step) in steps.iter().enumerate() {
        let (fragment, length) = (address(step.buffer, &step.start), step.length);
        if is_asynchronous(step) && !steps[..number].last().is_some_and(is_asynchronous) {
            lines.push("begin_products();".to_owned());
        }
        let line = match &step.operation {
            Operation::Clear => format!("clear_f32x{length}({fragment});"),
            Operation::Store(to) if step.is_warpgroup => {
                format!("store_wgmma_f32x{length}({}, {}, {fragment});", start(to), to.stride)
            }
            Operation::Store(to) => format!("store_wmma({}, {}, {}, {fragment});", layout(to), start(to), to.stride),
            Operation::Multiply([left, right], dtype) if step.is_warpgroup => {
                let [a, b] = [left, right].map(|tile| format!("describe({}, {})", start(tile), tile.stride));
                // An operand counts as transposed unless its depth is contiguous.
                let transposes = format!("{}, {}", u8::from(!left.is_row_major), u8::from(right.is_row_major));
                format!(
                    "wgmma_f32x{length}(m64n{}k16.f32.{dtype}.{dtype}, {transposes}, ({fragment}), {a}, {b});",
                    2 * length
                )
            }
            Operation::Multiply([left, right], dtype) => {
                // A warp's tile of fragments uses each operand several times.
                let [a, b] = [("a", left), ("b", right)].map(|operand @ (side, tile)| {
                    let position = loaded.iter().position(|other| *other == operand).unwrap_or_else(|| {
                        let name = format!("{side}{}", loaded.len());
                        lines.push(format!(
                            "load_wmma_{dtype}({side}, {}, {name}, {}, {});",
                            layout(tile),
                            start(tile),
                            tile.stride
                        ));
                        loaded.push(operand);
                        loaded.len() - 1
                    });
                    format!("{side}{position}")
                });
                format!("wmma_{dtype}({}, {}, ({fragment}), {a}, {b});", layout(left), layout(right))
            }
        };
        lines.push(line);
    }
    lines
}
