//! Prints a GPU's blocks: the wide loads, then a loop that computes one lane at a time, then the wide stores.

use tenweft_schedule::ir::{Access, Block, Place, Teamwork};
use tenweft_te::ir::{Index, Kind, Var};

use crate::block::Held;
use crate::kernel::Printer;
use crate::syntax::Element;
use crate::types::Type;

/// The widest access. One of any width needs an address that is a multiple of it.
const WIDEST: usize = 16;

/// An access whose lanes lie side by side in memory.
struct Wide {
    own: Type,
    /// The offset of lane 0.
    start: Index,
    /// Unless these hold, no lane touches memory.
    uniform: Vec<Index>,
    /// Unless these hold too, some lanes do not, or the address is not aligned. The lanes then go one by one.
    whole: Vec<Index>,
}

impl Printer<'_> {
    pub fn block_by_lanes(&mut self, block: &Block) {
        if self.prefetch(block) {
            return;
        }
        let Some((lane, count)) = block.lanes else { return self.block(block, &[]) };
        let loads = block
            .code
            .nodes
            .iter()
            .filter_map(|node| if let Kind::Read(load) = &node.kind { Some(load) } else { None });
        let stores = block.stores.iter().filter(|_| block.teamwork == Teamwork::None);
        let (mut held, mut wide_stores, syntax) = (Vec::new(), Vec::new(), self.syntax);
        for (access, is_store) in loads.map(|load| (load, false)).chain(stores.map(|store| (store, true))) {
            let Some(wide) = self.wide(access, block.lanes) else { continue };
            let name = self.temporary();
            let variable = format!("{name}.lanes[{}]", self.var(lane));
            let all = syntax.load(&self.element(access.buffer, &wide.start, Some(count)));
            if is_store {
                self.line(&syntax.variable(wide.own, &name, None));
                wide_stores.push((access, wide, name, variable.clone()));
            } else if wide.uniform.is_empty() && wide.whole.is_empty() {
                self.define(wide.own, &name, &all);
            } else {
                self.line(&syntax.variable(wide.own, &name, None));
                let one = |element: &Element<'_>| format!("{variable} = {};", syntax.load(element));
                self.either(&wide, format!("{name} = {all};"), access, (lane, count), one);
            }
            held.push(Held { access: access.clone(), is_store, variable });
        }
        self.for_loop(lane, &0.into(), &count.into(), |printer| {
            printer.block(&Block { lanes: None, ..block.clone() }, &held)
        });
        for (access, wide, name, variable) in wide_stores {
            let at_once = syntax.store(&self.element(access.buffer, &wide.start, Some(count)), &name);
            self.either(&wide, at_once, access, (lane, count), |element| syntax.store(element, &variable));
        }
    }

    /// Prints the access `at_once` where that is allowed, and else `one` for each lane.
    fn either(
        &mut self,
        wide: &Wide,
        at_once: String,
        access: &Access,
        (lane, count): (Var, usize),
        one: impl Fn(&Element<'_>) -> String,
    ) {
        self.line(&self.guarded(&[&wide.uniform[..], &wide.whole].concat(), at_once));
        if !wide.whole.is_empty() {
            self.braces("else", |printer| {
                printer.for_loop(lane, &0.into(), &count.into(), |printer| {
                    let statement = one(&printer.element(access.buffer, access.offset(), None));
                    printer.line(&printer.guarded(&access.checks, statement));
                });
            });
        }
    }

    /// `None` for registers, and for lanes that are apart or never aligned. A scalar is one lane.
    fn wide(&self, access: &Access, lanes: Option<(Var, usize)>) -> Option<Wide> {
        let buffer = &self.kernel.buffers[access.buffer.0];
        let own = Type::stored(buffer.dtype, lanes.map(|(_, count)| count));
        let Some((lane, count)) = lanes else {
            return Some(Wide {
                own,
                start: access.offset().clone(),
                uniform: access.checks.clone(),
                whole: Vec::new(),
            });
        };
        let (start, facts) = (access.offset().with(lane, 0), self.facts.within(lane, &count.into()));
        let misalignment = facts.simplify(&start.floor_mod(own.bytes().min(WIDEST) / buffer.dtype.bytes()));
        let is_scattered = matches!(buffer.place, Place::Stack { .. }) || buffer.swizzled && own.bytes() > WIDEST;
        if is_scattered || !access.offset().stride(lane)?.is(1) || misalignment.as_constant().is_some_and(|it| it != 0)
        {
            return None;
        }
        let (mut uniform, mut whole) = (Vec::new(), Vec::from_iter((!misalignment.is(0)).then(|| -misalignment)));
        for check in access.checks.iter().flat_map(Index::conjuncts) {
            let last = if check.stride(lane)?.as_constant()? < 0 { count - 1 } else { 0 };
            // A tail that falls between two vectors takes all lanes or none.
            let is_uniform = !facts.simplify(&check.floor_div(count)).uses(lane);
            if is_uniform { &mut uniform } else { &mut whole }.push(check.with(lane, last));
        }
        Some(Wide { own, start, uniform, whole })
    }

    /// Prints a plain copy from an argument to a prefetched buffer as one that does not block, if it can be.
    fn prefetch(&mut self, block: &Block) -> bool {
        let ([node], [store]) = (&block.code.nodes[..], &block.stores[..]) else { return false };
        let (Kind::Read(load), buffers) = (&node.kind, &self.kernel.buffers) else { return false };
        let is_prefetch =
            buffers[store.buffer.0].prefetched && matches!(buffers[load.buffer.0].place, Place::Argument { .. });
        let pair = (is_prefetch && self.support.target.has_asynchronous_copies())
            .then(|| self.wide(load, block.lanes).zip(self.wide(store, block.lanes)));
        let Some((from, to)) = pair.flatten().filter(|(from, _)| [4, 8, WIDEST].contains(&from.own.bytes())) else {
            return false;
        };
        let copy = |printer: &Self, [to, from]: [&Index; 2], own: Type, checks: &[Index]| {
            let [to, from] =
                [(store, to), (load, from)].map(|(it, at)| printer.syntax.load(&printer.element(it.buffer, at, None)));
            let is_inside = if checks.is_empty() { "true".to_owned() } else { printer.conditions(checks) };
            format!("copy_ahead<{}>(&{to}, &{from}, {is_inside});", own.bytes())
        };
        let whole = [&to.uniform[..], &to.whole, &from.whole].concat();
        self.line(&self.guarded(&whole, copy(self, [&to.start, &from.start], from.own, &from.uniform)));
        if let Some((lane, count)) = block.lanes.filter(|_| whole.len() > to.uniform.len()) {
            self.braces("else", |printer| {
                printer.for_loop(lane, &0.into(), &count.into(), |printer| {
                    if from.own.element().bytes() < 4 {
                        return printer.block(&Block { lanes: None, ..block.clone() }, &[]);
                    }
                    let one = copy(printer, [store.offset(), load.offset()], from.own.element(), &load.checks);
                    printer.line(&printer.guarded(&store.checks, one));
                });
            });
        }
        true
    }
}
