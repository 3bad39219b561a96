//! Prints statements.

use tenweft_abi::{DType, list};
use tenweft_schedule::ir::{
    Access, Allocate, BufferId, Fence, For, If, LoopKind, Place, Stmt, TileProduct, Transpose, VectorArray,
};

use super::{Printer, block, lanes, matrix, tiles};
use crate::types::Type;

pub(super) fn print_body(printer: &mut Printer<'_>, body: &[Stmt]) {
    for run in body.chunk_by(|a, b| (is_matrix(a) && is_matrix(b)) || (is_straight_line(a) && is_straight_line(b))) {
        if is_matrix(&run[0]) {
            matrix::print(printer, run);
            continue;
        }
        name_vectors(printer, run);
        for stmt in run {
            print_stmt(printer, stmt, body.len() == 1);
        }
    }
}

fn is_matrix(stmt: &Stmt) -> bool {
    stmt.as_block().is_some_and(|block| block.teamwork.matrix().is_some())
}

fn is_straight_line(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::Block(_) | Stmt::Fence(_) | Stmt::Declare(_) | Stmt::Transpose(_)) && !is_matrix(stmt)
}

/// Numbers the vectors that straight-line code declares ahead of its other temporaries, so that those of a transpose are neighbours.
fn name_vectors(printer: &mut Printer<'_>, run: &[Stmt]) {
    let mut vectors = Vec::new();
    for stmt in run {
        if let Stmt::Declare(BufferId(vector)) = stmt {
            vectors.push(*vector);
        }
    }
    vectors.sort_unstable();
    for vector in vectors {
        printer.buffers[vector] = printer.temporary();
    }
}

/// `is_alone` says that the statement is all there is between two braces.
fn print_stmt(printer: &mut Printer<'_>, stmt: &Stmt, is_alone: bool) {
    let is_gpu = printer.support.dialect.gpu.is_some();
    match stmt {
        Stmt::For(For { var, start, end, kind: LoopKind::Registers(_), body, .. }) => {
            printer.line("#pragma unroll");
            printer.unrolled.push(*var);
            printer.for_loop(*var, start, end, |printer| print_body(printer, body));
            printer.unrolled.pop();
        }
        Stmt::For(For { var, start, end, body, .. }) => {
            printer.for_loop(*var, start, end, |printer| print_body(printer, body))
        }
        Stmt::If(If { condition, then, otherwise, .. }) => {
            printer
                .braces(&format!("if ({})", printer.indices.condition(condition)), |printer| print_body(printer, then));
            if !otherwise.is_empty() {
                printer.braces("else", |printer| print_body(printer, otherwise));
            }
        }
        Stmt::Allocate(allocate) if is_alone => print_scope(printer, allocate),
        Stmt::Allocate(allocate) => printer.braces("", |printer| print_scope(printer, allocate)),
        Stmt::Block(block) if is_gpu => lanes::print(printer, block),
        Stmt::Block(block) => match TileProduct::of(block) {
            Some(product) => tiles::print(printer, &product),
            None => block::print(printer, block, &[]),
        },
        Stmt::Define { var, from, is_usually_zero } => {
            let mut value = printer.syntax.load(&printer.element(*from, &0.into(), None));
            if *is_usually_zero && !is_gpu {
                value = format!("__builtin_expect({value}, 0)");
            }
            printer.define_var(*var, DType::I64, &value);
        }
        Stmt::Sync(sync) => {
            let gpu = printer.gpu();
            if let Some(line) = (gpu.sync)(gpu, *sync, printer.kernel) {
                printer.line(&line);
            }
        }
        Stmt::Call(call) => {
            let address = |access: &Access| {
                format!("&{}[{}]", printer.buffers[access.buffer.0], printer.indices.print(access.offset()))
            };
            let numbers = call.numbers.iter().map(|number| printer.indices.print(number));
            printer.line(&format!("{}({});", call.routine, list(call.accesses().map(address).chain(numbers))));
        }
        Stmt::Fetch { buffer, offset } => {
            printer.line(&format!("fetch({}, {});", printer.buffers[buffer.0], printer.indices.print(offset)));
        }
        Stmt::Fence(Fence::KeepOrder) => printer.line("KEEP_ORDER;"),
        Stmt::Fence(Fence::ForgetLoads) => printer.line("FORGET_LOADS;"),
        Stmt::Declare(vector) => {
            printer.line(&format!("{} {};", vector_type(printer, *vector), printer.buffers[vector.0]))
        }
        Stmt::Transpose(transpose) => print_transpose(printer, transpose),
    }
}

fn print_scope(printer: &mut Printer<'_>, allocate: &Allocate) {
    for &id in &allocate.buffers {
        let vectors = allocate.in_registers.iter().find(|array| array.buffer == id);
        printer.in_registers[id.0] = vectors.is_some();
        if let Some(declaration) = declaration(printer, id, vectors) {
            printer.line(&declaration);
        }
    }
    print_body(printer, &allocate.body);
}

fn declaration(printer: &Printer<'_>, id: BufferId, vectors: Option<&VectorArray>) -> Option<String> {
    let buffer = printer.kernel.buffer(id);
    let name = &printer.buffers[id.0];
    if let Some(array) = vectors {
        return Some(format!("{} {name}[{}];", Type::stored(buffer.dtype, Some(array.lanes)), array.length));
    }
    if let Place::Scratch { offset } = &buffer.place {
        let element = Type::stored(buffer.dtype, None);
        return Some(format!("{element} *{name} = ({element} *)(scratch + {});", printer.indices.print(offset)));
    }
    printer.syntax.allocate(buffer, name)
}

fn vector_type(printer: &Printer<'_>, vector: BufferId) -> Type {
    let buffer = printer.kernel.buffer(vector);
    let Place::Vector { lanes } = buffer.place else { unreachable!("only vectors are declared and transposed") };
    Type::stored(buffer.dtype, Some(lanes))
}

/// Prints a call of a routine in `support/shuffles.h`.
fn print_transpose(printer: &mut Printer<'_>, transpose: &Transpose) {
    let Transpose { is_store, buffer, start, stride, mask, columns, is_rare } = transpose;
    let routine = match (is_store, is_rare) {
        (false, _) => "load_columns",
        (true, false) => "store_columns",
        (true, true) => "store_columns_rarely",
    };
    let ty = vector_type(printer, columns[0]);
    debug_assert!(printer.support.has(routine, ty), "the pass `transposes` needs `{routine}` for {ty}");
    let rows = list([start, stride, &mask.first, &mask.end].map(|index| printer.indices.print(index)));
    let reference = if *is_store { "" } else { "&" };
    let vectors = list(columns.map(|vector| format!("{reference}{}", printer.buffers[vector.0])));
    printer.line(&format!("{routine}_{ty}({}, {rows}, {vectors});", printer.buffers[buffer.0]));
}
