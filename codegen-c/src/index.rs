//! Prints indices. On a GPU they are computed in 32 bits wherever that cannot overflow, since 64 take twice the instructions.

use tenweft_abi::DType;
use tenweft_schedule::ir::BufferId;
use tenweft_te::ir::{Atom, Index, Int, Var};

use crate::kernel::Printer;

/// The elements, of 2 bytes, in 8 rows of a swizzled buffer.
const SWIZZLE_PERIOD: Int = 512;

impl Printer<'_> {
    fn holding(&self, magnitude: Int) -> DType {
        if self.support.dialect.gpu.is_some() && magnitude <= i32::MAX.into() { DType::I32 } else { DType::I64 }
    }

    /// What [`Self::index`] computes it in.
    pub fn dtype_of(&self, index: &Index) -> DType {
        self.holding(self.magnitude(index))
    }

    /// Records how large a variable gets, and gives the type to declare it with.
    pub fn limit_var(&mut self, var: Var, magnitude: Int) -> DType {
        self.magnitudes[var.0 as usize] = magnitude;
        self.holding(magnitude)
    }

    /// A number that neither the index nor any partial sum or product in it is larger than.
    pub fn magnitude(&self, index: &Index) -> Int {
        let atom = |atom: &Atom| match atom {
            Atom::Var(var) => self.magnitudes[var.0 as usize],
            Atom::Size(_) | Atom::Derived(_) => Int::MAX,
            Atom::Div(a, b) => {
                self.magnitude(a) / b.as_constant().unwrap_or(1).max(1) + Int::from(self.magnitude(a) < Int::MAX)
            }
            Atom::Mod(_, b) => self.magnitude(b),
            Atom::Min(options) => options.iter().map(|option| self.magnitude(option)).fold(0, Int::max),
        };
        let terms = (index.terms().iter()).map(|term| {
            term.atoms.iter().map(|it| atom(it).max(1)).fold(term.coefficient.saturating_abs(), Int::saturating_mul)
        });
        terms.fold(index.constant().saturating_abs(), Int::saturating_add)
    }

    pub fn index(&self, index: &Index) -> String {
        let dtype = self.dtype_of(index);
        index.print(&|atom| {
            let (text, own) = match atom {
                Atom::Var(var) => (self.var(*var).to_owned(), self.holding(self.magnitudes[var.0 as usize])),
                Atom::Size(_) | Atom::Derived(_) => {
                    let name = atom.size_name()?;
                    (self.sizes.iter().find(|size| size.0 == **name)?.1.clone(), DType::I64)
                }
                Atom::Div(a, b) => self.division(a, b, '/', "floordiv"),
                Atom::Mod(a, b) => self.division(a, b, '%', "floormod"),
                Atom::Min(_) => return None,
            };
            Some(if own == dtype { text } else { self.syntax.convert(dtype.into(), &text) })
        })
    }

    /// WGSL converts nothing unasked, but a number.
    pub fn index_as(&self, index: &Index, dtype: DType) -> String {
        let is_such = index.terms().is_empty() || self.dtype_of(index) == dtype;
        if is_such { self.index(index) } else { self.syntax.convert(dtype.into(), &self.index(index)) }
    }

    /// C's operator rounds toward 0, so it serves only where nothing is negative. Gives the type too.
    fn division(&self, a: &Index, b: &Index, operator: char, routine: &str) -> (String, DType) {
        let dtype = self.holding(self.magnitude(a).max(self.magnitude(b)));
        let operand = |index: &Index| match self.index_as(index, dtype) {
            text if index.as_atom().is_some() || index.terms().is_empty() => text,
            text => format!("({text})"),
        };
        if self.facts.proves(a) && self.facts.proves(&(b - 1)) {
            (format!("({} {operator} {})", operand(a), operand(b)), dtype)
        } else {
            (format!("{routine}_{dtype}({}, {})", self.index_as(a, dtype), self.index_as(b, dtype)), dtype)
        }
    }

    /// `condition >= 0`.
    pub fn condition(&self, condition: &Index) -> String {
        let (variable, constant) = (condition - condition.constant(), condition.constant());
        let dtype = self.holding(self.magnitude(&variable).max(constant.saturating_abs()));
        if variable.terms().iter().all(|term| term.coefficient < 0) {
            format!("{} <= {constant}", self.index_as(&-variable, dtype))
        } else {
            format!("{} >= {}", self.index_as(&variable, dtype), -constant)
        }
    }

    /// That all `conditions` hold.
    pub fn conditions(&self, conditions: &[Index]) -> String {
        conditions.iter().map(|condition| self.condition(condition)).collect::<Vec<_>>().join(" && ")
    }

    /// `statement`, where all `conditions` hold.
    pub fn guarded(&self, conditions: &[Index], statement: String) -> String {
        if conditions.is_empty() {
            statement
        } else {
            format!("if ({}) {{ {statement} }}", self.conditions(conditions))
        }
    }

    /// Where in a buffer the element at `offset` is stored.
    pub fn position(&self, buffer: BufferId, offset: &Index) -> String {
        if !self.kernel.buffers[buffer.0].swizzled {
            return self.index(offset);
        }
        // Whole periods stay outside, so that a thread's accesses share one swizzle.
        let periodic = offset.terms().iter().filter(|term| term.coefficient % SWIZZLE_PERIOD == 0).cloned();
        let periods =
            periodic.fold(Index::from(offset.constant() / SWIZZLE_PERIOD * SWIZZLE_PERIOD), |sum, term| sum + term);
        format!("{} + swizzle({})", self.index(&periods), self.index(&(offset - &periods)))
    }
}
