//! Writes an index as text, such as `n - (i // 4) * 2 + 1`, or as a formula that the runtime evaluates.

use std::fmt;

use tenweft_abi::plan::Formula;

use super::{Atom, Index, Int, Term};

/// Gives the text of an atom, or `None` to have it written as in the `.te` language.
type Spelling<'a> = &'a dyn Fn(&Atom) -> Option<String>;

/// A term or the constant of a sum, as text without its sign.
struct Summand {
    is_subtracted: bool,
    text: String,
}

impl Index {
    /// Writes the index with `+`, `-` and `*`. `spell` writes an atom, or gives `None` for the `.te` language's
    /// spelling.
    pub fn print(&self, spell: &dyn Fn(&Atom) -> Option<String>) -> String {
        let mut summands: Vec<Summand> = self.terms.iter().map(|term| print_term(term, spell)).collect();
        if self.constant != 0 || summands.is_empty() {
            summands.push(Summand { is_subtracted: self.constant < 0, text: self.constant.unsigned_abs().to_string() });
        }
        // `n - i` reads better than `-i + n`.
        if let Some(first_added) = summands.iter().position(|summand| !summand.is_subtracted) {
            summands[..=first_added].rotate_right(1);
        }
        let mut text = String::new();
        for (position, summand) in summands.iter().enumerate() {
            text.push_str(match (position, summand.is_subtracted) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            });
            text.push_str(&summand.text);
        }
        text
    }

    /// The formula of an index without variables. `position_of` gives the position of each run-time size in the plan.
    pub fn formula(&self, position_of: &dyn Fn(&str) -> usize) -> Formula {
        if let Some(atom) = self.as_atom() {
            return atom_formula(atom, position_of);
        }
        if self.terms.is_empty() {
            return constant_formula(self.constant);
        }
        let mut summands = Vec::new();
        for term in self.terms.iter() {
            let factors = term.atoms.iter().map(|atom| atom_formula(atom, position_of));
            summands.push(Formula::Product(factors.chain([constant_formula(term.coefficient)]).collect()));
        }
        summands.push(constant_formula(self.constant));
        Formula::Sum(summands)
    }
}

fn print_term(term: &Term, spell: Spelling<'_>) -> Summand {
    if let ([atom @ Atom::Min(options)], -1) = (&term.atoms[..], term.coefficient)
        && spell(atom).is_none()
    {
        let negations = options.iter().map(|option| (-option).print(spell));
        let text = negations.reduce(|a, b| format!("max({a}, {b})")).unwrap_or_default();
        return Summand { is_subtracted: false, text };
    }
    let mut factors: Vec<String> = term.atoms.iter().map(|atom| print_atom(atom, spell)).collect();
    let magnitude = term.coefficient.unsigned_abs();
    if magnitude != 1 {
        factors.push(magnitude.to_string());
    }
    Summand { is_subtracted: term.coefficient < 0, text: factors.join(" * ") }
}

fn print_atom(atom: &Atom, spell: Spelling<'_>) -> String {
    if let Some(text) = spell(atom) {
        return text;
    }
    match atom {
        Atom::Var(var) => format!("v{}", var.0),
        Atom::Size(size) => size.name.to_string(),
        Atom::Derived(size) => size.name.to_string(),
        Atom::Div(a, b) => format!("({} // {})", print_operand(a, spell), print_operand(b, spell)),
        Atom::Mod(a, b) => format!("({} % {})", print_operand(a, spell), print_operand(b, spell)),
        Atom::Min(options) => {
            let options = options.iter().map(|option| option.print(spell));
            options.reduce(|a, b| format!("min({a}, {b})")).unwrap_or_default()
        }
    }
}

/// An operand of `//` or `%`, in parentheses if it is a sum or a product.
fn print_operand(index: &Index, spell: Spelling<'_>) -> String {
    let text = index.print(spell);
    if text.contains(' ') && index.as_atom().is_none() { format!("({text})") } else { text }
}

fn atom_formula(atom: &Atom, position_of: &dyn Fn(&str) -> usize) -> Formula {
    match atom {
        Atom::Var(_) => unreachable!("a plan's formulas depend on sizes alone"),
        Atom::Size(size) => Formula::Size(position_of(&size.name)),
        Atom::Derived(size) => Formula::Size(position_of(&size.name)),
        Atom::Div(a, b) => Formula::FloorDiv([a.formula(position_of), b.formula(position_of)].into()),
        Atom::Mod(a, b) => Formula::FloorMod([a.formula(position_of), b.formula(position_of)].into()),
        Atom::Min(options) => Formula::Min(options.iter().map(|option| option.formula(position_of)).collect()),
    }
}

/// A constant that does not fit in `i64` becomes a product that overflows when it is evaluated.
fn constant_formula(value: Int) -> Formula {
    match i64::try_from(value) {
        Ok(value) => Formula::Constant(value),
        Err(_) => Formula::Product(vec![Formula::Constant(i64::MAX); 2]),
    }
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
