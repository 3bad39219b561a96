//! Prints indices and conditions.
//!
//! A CPU computes indices in 64 bits. A GPU computes them in 32 bits wherever that cannot overflow, since 64 take twice the
//! instructions there.
//!
//! On a CPU, an expression of run-time sizes gets a *shorthand*, which is defined at the start of the kernel. Written out in
//! every index, such expressions would take most of the C compiler's time.

use std::cell::RefCell;
use std::sync::Arc;

use tenweft_abi::DType;
use tenweft_schedule::ir::Kernel;
use tenweft_te::ir::{Atom, Facts, Index, Int, Var};

use super::names::Names;
use crate::dialect::Dialect;
use crate::syntax::Syntax;

/// A swizzle repeats after 8 rows of 64 elements, each of 2 bytes.
const SWIZZLE_PERIOD: Int = 512;

/// Starts the name of the size that stands for a shorthand while an index is printed. No real size has such a name.
const SHORTHAND_MARK: char = '\0';

/// The names of a kernel's variables and sizes, and what is known of their values at the line being printed.
pub(super) struct Indices {
    pub facts: Facts,
    syntax: &'static dyn Syntax,
    prefers_32_bits: bool,
    /// Each run-time size that the kernel uses, and its identifier.
    sizes: Vec<(Arc<str>, String)>,
    /// The expressions that have shorthands so far, or `None` if the dialect has no shorthands.
    shorthands: Option<RefCell<Vec<Index>>>,
    /// The identifier of each variable.
    vars: Vec<String>,
    /// For each variable, a number that its absolute value is never above.
    magnitudes: Vec<Int>,
}

/// The text of an integer expression, and the dtype that it is computed in.
struct Integer {
    text: String,
    dtype: DType,
}

impl Indices {
    pub fn new(kernel: &Kernel, dialect: &Dialect, names: &mut Names) -> Self {
        let sizes = kernel.sizes().into_iter().map(|size| (size.clone(), names.fresh(&size))).collect();
        Self {
            facts: Facts::default(),
            syntax: dialect.syntax,
            prefers_32_bits: dialect.gpu.is_some(),
            sizes,
            shorthands: dialect.gpu.is_none().then(RefCell::default),
            vars: kernel.vars.iter().map(|var| names.fresh(&var.0)).collect(),
            magnitudes: vec![Int::MAX; kernel.vars.len()],
        }
    }

    pub fn var(&self, var: Var) -> &str {
        &self.vars[var.0 as usize]
    }

