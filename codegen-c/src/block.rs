//! Prints straight-line code. In a vector block, a value that is the same in every lane stays a scalar.

use tenweft_abi::DType;
use tenweft_schedule::ir::{Access, Block, Teamwork};
use tenweft_te::ir::{Index, Kind, Node, Var};

use crate::kernel::Printer;
use crate::mask::Mask;
use crate::syntax::Element;
use crate::types::Type;

/// A longer expression gets a name.
const MAX_EXPRESSION: usize = 100;

/// A C expression that binds as tightly as a call does.
#[derive(Clone)]
pub(crate) struct Printed {
    pub text: String,
    pub own: Type,
}

/// The pieces of a call that loads or stores a vector.
struct Run {
    /// The buffer, and the offset of lane 0.
    address: String,
    /// `_part`, with the `range` of lanes as further arguments; both are empty for a whole vector.
    part: &'static str,
    range: String,
    uniform: Vec<Index>,
}

pub(crate) struct BlockPrinter<'a, 'b> {
    pub out: &'a mut Printer<'b>,
    lanes: Option<(Var, usize)>,
    held: &'a [Held],
    teamwork: Teamwork,
}

/// A load or a store whose element, as stored, is in a variable.
pub(crate) struct Held {
    pub access: Access,
    pub is_store: bool,
    pub variable: String,
}

impl Printer<'_> {
    pub fn block(&mut self, block: &Block, held: &[Held]) {
        let outer = self.facts.clone();
        block.lanes.iter().for_each(|&(lane, count)| self.facts.declare(lane, &0.into(), &count.into()));
        let mut printer = BlockPrinter { out: self, lanes: block.lanes, held, teamwork: block.teamwork };
        let (mut values, mut uses) = (Vec::new(), block.code.use_counts());
        if block.stores.len() > 1 {
            // Every load must come before the first store.
            block.code.results.iter().for_each(|result| uses[result.0] += 1);
        }
        for (node, uses) in block.code.nodes.iter().zip(uses) {
            let value = printer.node(node, &values);
            let is_named = (uses > 1 || value.text.len() > MAX_EXPRESSION) && !matches!(node.kind, Kind::Constant(_));
            values.push(if is_named { printer.named(value) } else { value });
        }
        block
            .stores
            .iter()
            .zip(&block.code.results)
            .for_each(|(store, result)| printer.store(store, &values[result.0]));
        self.facts = outer;
    }
}

impl BlockPrinter<'_, '_> {
    fn named(&mut self, value: Printed) -> Printed {
        if value.text.chars().all(|it| it.is_ascii_alphanumeric()) {
            return value;
        }
        let name = self.out.temporary();
        self.out.define(value.own, &name, &value.text);
        Printed { text: name, ..value }
    }

