//! Prints straight-line code, as scalars or as a CPU's vectors.
//!
//! Values nest into expressions, and one that is long or has several uses gets a name. In a vector block, a value that is the
//! same in every lane stays a scalar. What has no vector form is computed in a loop over the lanes.
//!
//! ```text
//! %0: f32 = x[i + lane]                                   const f32x8 t1 = load_f32x8(x_, i_);
//! y[i + lane] = mul(mul(%0, %0), s[0])  in 8 lanes        store_f32x8(y_, i_, ((t1 * t1) * splat_f32x8(s_[0])));
//! ```

use tenweft_abi::{DType, list};
use tenweft_schedule::ir::{Access, Axis, Block, Mask, Place, Teamwork, VectorArray};
use tenweft_te::ir::{Index, Kind, Node, Op};

use super::operation::{self, Expression};
use super::pattern::Pattern;
use super::{Printer, round_trips, wide_masks};
use crate::syntax::Element;
use crate::types::Type;

/// A longer expression gets a name.
const MAX_EXPRESSION_CHARS: usize = 100;

/// A load or a store whose element, as it is stored, is in a variable. A GPU moves that to or from memory outside the block.
pub(super) struct Held {
    pub access: Access,
    pub is_store: bool,
    pub variable: String,
}

pub(super) fn print(printer: &mut Printer<'_>, block: &Block, held: &[Held]) {
    let outer_facts = printer.indices.facts.clone();
    if let Some(lanes) = block.lanes {
        lanes.declare(&mut printer.indices.facts);
    }
    BlockPrinter { out: printer, block, lanes: block.lanes, held }.block(block);
    printer.indices.facts = outer_facts;
}

struct BlockPrinter<'a, 'b> {
    out: &'a mut Printer<'b>,
    block: &'a Block,
    lanes: Option<Axis>,
    held: &'a [Held],
}

/// The pieces of a call that loads or stores lanes which lie side by side.
struct Contiguous {
    /// The buffer, and the offset of lane 0.
    address: String,
    /// This is `_part` or `_first` if only a range of the lanes is moved, and else empty.
    suffix: &'static str,
    /// That range, as further arguments.
    range: String,
    /// Unless these conditions hold, no lane is moved.
    uniform: Vec<Index>,
}

impl BlockPrinter<'_, '_> {
    fn block(&mut self, block: &Block) {
        let mut use_counts = block.code.use_counts();
        if block.stores.len() > 1 {
            // Every load must come before the first store, so every result gets a name.
            for result in &block.code.results {
                use_counts[result.0] += 1;
            }
        }
        let mut values = Vec::new();
        let mut masks = Vec::new();
        let rounded_sources = round_trips::rounded_sources(&block.code);
        for ((node, uses), rounded) in block.code.nodes.iter().zip(use_counts).zip(rounded_sources) {
            let value = wide_masks::select(node, &values, &masks)
                .or_else(|| self.rounded_in_place(&values[rounded?.0]))
                .unwrap_or_else(|| self.node(node, &values));
            let mask = wide_masks::mask(node, &values, &masks);
            // The dots of a tile's sums take turns, and a nested expression would put them off.
            let keeps_its_turn = matches!(node.kind, Kind::Apply(Op::Dot(_), _)) && block.stores.len() > 1;
            let needs_name = (uses > 1 || keeps_its_turn || value.text.len() > MAX_EXPRESSION_CHARS)
                && !matches!(node.kind, Kind::Constant(_));
            values.push(if needs_name { self.named(value) } else { value });
            masks.push(mask.map(|mask| if needs_name { self.named(mask) } else { mask }));
        }
        for (store, result) in block.stores.iter().zip(&block.code.results) {
            self.store(store, &values[result.0]);
        }
    }

    /// The nearest `bf16`, as an `f32`, if the dialect has a routine for that.
    fn rounded_in_place(&self, wide: &Expression) -> Option<Expression> {
        let Expression { text, ty } = wide;
        self.out.support.has("as_bf16", *ty).then(|| Expression { text: format!("as_bf16_{ty}({text})"), ty: *ty })
    }