    /// Each run-time size that the kernel uses, and its identifier.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.sizes.iter().map(|(size, identifier)| (&**size, &**identifier))
    }

    /// Records how large a variable gets, and returns the dtype to declare it with.
    pub fn set_magnitude(&mut self, var: Var, magnitude: Int) -> DType {
        self.magnitudes[var.0 as usize] = magnitude;
        self.dtype_holding(magnitude)
    }

    /// A number that neither `index` nor any partial sum or product in it is larger than.
    pub fn magnitude(&self, index: &Index) -> Int {
        let mut sum = index.constant().saturating_abs();
        for term in index.terms() {
            let factors = term.atoms.iter().map(|atom| self.atom_magnitude(atom).max(1));
            sum = sum.saturating_add(factors.fold(term.coefficient.saturating_abs(), Int::saturating_mul));
        }
        sum
    }

    fn atom_magnitude(&self, atom: &Atom) -> Int {
        match atom {
            Atom::Var(var) => self.magnitudes[var.0 as usize],
            Atom::Size(_) | Atom::Derived(_) => Int::MAX,
            Atom::Div(dividend, divisor) => {
                let dividend = self.magnitude(dividend);
                let quotient = dividend / divisor.as_constant().unwrap_or(1).max(1);
                // Flooring takes a negative quotient one further from 0.
                if dividend < Int::MAX { quotient + 1 } else { quotient }
            }
            Atom::Mod(_, divisor) => self.magnitude(divisor),
            Atom::Min(options) => options.iter().map(|option| self.magnitude(option)).fold(0, Int::max),
        }
    }

    fn dtype_holding(&self, magnitude: Int) -> DType {
        if self.prefers_32_bits && magnitude <= i32::MAX.into() { DType::I32 } else { DType::I64 }
    }

    /// The dtype that [`Self::print`] computes `index` in.
    pub fn dtype(&self, index: &Index) -> DType {
        self.dtype_holding(self.magnitude(index))
    }

    pub fn print(&self, index: &Index) -> String {
        let Some(shorthands) = &self.shorthands else { return self.print_in_full(index) };
        let shorthand = |part: Index| {
            if part.weight() <= 1 {
                return part;
            }
            let mut known = shorthands.borrow_mut();
            let position = known.iter().position(|other| *other == part).unwrap_or(known.len());
            if position == known.len() {
                known.push(part);
            }
            Index::size(&format!("{SHORTHAND_MARK}{position}"))
        };
        self.print_in_full(&index.with_unmoving_parts(&shorthand))
    }

    /// The identifier and the value of each shorthand. No index gets a shorthand from here on.
    pub fn take_shorthands(&mut self) -> Vec<(String, String)> {
        // The values are computed before any loop or branch has made a fact true.
        self.facts = Facts::default();
        let expressions = self.shorthands.take().map(RefCell::into_inner).unwrap_or_default();
        (0..).zip(&expressions).map(|(position, value)| (format!("n{position}"), self.print(value))).collect()
    }

    fn print_in_full(&self, index: &Index) -> String {
        let wanted = self.dtype(index);
        index.print(&|atom| {
            let Integer { text, dtype } = self.atom(atom)?;
            Some(if dtype == wanted { text } else { self.syntax.convert(wanted.into(), &text) })
        })
    }

    /// Prints `index` as a value of `dtype`. WGSL converts nothing unasked, except for a number.
    pub fn print_as(&self, index: &Index, dtype: DType) -> String {
        let text = self.print(index);
        if index.terms().is_empty() || self.dtype(index) == dtype {
            text
        } else {
            self.syntax.convert(dtype.into(), &text)
        }
    }

    /// Returns `None` for an atom that [`Index::print`] spells well itself.
    fn atom(&self, atom: &Atom) -> Option<Integer> {
        match atom {
            Atom::Var(var) => Some(Integer {
                text: self.var(*var).to_owned(),
                dtype: self.dtype_holding(self.magnitudes[var.0 as usize]),
            }),
            Atom::Size(_) | Atom::Derived(_) => {
                let name = atom.size_name()?;
                if let Some(position) = name.strip_prefix(SHORTHAND_MARK) {
                    return Some(Integer { text: format!("n{position}"), dtype: DType::I64 });
                }
                let (_, identifier) = self.sizes.iter().find(|(size, _)| size == name)?;
                Some(Integer { text: identifier.clone(), dtype: DType::I64 })
            }
            Atom::Div(dividend, divisor) => Some(self.division(dividend, divisor, '/', "floordiv")),
            Atom::Mod(dividend, divisor) => Some(self.division(dividend, divisor, '%', "floormod")),
            Atom::Min(options) if self.shorthands.is_some() => {
                let options = options.iter().map(|option| self.print(option));
                Some(Integer { text: options.reduce(|a, b| format!("min({a}, {b})"))?, dtype: DType::I64 })
            }
            Atom::Min(_) => None,
        }
    }

    /// C's `operator` rounds toward 0, so it serves only where nothing is negative. Elsewhere the `routine` is called.
    fn division(&self, dividend: &Index, divisor: &Index, operator: char, routine: &str) -> Integer {
        let dtype = self.dtype_holding(self.magnitude(dividend).max(self.magnitude(divisor)));
        let text = if self.facts.proves(dividend) && self.facts.proves(&(divisor - 1)) {
            format!("({} {operator} {})", self.operand(dividend, dtype), self.operand(divisor, dtype))
        } else {
            format!("{routine}_{dtype}({}, {})", self.print_as(dividend, dtype), self.print_as(divisor, dtype))
        };
        Integer { text, dtype }
    }

    /// Prints `index` in parentheses, unless it is a single atom or number.
    fn operand(&self, index: &Index, dtype: DType) -> String {
        let text = self.print_as(index, dtype);
        if index.as_atom().is_some() || index.terms().is_empty() { text } else { format!("({text})") }
    }

    /// Prints `condition >= 0`, with the constant alone on the right.
    pub fn condition(&self, condition: &Index) -> String {
        let constant = condition.constant();
        let variable = condition - constant;
        let dtype = self.dtype_holding(self.magnitude(&variable).max(constant.saturating_abs()));
        if variable.terms().iter().all(|term| term.coefficient < 0) {
            format!("{} <= {constant}", self.print_as(&-variable, dtype))
        } else {
            format!("{} >= {}", self.print_as(&variable, dtype), -constant)
        }
    }

    /// Prints that all `conditions` hold.
    pub fn conditions(&self, conditions: &[Index]) -> String {
        conditions.iter().map(|condition| self.condition(condition)).collect::<Vec<_>>().join(" && ")
    }

    /// Makes `statement` run only where all `conditions` hold.
    pub fn guarded(&self, conditions: &[Index], statement: String) -> String {
        if conditions.is_empty() {
            statement
        } else {
            format!("if ({}) {{ {statement} }}", self.conditions(conditions))
        }
    }

    /// Prints where in a swizzled buffer the element at `offset` is stored.
    pub fn swizzled(&self, offset: &Index) -> String {
        // Whole periods stay outside the call, so that a thread's accesses share one swizzle.
        let mut periods = Index::from(offset.constant() / SWIZZLE_PERIOD * SWIZZLE_PERIOD);
        for term in offset.terms() {
            if term.coefficient % SWIZZLE_PERIOD == 0 {
                periods = periods + term.clone();
            }
        }
        format!("{} + swizzle({})", self.print(&periods), self.print(&(offset - &periods)))
    }
}
