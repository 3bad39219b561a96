//! Prints a GPU's blocks. A GPU computes with scalars, and its vectors only move data. So a vector block is its wide loads,
//! then a loop that computes one lane at a time, then its wide stores:
//!
//! ```text
//! y[4 * i + lane] = neg(x[4 * i + lane])      const f32x4 t1 = *(const f32x4 *)&x_[i_ * 4];
//!   for lane in 4 lanes                       f32x4 t2 = {{0}};
//!                                             for (i32 lane_ = 0; lane_ < 4; lane_++) { t2.lanes[lane_] = (-t1.lanes[lane_]); }
//!                                             *(f32x4 *)&y_[i_ * 4] = t2;
//! ```

use tenweft_schedule::ir::{Access, Axis, Block, BufferId, Place, Teamwork};
use tenweft_te::ir::{Index, Kind};

use super::Printer;
use super::block::{self, Held};
use crate::syntax::Element;
use crate::types::Type;

/// The widest access. An access of any width needs an address that is a multiple of that width.
const WIDEST_BYTES: usize = 16;
/// The sizes that a copy which does not block can have.
const ASYNCHRONOUS_COPY_BYTES: [usize; 3] = [4, 8, WIDEST_BYTES];

/// An access whose lanes lie side by side in memory.
struct Wide<'a> {
    access: &'a Access,
    ty: Type,
    /// The offset of lane 0.
    start: Index,
    /// Unless these conditions hold, no lane touches memory.
    uniform: Vec<Index>,
    /// Unless these hold too, only some lanes touch memory, or the address is not aligned. The lanes then go one by one.
    whole: Vec<Index>,
}

pub(super) fn print(printer: &mut Printer<'_>, block: &Block) {
    if let Some(copy) = AsynchronousCopy::of(printer, block) {
        return copy.print(printer);
    }
    let Some(lanes) = block.lanes else { return block::print(printer, block, &[]) };

    let mut held = Vec::new();
    for load in block.direct_loads() {
        if let Some(wide) = Wide::of(printer, load, block.lanes) {
            let vector = printer.temporary();
            wide.load(printer, &vector, lanes);
            held.push(Held { access: load.clone(), is_store: false, variable: lane_of(printer, &vector, lanes) });
        }
    }
    let mut wide_stores = Vec::new();
    for store in &block.stores {
        if block.teamwork == Teamwork::None
            && let Some(wide) = Wide::of(printer, store, block.lanes)
        {
            let vector = printer.temporary();
            printer.line(&printer.syntax.variable(wide.ty, &vector, None));
            held.push(Held { access: store.clone(), is_store: true, variable: lane_of(printer, &vector, lanes) });
            wide_stores.push((wide, vector));
        }
    }

    for_each_lane(printer, lanes, |printer| print_one_lane(printer, block, &held));
    for (wide, vector) in wide_stores {
        wide.store(printer, &vector, lanes);
    }
}

fn lane_of(printer: &Printer<'_>, vector: &str, lanes: Axis) -> String {
    format!("{vector}.lanes[{}]", printer.indices.var(lanes.var))
}

fn for_each_lane(printer: &mut Printer<'_>, lanes: Axis, inside: impl FnOnce(&mut Printer<'_>)) {
    printer.for_loop(lanes.var, &0.into(), &lanes.count.into(), inside);
}

fn print_one_lane(printer: &mut Printer<'_>, block: &Block, held: &[Held]) {
    block::print(printer, &Block { lanes: None, ..block.clone() }, held);
}

impl<'a> Wide<'a> {
    /// Returns `None` for registers, and for lanes that lie apart or are never aligned. A scalar is one lane.
    fn of(printer: &Printer<'_>, access: &'a Access, lanes: Option<Axis>) -> Option<Self> {
        let buffer = printer.kernel.buffer(access.buffer);
        let ty = Type::stored(buffer.dtype, lanes.map(|lanes| lanes.count));
        let Some(Axis { var: lane, count }) = lanes else {
            return Some(Self {
                access,
                ty,
                start: access.offset().clone(),
                uniform: access.checks.clone(),
                whole: Vec::new(),
            });
        };
        // A swizzle keeps together only pieces of the widest access.
        let is_scattered =
            matches!(buffer.place, Place::Stack { .. }) || (buffer.swizzled && ty.bytes() > WIDEST_BYTES);
        if is_scattered || !access.offset().stride(lane)?.is(1) {
            return None;
        }

        let mut wide =
            Self { access, ty, start: access.offset().with(lane, 0), uniform: Vec::new(), whole: Vec::new() };
        let facts = printer.indices.facts.within(lane, &count.into());
        let misalignment = facts.simplify(&wide.start.floor_mod(ty.bytes().min(WIDEST_BYTES) / buffer.dtype.bytes()));
        match misalignment.as_constant() {
            Some(0) => {}
            Some(_) => return None,
            None => wide.whole.push(-misalignment),
        }
        for check in access.checks.iter().flat_map(Index::conjuncts) {
            let strictest_lane = if check.stride(lane)?.as_constant()? < 0 { count - 1 } else { 0 };
            // A tail that falls between two vectors takes all lanes or none.
            if facts.simplify(&check.floor_div(count)).uses(lane) {
                wide.whole.push(check.with(lane, strictest_lane));
            } else {
                wide.uniform.push(check.with(lane, strictest_lane));
            }
        }
        Some(wide)
    }