    fn node(&mut self, node: &Node<Access>, earlier: &[Expression]) -> Expression {
        match &node.kind {
            Kind::Constant(value) => {
                Expression { text: self.out.syntax.number(*value, node.dtype), ty: node.dtype.into() }
            }
            Kind::Index(index) => self.index(index, node.dtype),
            Kind::Holds(condition) => self.holds(condition),
            Kind::Read(load) => self.load_value(load, node.dtype, None),
            Kind::Lookup(load, offset) => self.load_value(load, node.dtype, Some(&earlier[offset.0])),
            Kind::Apply(Op::Cast, source)
                if node.dtype == DType::F32 && earlier[source[0].0].ty.dtype == DType::F32 =>
            {
                earlier[source[0].0].clone()
            }
            Kind::Apply(op, operands) => {
                let operands: Vec<Expression> = operands.iter().map(|operand| earlier[operand.0].clone()).collect();
                self.apply(*op, node.dtype, &operands)
            }
        }
    }

    fn index(&mut self, index: &Index, dtype: DType) -> Expression {
        let ty = Type::value(dtype, self.lanes_of([index]));
        if let Some(lanes) = self.lanes
            && self.out.support.has("steps", ty)
            && let Some(stride) = index.stride(lanes.var)
        {
            let first = self.out.indices.print(&index.with(lanes.var, 0));
            return Expression { text: format!("steps_{ty}({first}, {})", self.out.indices.print(&stride)), ty };
        }
        self.by_lane(ty, self.out.syntax.convert(dtype.into(), &self.out.indices.print(index)))
    }

    fn holds(&mut self, condition: &Index) -> Expression {
        let ty = Type::value(DType::Bool, self.lanes_of([condition]));
        if ty.is_vector()
            && let Some(mask) = self.mask(std::slice::from_ref(condition))
            && mask.uniform.is_empty()
        {
            return Expression { text: format!("between_{ty}({})", self.range(&mask)), ty };
        }
        self.by_lane(ty, self.out.syntax.mask(&self.out.indices.condition(condition)))
    }

    /// Prints an operation as one expression if the dialect has a form for it, and else lane by lane.
    fn apply(&mut self, op: Op, dtype: DType, operands: &[Expression]) -> Expression {
        let ty = Type::value(dtype, operands.iter().find_map(|operand| operand.ty.lanes));
        if let Some(text) = operation::spell(self.out.support, op, ty, operands) {
            return Expression { text, ty };
        }
        if !ty.is_vector() {
            // A scalar takes the first lane of the vector routine. Four lanes fill the narrowest register.
            let vector = operation::spell(self.out.support, op, Type { lanes: Some(4), ..ty }, operands);
            return Expression {
                text: format!("{}[0]", vector.expect("every operation has a scalar or a vector form")),
                ty,
            };
        }
        let elements: Vec<Expression> = operands.iter().map(|operand| self.lane_of(operand)).collect();
        let element = self.apply(op, dtype, &elements);
        self.by_lane(ty, element.text)
    }

    /// Loads a value as it is computed with. `offset` is set for a lookup.
    fn load_value(&mut self, load: &Access, dtype: DType, offset: Option<&Expression>) -> Expression {
        let stored = self.load(load, dtype, offset);
        if dtype != DType::Bool {
            return stored;
        }
        let text = operation::compare(self.out.support, "!=", stored.ty, &stored.text, &zero(stored.ty));
        Expression { text, ty: stored.ty.with_dtype(DType::I32) }
    }

