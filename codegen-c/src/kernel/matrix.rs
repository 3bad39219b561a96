//! Prints matrix instructions, by filling in the templates of their rows in the target's table.
//!
//! [`MatrixTemplate`](tenweft_abi::MatrixTemplate) lists the placeholders.

use tenweft_abi::DType;
use tenweft_schedule::ir::{BufferId, MatrixStep, Operation, Stmt, Tile};
use tenweft_te::ir::Index;

use super::Printer;

/// A placeholder's name, and the text that takes its place.
type Placeholder = (&'static str, String);

/// Prints matrix blocks that follow each other, in a scope of their own.
pub(super) fn print(printer: &mut Printer<'_>, run: &[Stmt]) {
    let steps: Vec<MatrixStep> = Stmt::blocks(run).into_iter().filter_map(MatrixStep::of).collect();
    printer.braces("", |printer| {
        let mut matrix_printer = MatrixPrinter { out: printer, loaded: Vec::new(), follows_product: false };
        for step in &steps {
            matrix_printer.step(step);
        }
    });
}

struct MatrixPrinter<'a, 'b> {
    out: &'a mut Printer<'b>,
    /// The operands that are in registers so far, each with its side. A team's fragments use each operand several times.
    loaded: Vec<(&'static str, &'a Tile)>,
    follows_product: bool,
}

impl<'a> MatrixPrinter<'a, '_> {
    fn step(&mut self, step: &'a MatrixStep) {
        let instruction = step.instruction;
        let mut placeholders =
            vec![("fragment", self.address(step.buffer, &step.start)), ("length", step.length.to_string())];
        let template = match &step.operation {
            Operation::Clear => instruction.template.clear,
            Operation::Store(tile) => {
                placeholders.extend(self.tile_placeholders(tile, instruction.result.dtype));
                instruction.template.store
            }
            Operation::Multiply { left, right } => {
                if !self.follows_product
                    && let Some(begin) = instruction.template.begin
                {
                    self.out.line(begin);
                }
                placeholders.extend([
                    ("left", self.operand(step, "a", left, instruction.left.dtype)),
                    ("right", self.operand(step, "b", right, instruction.right.dtype)),
                    ("left_order", order(left)),
                    ("right_order", order(right)),
                    ("left_transposed", u8::from(!left.is_row_major).to_string()),
                    ("right_transposed", u8::from(right.is_row_major).to_string()),
                    ("dtype", instruction.left.dtype.to_string()),
                    ("columns", step.columns.to_string()),
                ]);
                instruction.template.multiply
            }
        };
        self.out.line(&fill(template, &placeholders));
        self.follows_product = matches!(step.operation, Operation::Multiply { .. });
    }

    /// Returns the expression for an operand. If the instruction needs the operand in registers, its first use loads it.
    fn operand(&mut self, step: &MatrixStep, side: &'static str, tile: &'a Tile, dtype: DType) -> String {
        let template = &step.instruction.template;
        let earlier = self.loaded.iter().position(|&operand| operand == (side, tile));
        let number = earlier.unwrap_or(self.loaded.len());
        let mut placeholders = vec![("side", side.to_owned()), ("registers", format!("{side}{number}"))];
        placeholders.extend(self.tile_placeholders(tile, dtype));
        if let Some(load) = template.load
            && earlier.is_none()
        {
            self.out.line(&fill(load, &placeholders));
            self.loaded.push((side, tile));
        }
        fill(template.operand, &placeholders)
    }

    fn tile_placeholders(&self, tile: &Tile, dtype: DType) -> [Placeholder; 4] {
        [
            ("address", self.address(tile.buffer, &tile.start)),
            ("stride", tile.stride.to_string()),
            ("order", order(tile)),
            ("dtype", dtype.to_string()),
        ]
    }

    fn address(&self, buffer: BufferId, offset: &Index) -> String {
        format!("&{}[{}]", self.out.buffers[buffer.0], self.out.indices.print(offset))
    }
}

fn order(tile: &Tile) -> String {
    if tile.is_row_major { "row" } else { "col" }.to_owned()
}

fn fill(template: &str, placeholders: &[Placeholder]) -> String {
    let mut text = template.to_owned();
    for (name, value) in placeholders {
        text = text.replace(&format!("{{{name}}}"), value);
    }
    debug_assert!(!text.contains('{'), "`{text}` has a placeholder that is not known in its place");
    text
}
