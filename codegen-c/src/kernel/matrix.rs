//! Prints matrix instructions, by filling in the templates of their rows in the target's table.
//!
//! [`MatrixTemplate`](tenweft_abi::MatrixTemplate) lists the placeholders.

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
        // An asynchronous product may only read registers that were written before its run of products began.
        for step in &steps {
            if let Operation::Multiply { left, holds_left: true, .. } = &step.operation {
                matrix_printer.held_operand(step, left);
            }
        }
        for step in &steps {
            matrix_printer.step(step);
        }
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Left,
    Right,
}

impl Side {
    /// Whether an operand's contiguous dimension is its side, and not the depth.
    fn is_transposed(self, tile: &Tile) -> bool {
        tile.is_row_major == (self == Self::Right)
    }
}

struct MatrixPrinter<'a, 'b> {
    out: &'a mut Printer<'b>,
    /// The operands that are in registers so far, each with its side. A team's fragments use each operand several times.
    loaded: Vec<(Side, &'a Tile)>,
    follows_product: bool,
}

impl<'a> MatrixPrinter<'a, '_> {
    fn step(&mut self, step: &'a MatrixStep) {
        let instruction = step.instruction;
        let mut placeholders = vec![
            ("fragment", self.address(step.buffer, &step.start)),
            ("length", step.length.to_string()),
            ("dtype", instruction.result.dtype.to_string()),
        ];
        let template = match &step.operation {
            Operation::Clear => instruction.template.clear,
            Operation::Settle => instruction.template.settle,
            Operation::Store(tile) => {
                placeholders.extend(self.tile_placeholders(tile, !tile.is_row_major));
                instruction.template.store
            }
            Operation::Multiply { left, holds_left, right } => {
                if !self.follows_product
                    && let Some(begin) = instruction.template.begin
                {
                    self.out.line(begin);
                }
                let left_operand =
                    if *holds_left { self.held_operand(step, left) } else { self.operand(step, Side::Left, left) };
                placeholders.extend([
                    ("left", left_operand),
                    ("right", self.operand(step, Side::Right, right)),
                    ("left_transposed", flag(Side::Left.is_transposed(left))),
                    ("right_transposed", flag(Side::Right.is_transposed(right))),
                    ("columns", step.columns.to_string()),
                    ("depth", instruction.depth.step.to_string()),
                    ("types", instruction.types.to_owned()),
                ]);
                if *holds_left { instruction.template.multiply_held } else { instruction.template.multiply }
            }
        };
        self.out.line(&fill(template, &placeholders));
        self.follows_product = matches!(step.operation, Operation::Multiply { .. });
    }

    /// Returns the expression for an operand in memory.
    fn operand(&mut self, step: &MatrixStep, side: Side, tile: &'a Tile) -> String {
        let template = &step.instruction.template;
        fill(template.operand, &self.load(step, side, tile, template.load))
    }

    /// Returns the expression for a left operand that is a fragment.
    fn held_operand(&mut self, step: &MatrixStep, tile: &'a Tile) -> String {
        fill("{registers}.lanes", &self.load(step, Side::Left, tile, Some(step.instruction.template.load_held)))
    }

    /// Prints the statement that `template` has, if this is the operand's first use. Returns the operand's placeholders.
    fn load(&mut self, step: &MatrixStep, side: Side, tile: &'a Tile, template: Option<&str>) -> Vec<Placeholder> {
        let (letter, operand) = match side {
            Side::Left => ('a', step.instruction.left),
            Side::Right => ('b', step.instruction.right),
        };
        let earlier = self.loaded.iter().position(|&operand| operand == (side, tile));
        let number = earlier.unwrap_or(self.loaded.len());
        let mut placeholders = vec![
            ("is_right", flag(side == Side::Right)),
            ("registers", format!("{letter}{number}")),
            ("dtype", operand.dtype.to_string()),
        ];
        placeholders.extend(self.tile_placeholders(tile, side.is_transposed(tile)));
        if let Some(template) = template
            && earlier.is_none()
        {
            self.out.line(&fill(template, &placeholders));
            self.loaded.push((side, tile));
        }
        placeholders
    }

    fn tile_placeholders(&self, tile: &Tile, is_transposed: bool) -> [Placeholder; 3] {
        [
            ("address", self.address(tile.buffer, &tile.start)),
            ("stride", tile.stride.to_string()),
            ("transposed", flag(is_transposed)),
        ]
    }

    fn address(&self, buffer: BufferId, offset: &Index) -> String {
        format!("&{}[{}]", self.out.buffers[buffer.0], self.out.indices.print(offset))
    }
}

fn flag(holds: bool) -> String {
    u8::from(holds).to_string()
}

fn fill(template: &str, placeholders: &[Placeholder]) -> String {
    let mut text = template.to_owned();
    for (name, value) in placeholders {
        text = text.replace(&format!("{{{name}}}"), value);
    }
    debug_assert!(!text.contains('{'), "`{text}` has a placeholder that is not known in its place");
    text
}