    /// Loads a value as it is stored, in the first of these ways that applies: from a variable, as one vector, by a shuffle of
    /// whole vectors, or lane by lane.
    fn load(&mut self, load: &Access, dtype: DType, offset: Option<&Expression>) -> Expression {
        let gathered_lanes = offset.and_then(|offset| offset.ty.lanes);
        let ty = Type::stored(dtype, self.lanes_of(load.indices_and_checks()).or(gathered_lanes));
        if offset.is_none()
            && let Some(text) = self.variable(load, false)
        {
            return Expression { text, ty };
        }
        if let Some(places) = offset.filter(|offset| offset.ty.dtype == DType::U32)
            && self.out.support.has("look_up", ty)
        {
            let start = self.out.indices.print(load.offset());
            return Expression {
                text: format!("look_up_{ty}(&{}[{start}], {})", self.out.buffers[load.buffer.0], places.text),
                ty,
            };
        }
        let plus_offset = offset.map(|offset| format!(" + {}", self.lane_of(offset).text)).unwrap_or_default();
        if gathered_lanes.is_none()
            && let Some(Contiguous { address, suffix, range, uniform }) = self.contiguous(load, &plus_offset)
        {
            return self.or_zero(&uniform, format!("load{suffix}_{ty}({address}{range})"), ty);
        }
        if offset.is_none()
            && let Some(part) = self.load_part_of_words(load, ty)
        {
            return part;
        }
        if offset.is_none()
            && let Some(shuffled) = self.load_shuffled(load, ty).or_else(|| self.load_pattern(load, ty))
        {
            return shuffled;
        }
        let element = self.out.syntax.load(&self.element(load, &plus_offset));
        let element = self.or_zero(&load.checks, element, ty.element());
        // Beside a division by a run-time size, unrolling saves nothing, and many such divisions keep gcc busy for minutes.
        let divides = self.lanes.is_some_and(|lanes| load.offset().divides_by_size(lanes.var));
        self.fill_lanes(ty, element.text, !divides)
    }

    /// Loads narrow lanes that lie a word apart, by loading those words. The block must read the words' other parts too, or they
    /// might lie outside the buffer.
    fn load_part_of_words(&mut self, load: &Access, ty: Type) -> Option<Expression> {
        let lane = self.lanes?.var;
        let parts = (DType::U32.bytes() / ty.dtype.bytes()) as i128;
        if parts < 2 || !load.checks.is_empty() || !load.offset().stride(lane)?.is(parts) {
            return None;
        }
        let is_read = |distance: i128| {
            let neighbour = Access { indices: vec![load.offset() + distance], ..load.clone() };
            self.block.direct_loads().any(|other| *other == neighbour)
        };
        let part = (0..parts).find(|&part| is_read(-part) && is_read(parts - 1 - part))?;
        let start = self.out.indices.print(&(load.offset().with(lane, 0) - part));
        let words = ty.with_dtype(DType::U32);
        let text = format!("(load_{words}({}, {start}) >> {})", self.out.buffers[load.buffer.0], part * 32 / parts);
        let unsigned = operation::resize(self.out.support, &Expression { text, ty: words }, ty.dtype.unsigned());
        Some(Expression { text: format!("(({ty}){unsigned})"), ty })
    }

    /// Loads lanes that run backwards, or that are every other element, if the dialect has a routine for that.
    fn load_shuffled(&mut self, load: &Access, ty: Type) -> Option<Expression> {
        let lane = self.lanes?.var;
        let routine = match load.offset().stride(lane)?.as_constant()? {
            -1 => "load_reversed",
            2 => "load_alternate",
            _ => return None,
        };
        if !self.out.support.has(routine, ty) {
            return None;
        }
        let mask = self.mask(&load.checks)?;
        let start = self.out.indices.print(&load.offset().with(lane, 0));
        let call = format!("{routine}_{ty}({}, {start}, {})", self.out.buffers[load.buffer.0], self.range(&mask));
        Some(self.or_zero(&mask.uniform, call, ty))
    }