    /// The lanes, if any of `indices` depends on them.
    fn varying<'i>(&self, indices: impl IntoIterator<Item = &'i Index>) -> Option<(Var, usize)> {
        self.lanes.filter(|&(lane, _)| indices.into_iter().any(|index| index.uses(lane)))
    }

    /// Prints `statement` in a loop over the lanes, or alone in a scalar block.
    fn for_each_lane(&mut self, statement: &str) {
        let heading =
            self.lanes.map(|(lane, count)| format!("for (i64 {0} = 0; {0} < {count}; {0}++) ", self.out.var(lane)));
        self.out.line(&format!("{}{statement}", heading.unwrap_or_default()));
    }

    pub fn lane_of(&mut self, value: &Printed) -> Printed {
        let Some((lane, _)) = self.lanes.filter(|_| value.own.lanes.is_some()) else { return value.clone() };
        Printed {
            text: format!("{}[{}]", self.named(value.clone()).text, self.out.var(lane)),
            own: value.own.element(),
        }
    }

    /// A value of type `own`, from a scalar expression that may use the lane.
    pub fn by_lane(&mut self, own: Type, element: String) -> Printed {
        let Some((lane, _)) = self.lanes.filter(|_| own.lanes.is_some()) else { return Printed { text: element, own } };
        let name = self.out.temporary();
        self.out.line(&format!("{own} {name};"));
        self.for_each_lane(&format!("{name}[{}] = {element};", self.out.var(lane)));
        Printed { text: name, own }
    }

    fn held(&self, access: &Access, is_store: bool) -> Option<String> {
        self.held
            .iter()
            .find(|it| it.access == *access && it.is_store == is_store)
            .map(|it| it.variable.clone())
            .or_else(|| self.out.register(access, self.lanes))
    }

    fn range(&self, mask: &Mask) -> String {
        format!("{}, {}", self.out.index(&mask.first), self.out.index(&mask.end))
    }

    fn node(&mut self, node: &Node<Access>, earlier: &[Printed]) -> Printed {
        let typed = |lanes: Option<(Var, usize)>| Type::value(node.dtype, lanes.map(|(_, count)| count));
        match &node.kind {
            Kind::Constant(value) => Printed { text: self.out.syntax.number(*value, node.dtype), own: typed(None) },
            Kind::Index(index) => self.by_lane(
                typed(self.varying([index])),
                self.out.syntax.convert(DType::I64.into(), &self.out.index(index)),
            ),
            Kind::Holds(condition) => {
                let lanes = self.varying([condition]);
                match lanes.and_then(|(lane, count)| Mask::of(std::slice::from_ref(condition), lane, count)) {
                    Some(mask) if mask.uniform.is_empty() => {
                        Printed { text: format!("between_{}({})", typed(lanes), self.range(&mask)), own: typed(lanes) }
                    }
                    _ => self.by_lane(typed(lanes), self.out.syntax.mask(&self.out.condition(condition))),
                }
            }
            Kind::Read(load) | Kind::Lookup(load, _) => {
                match self.load(load, node.dtype, node.operands().first().map(|it| &earlier[it.0])) {
                    Printed { text, own } if node.dtype == DType::Bool => {
                        Printed { text: self.compare("!=", own, &text, &zero(own)), own: own.of(DType::I32) }
                    }
                    value => value,
                }
            }
            Kind::Apply(op, operands) => {
                self.apply(*op, node.dtype, operands.iter().map(|operand| earlier[operand.0].clone()).collect())
            }
        }
    }

    /// `None` unless the lanes that are touched lie side by side in memory.
    fn contiguous(&self, access: &Access, beyond: &str) -> Option<Run> {
        let (lane, count) =
            self.lanes.filter(|&(lane, _)| access.offset().stride(lane).is_some_and(|stride| stride.is(1)))?;
        let (mask, start) = (Mask::of(&access.checks, lane, count)?, access.offset().with(lane, 0));
        let address = format!("{}, {}{beyond}", self.out.buffers[access.buffer.0], self.out.index(&start));
        let is_whole = mask.first.is(0) && mask.end.is(count as i128);
        let (part, range) = if is_whole { ("", String::new()) } else { ("_part", format!(", {}", self.range(&mask))) };
        Some(Run { address, part, range, uniform: mask.uniform })
    }

    fn element(&self, access: &Access, beyond: &str) -> Element<'_> {
        if beyond.is_empty() {
            return self.out.element(access.buffer, access.offset(), None);
        }
        self.out.element_at(access.buffer, (self.out.index_as(access.offset(), DType::I64) + beyond, DType::I64), None)
    }

    /// `value` where all `checks` hold. Elsewhere it is not evaluated.
    fn or_zero(&mut self, checks: &[Index], value: String, own: Type) -> String {
        if checks.is_empty() {
            return value;
        }
        self.out.syntax.choose(&self.out.conditions(checks), &value, &zero(own)).unwrap_or_else(|| {
            let name = self.out.temporary();
            self.out.line(&self.out.syntax.variable(own, &name, None));
            self.out.line(&self.out.guarded(checks, format!("{name} = {value};")));
            name
        })
    }

    /// `offset` is a lookup's.
    fn load(&mut self, load: &Access, dtype: DType, offset: Option<&Printed>) -> Printed {
        let gathered = offset.and_then(|offset| offset.own.lanes);
        let own = Type::stored(
            dtype,
            self.varying(load.indices.iter().chain(&load.checks)).map(|(_, count)| count).or(gathered),
        );
        if let Some(text) = self.held(load, false).filter(|_| offset.is_none()) {
            return Printed { text, own };
        }
        let beyond = offset.map(|offset| format!(" + {}", self.lane_of(offset).text)).unwrap_or_default();
        match self.contiguous(load, &beyond).filter(|_| gathered.is_none()) {
            Some(Run { address, part, range, uniform }) => {
                Printed { text: self.or_zero(&uniform, format!("load{part}_{own}({address}{range})"), own), own }
            }
            None => match self.shuffled(load, own).filter(|_| offset.is_none()) {
                Some((call, uniform)) => Printed { text: self.or_zero(&uniform, call, own), own },
                None => {
                    let element = self.out.syntax.load(&self.element(load, &beyond));
                    let element = self.or_zero(&load.checks, element, own.element());
                    self.by_lane(own, element)
                }
            },
        }
    }

    /// A load that a shuffle of whole vectors makes, and the conditions that all of its lanes depend on.
    fn shuffled(&self, load: &Access, own: Type) -> Option<(String, Vec<Index>)> {
        let (lane, count) = self.lanes?;
        let name = match load.offset().stride(lane)?.as_constant()? {
            -1 => "load_reversed",
            2 => "load_alternate",
            _ => return None,
        };
        let mask = Mask::of(&load.checks, lane, count).filter(|_| self.out.support.has(name, own))?;
        let (buffer, start) = (&self.out.buffers[load.buffer.0], self.out.index(&load.offset().with(lane, 0)));
        Some((format!("{name}_{own}({buffer}, {start}, {})", self.range(&mask)), mask.uniform))
    }

    fn store(&mut self, store: &Access, value: &Printed) {
        let (dtype, syntax) = (self.out.kernel.buffers[store.buffer.0].dtype, self.out.syntax);
        let own = Type::stored(dtype, value.own.lanes);
        let value = Printed {
            text: if dtype == DType::Bool {
                syntax.convert(own, &format!("{} & 1", value.text))
            } else {
                value.text.clone()
            },
            own,
        };
        if let Some(variable) = self.held(store, true) {
            self.out.line(&format!("{variable} = {};", spread(&value, self.lanes.map(|(_, count)| count))));
        } else if let Some(Run { address, part, range, uniform }) = self.contiguous(store, "") {
            let own = Type { lanes: self.lanes.map(|(_, count)| count), ..own };
            let statement = format!("store{part}_{own}({address}, {}{range});", spread(&value, own.lanes));
            self.out.line(&self.out.guarded(&uniform, statement));
        } else {
            let (value, element) = (self.lane_of(&value).text, self.element(store, ""));
            let statement = match self.teamwork {
                Teamwork::Shuffle(distance) => syntax.store(&element, &format!("shuffle({value}, {distance})")),
                Teamwork::Atomic => syntax.add(&element, &value),
                _ => syntax.store(&element, &value),
            };
            self.for_each_lane(&self.out.guarded(&store.checks, statement));
        }
    }
}

/// The value with as many lanes.
pub(crate) fn spread(value: &Printed, lanes: Option<usize>) -> String {
    if value.own.lanes == lanes {
        value.text.clone()
    } else {
        format!("splat_{}({})", Type { lanes, ..value.own }, value.text)
    }
}

fn zero(own: Type) -> String {
    spread(&Printed { text: "0".to_owned(), own: own.element() }, own.lanes)
}