    fn all_lanes<'p>(&self, printer: &'p Printer<'_>) -> Element<'p> {
        printer.element(self.access.buffer, &self.start, self.ty.lanes)
    }

    /// Declares `vector`, and loads it. Lanes that touch no memory are 0.
    fn load(&self, printer: &mut Printer<'_>, vector: &str, lanes: Axis) {
        let syntax = printer.syntax;
        let value = syntax.load(&self.all_lanes(printer));
        if self.uniform.is_empty() && self.whole.is_empty() {
            return printer.define(self.ty, vector, &value);
        }
        printer.line(&syntax.variable(self.ty, vector, None));
        let lane = lane_of(printer, vector, lanes);
        let one_lane = |element: &Element<'_>| format!("{lane} = {};", syntax.load(element));
        self.at_once_or_by_lane(printer, lanes, format!("{vector} = {value};"), &one_lane);
    }

    fn store(&self, printer: &mut Printer<'_>, vector: &str, lanes: Axis) {
        let syntax = printer.syntax;
        let at_once = syntax.store(&self.all_lanes(printer), vector);
        let lane = lane_of(printer, vector, lanes);
        self.at_once_or_by_lane(printer, lanes, at_once, &|element| syntax.store(element, &lane));
    }

    /// Prints the statement `at_once` for where it is allowed, and for elsewhere the statement that `one_lane` makes.
    fn at_once_or_by_lane(
        &self,
        printer: &mut Printer<'_>,
        lanes: Axis,
        at_once: String,
        one_lane: &dyn Fn(&Element<'_>) -> String,
    ) {
        printer.guarded_line(&[&self.uniform[..], &self.whole].concat(), at_once);
        if self.whole.is_empty() {
            return;
        }
        printer.braces("else", |printer| {
            for_each_lane(printer, lanes, |printer| {
                let statement = one_lane(&printer.element(self.access.buffer, self.access.offset(), None));
                printer.guarded_line(&self.access.checks, statement);
            });
        });
    }
}

/// A block that only copies from an argument to a prefetched buffer, and so need not wait for the data.
struct AsynchronousCopy<'a> {
    block: &'a Block,
    from: Wide<'a>,
    to: Wide<'a>,
}

impl<'a> AsynchronousCopy<'a> {
    fn of(printer: &Printer<'_>, block: &'a Block) -> Option<Self> {
        let ([node], [store]) = (&block.code.nodes[..], &block.stores[..]) else { return None };
        let Kind::Read(load) = &node.kind else { return None };
        let is_prefetch =
            printer.kernel.buffer(store.buffer).prefetched && printer.kernel.buffer(load.buffer).is_argument();
        if !is_prefetch || !printer.support.target.has_asynchronous_copies() {
            return None;
        }
        let from = Wide::of(printer, load, block.lanes)?;
        let to = Wide::of(printer, store, block.lanes)?;
        ASYNCHRONOUS_COPY_BYTES.contains(&from.ty.bytes()).then_some(Self { block, from, to })
    }

    fn print(&self, printer: &mut Printer<'_>) {
        let Self { block, from, to } = self;
        let at_once = self.call(printer, &to.start, &from.start, from.ty, &from.uniform);
        printer.guarded_line(&[&to.uniform[..], &to.whole, &from.whole].concat(), at_once);

        let Some(lanes) = block.lanes else { return };
        if !to.whole.is_empty() || !from.whole.is_empty() {
            printer.braces("else", |printer| for_each_lane(printer, lanes, |printer| self.print_one_lane(printer)));
        }
    }

    fn print_one_lane(&self, printer: &mut Printer<'_>) {
        let Self { block, from, to } = self;
        let element = from.ty.element();
        if ASYNCHRONOUS_COPY_BYTES.contains(&element.bytes()) {
            let call = self.call(printer, to.access.offset(), from.access.offset(), element, &from.access.checks);
            printer.guarded_line(&to.access.checks, call);
        } else {
            print_one_lane(printer, block, &[]);
        }
    }

    /// The statement that copies one `ty` between two offsets. Where one of the `checks` fails, it stores zeros.
    fn call(&self, printer: &Printer<'_>, to: &Index, from: &Index, ty: Type, checks: &[Index]) -> String {
        let to = address(printer, self.to.access.buffer, to);
        let from = address(printer, self.from.access.buffer, from);
        let is_inside = if checks.is_empty() { "true".to_owned() } else { printer.indices.conditions(checks) };
        format!("copy_ahead<{}>({to}, {from}, {is_inside});", ty.bytes())
    }
}

/// The address of an element. What unrolled loops add comes last, so that all of their iterations share one register for the rest.
fn address(printer: &Printer<'_>, buffer: BufferId, offset: &Index) -> String {
    let mut steps = Index::default();
    for &var in printer.unrolled.iter().filter(|_| !printer.kernel.buffer(buffer).swizzled) {
        if let Some(stride) = offset.stride(var) {
            steps = steps + stride * var;
        }
    }
    let first = printer.syntax.load(&printer.element(buffer, &(offset - &steps), None));
    if steps.is(0) { format!("&{first}") } else { format!("&{first} + ({})", printer.indices.print(&steps)) }
}