    /// Loads lanes that lie near each other in a fixed pattern, by permuting the one or two vectors that hold them.
    fn load_pattern(&mut self, load: &Access, ty: Type) -> Option<Expression> {
        let lanes = self.lanes.filter(|_| self.out.support.has("load_span", ty))?;
        let Pattern { start, places, uniform } = Pattern::of(load, lanes)?;
        let span = places.iter().flatten().max()? + 1;
        // A lane that fails its checks takes the 0 that lies past the span.
        if span + usize::from(places.contains(&None)) > 2 * lanes.count {
            return None;
        }
        let address = format!("{}, {}", self.out.buffers[load.buffer.0], self.out.indices.print(&start));
        let places = list(places.iter().map(|place| place.unwrap_or(2 * lanes.count - 1)));
        let call = format!(
            "permute_{ty}(load_span_{ty}({address}, {span}, 0), load_span_{ty}({address}, {span}, 1), {places})"
        );
        Some(self.or_zero(&uniform, call, ty))
    }

    fn store(&mut self, store: &Access, value: &Expression) {
        let syntax = self.out.syntax;
        let dtype = self.out.kernel.buffer(store.buffer).dtype;
        let mut value = Expression { text: value.text.clone(), ty: Type::stored(dtype, value.ty.lanes) };
        if dtype == DType::Bool {
            let bits = Expression { text: format!("{} & 1", value.text), ty: value.ty.with_dtype(DType::I32) };
            value.text = operation::resize(self.out.support, &bits, value.ty.dtype);
        }

        let all_lanes = self.lanes.map(|lanes| lanes.count);
        if let Some(variable) = self.variable(store, true) {
            self.out.line(&format!("{variable} = {};", value.spread(all_lanes)));
        } else if let Some(Contiguous { address, suffix, range, uniform }) = self.contiguous(store, "") {
            let ty = Type::stored(dtype, all_lanes);
            self.out
                .guarded_line(&uniform, format!("store{suffix}_{ty}({address}, {}{range});", value.spread(all_lanes)));
        } else {
            let value = self.lane_of(&value).text;
            let element = self.element(store, "");
            let statement = match self.block.teamwork {
                Teamwork::Shuffle(distance) => syntax.store(&element, &format!("shuffle({value}, {distance})")),
                Teamwork::Atomic(reducer) => syntax.combine(reducer, &element, &value),
                Teamwork::Colliding if self.out.support.has("store_colliding", element.ty) => {
                    format!("store_colliding_{}(&{}, {value});", element.ty, syntax.load(&element))
                }
                Teamwork::None | Teamwork::Colliding | Teamwork::Matrix(_) | Teamwork::Tile(_) => {
                    syntax.store(&element, &value)
                }
            };
            self.for_each_lane(&self.out.indices.guarded(&store.checks, statement));
        }
    }

    /// The variable that stands for `access`, if there is one.
    fn variable(&self, access: &Access, is_store: bool) -> Option<String> {
        if let Some(held) = self.held.iter().find(|held| held.access == *access && held.is_store == is_store) {
            return Some(held.variable.clone());
        }
        let name = &self.out.buffers[access.buffer.0];
        if let Place::Vector { .. } = self.out.kernel.buffer(access.buffer).place {
            return Some(name.clone());
        }
        if self.out.in_registers[access.buffer.0] {
            return Some(format!("{name}[{}]", VectorArray::position(access, self.lanes?)?));
        }
        None
    }

    /// Returns `None` unless the lanes that are touched lie side by side in memory. `plus_offset` is added to their position.
    fn contiguous(&self, access: &Access, plus_offset: &str) -> Option<Contiguous> {
        let lanes = self.lanes?;
        if !access.offset().stride(lanes.var)?.is(1) {
            return None;
        }
        let mask = self.mask(&access.checks)?;
        let start = self.out.indices.print(&access.offset().with(lanes.var, 0));
        let address = format!("{}, {start}{plus_offset}", self.out.buffers[access.buffer.0]);
        if mask.first.is(0) && mask.end.is(lanes.count as i128) {
            return Some(Contiguous { address, suffix: "", range: String::new(), uniform: mask.uniform });
        }
        let ty = Type::stored(self.out.kernel.buffer(access.buffer).dtype, Some(lanes.count));
        if mask.first.is(0) && mask.end.as_constant().is_none() && self.out.support.has("load_first", ty) {
            let range = format!(", {}", self.out.indices.print(&mask.end));
            return Some(Contiguous { address, suffix: "_first", range, uniform: mask.uniform });
        }
        Some(Contiguous { address, suffix: "_part", range: format!(", {}", self.range(&mask)), uniform: mask.uniform })
    }

