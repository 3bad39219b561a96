//! Indices as text, and as the formulas of a plan.

use std::fmt;

use tenweft_abi::list;
use tenweft_abi::plan::Formula;

use super::{Atom, Index, Int, Term};

impl Index {
    /// Writes the index with `+`, `-` and `*`. `atom` spells the rest, or gives `None` for the language's own spelling.
    pub fn print(&self, atom: &dyn Fn(&Atom) -> Option<String>) -> String {
        let mut parts: Vec<(bool, String)> = self.terms.iter().map(|term| print_term(term, atom)).collect();
        if self.constant != 0 || parts.is_empty() {
            parts.push((self.constant < 0, self.constant.unsigned_abs().to_string()));
        }
        if let Some(first_positive) = parts.iter().position(|(negative, _)| !negative) {
            parts[..=first_positive].rotate_right(1);
        }
        let sign = |position, negative| [["", "-"], [" + ", " - "]][usize::from(position > 0)][usize::from(negative)];
        parts
            .iter()
            .enumerate()
            .map(|(position, (negative, text))| format!("{}{text}", sign(position, *negative)))
            .collect()
    }

    /// The formula of an index without variables. `size` gives each size's position in the plan.
    pub fn formula(&self, size: &dyn Fn(&str) -> usize) -> Formula {
        // A constant that does not fit becomes a product that overflows when it is evaluated.
        let overflow = || Formula::Product(vec![Formula::Constant(i64::MAX); 2]);
        let constant = |value: Int| i64::try_from(value).map_or_else(|_| overflow(), Formula::Constant);
        let atom = |atom: &Atom| match atom {
            Atom::Var(_) => unreachable!("a plan's formulas depend on sizes alone"),
            Atom::Size(name) => Formula::Size(size(name)),
            Atom::Derived(derived) => Formula::Size(size(&derived.name)),
            Atom::Div(a, b) => Formula::FloorDiv([a.formula(size), b.formula(size)].into()),
            Atom::Mod(a, b) => Formula::FloorMod([a.formula(size), b.formula(size)].into()),
            Atom::Min(options) => Formula::Min(options.iter().map(|option| option.formula(size)).collect()),
        };
        let term =
            |term: &Term| Formula::Product(term.atoms.iter().map(atom).chain([constant(term.coefficient)]).collect());
        match self.as_atom() {
            Some(only) => atom(only),
            None if self.terms.is_empty() => constant(self.constant),
            None => Formula::Sum(self.terms.iter().map(term).chain([constant(self.constant)]).collect()),
        }
    }
}

/// Whether the term is subtracted, and its text.
fn print_term(term: &Term, spell: &dyn Fn(&Atom) -> Option<String>) -> (bool, String) {
    let operand = |index: &Index| match index.print(spell) {
        text if text.contains(' ') && index.as_atom().is_none() => format!("({text})"),
        text => text,
    };
    if let ([Atom::Min(options)], -1) = (&term.atoms[..], term.coefficient) {
        let negations = options.iter().map(|option| (-option).print(spell));
        return (false, negations.reduce(|a, b| format!("max({a}, {b})")).unwrap_or_default());
    }
    let own = |atom: &Atom| match atom {
        Atom::Var(var) => format!("v{}", var.0),
        Atom::Size(name) => name.to_string(),
        Atom::Derived(size) => size.name.to_string(),
        Atom::Div(a, b) => format!("({} // {})", operand(a), operand(b)),
        Atom::Mod(a, b) => format!("({} % {})", operand(a), operand(b)),
        Atom::Min(options) => {
            options.iter().map(|it| it.print(spell)).reduce(|a, b| format!("min({})", list([a, b]))).unwrap_or_default()
        }
    };
    let mut factors: Vec<String> = term.atoms.iter().map(|atom| spell(atom).unwrap_or_else(|| own(atom))).collect();
    factors.extend(Some(term.coefficient.unsigned_abs()).filter(|&factor| factor != 1).map(|it| it.to_string()));
    (term.coefficient < 0, factors.join(" * "))
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.print(&|_| None))
    }
}

impl fmt::Debug for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