    /// The element that one lane touches. `plus_offset` is added to its position.
    fn element(&self, access: &Access, plus_offset: &str) -> Element<'_> {
        if plus_offset.is_empty() {
            return self.out.element(access.buffer, access.offset(), None);
        }
        let position = self.out.indices.print_as(access.offset(), DType::I64) + plus_offset;
        self.out.element_at(access.buffer, position, DType::I64, None)
    }

    /// Gives `value` where all `checks` hold. Elsewhere it gives 0, and does not evaluate `value`.
    fn or_zero(&mut self, checks: &[Index], value: String, ty: Type) -> Expression {
        if checks.is_empty() {
            return Expression { text: value, ty };
        }
        if let Some(text) = self.out.syntax.choose(&self.out.indices.conditions(checks), &value, &zero(ty)) {
            return Expression { text, ty };
        }
        let name = self.out.temporary();
        self.out.line(&self.out.syntax.variable(ty, &name, None));
        self.out.guarded_line(checks, format!("{name} = {value};"));
        Expression { text: name, ty }
    }

    fn named(&mut self, value: Expression) -> Expression {
        let is_name = value.text.chars().all(|character| character.is_ascii_alphanumeric());
        if is_name {
            return value;
        }
        let name = self.out.temporary();
        self.out.define(value.ty, &name, &value.text);
        Expression { text: name, ..value }
    }

    /// The number of lanes, if any of `indices` differs between them.
    fn lanes_of<'i>(&self, indices: impl IntoIterator<Item = &'i Index>) -> Option<usize> {
        let lanes = self.lanes?;
        indices.into_iter().any(|index| index.uses(lanes.var)).then_some(lanes.count)
    }

    fn mask(&self, conditions: &[Index]) -> Option<Mask> {
        Mask::of(conditions, self.lanes?)
    }

    /// The ends of a mask, as two arguments.
    fn range(&self, mask: &Mask) -> String {
        format!("{}, {}", self.out.indices.print(&mask.first), self.out.indices.print(&mask.end))
    }

    /// One lane of `value`, for use in [`Self::for_each_lane`].
    fn lane_of(&mut self, value: &Expression) -> Expression {
        match self.lanes {
            Some(lanes) if value.ty.is_vector() => {
                let vector = self.named(value.clone()).text;
                Expression { text: format!("{vector}[{}]", self.out.indices.var(lanes.var)), ty: value.ty.element() }
            }
            _ => value.clone(),
        }
    }

    /// Makes a value of type `ty` from a scalar expression, which for a vector may use the lane.
    fn by_lane(&mut self, ty: Type, element: String) -> Expression {
        self.fill_lanes(ty, element, true)
    }

    fn fill_lanes(&mut self, ty: Type, element: String, is_unrolled: bool) -> Expression {
        match self.lanes {
            Some(lanes) if ty.is_vector() => {
                let name = self.out.temporary();
                self.out.line(&format!("{ty} {name};"));
                // In a loop the lanes would go through the stack, where the load of the vector waits for all their stores.
                if is_unrolled {
                    self.out.line(&format!("#pragma GCC unroll {}", lanes.count));
                }
                self.for_each_lane(&format!("{name}[{}] = {element};", self.out.indices.var(lanes.var)));
                Expression { text: name, ty }
            }
            _ => Expression { text: element, ty },
        }
    }

    /// Prints `statement` in a loop over the lanes, or alone in a scalar block.
    fn for_each_lane(&mut self, statement: &str) {
        let Some(Axis { var, count }) = self.lanes else { return self.out.line(statement) };
        let lane = self.out.indices.var(var);
        self.out.line(&format!("for (i64 {lane} = 0; {lane} < {count}; {lane}++) {statement}"));
    }
}

fn zero(ty: Type) -> String {
    Expression { text: "0".to_owned(), ty: ty.element() }.spread(ty.lanes)
}
