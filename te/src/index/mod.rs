//! Indices: polynomials over axes and sizes, with floor division, modulo and minimum.
//!
//! An index is kept in one canonical form, so that equal indices usually compare equal. It never wraps.

mod cases;
mod derived;
mod division;
mod facts;
mod print;
mod simplify;

use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

pub use derived::Derived;
pub use facts::Facts;

/// Wide enough for the product of any two 64-bit values.
pub type Int = i128;

/// An axis or a loop counter. In a stage's body, `Var(n)` is its `n`th axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var(pub u64);

/// A factor that polynomial arithmetic treats as a symbol.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// An axis or loop counter.
    Var(Var),
    /// A run-time size.
    Size(Arc<str>),
    /// A run-time size that is computed from others.
    Derived(Arc<Derived>),
    /// Floor division.
    Div(Index, Index),
    /// Floor modulo.
    Mod(Index, Index),
    /// The least of two or more. A maximum is the negated minimum of the negations.
    Min(Vec<Index>),
}

/// A coefficient times one or more atoms.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// Sorted.
    pub atoms: Vec<Atom>,
    /// Never 0.
    pub coefficient: Int,
}

/// A sum of terms and a constant.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    terms: Arc<[Term]>,
    constant: Int,
}

impl Atom {
    /// Its name, if it is a run-time size, whether given or derived.
    pub fn size_name(&self) -> Option<&Arc<str>> {
        match self {
            Self::Size(name) => Some(name),
            Self::Derived(size) => Some(&size.name),
            _ => None,
        }
    }
    fn children(&self) -> impl Iterator<Item = &Index> {
        let (pair, list) = match self {
            Self::Var(_) | Self::Size(_) | Self::Derived(_) => (None, &[][..]),
            Self::Div(a, b) | Self::Mod(a, b) => (Some([a, b]), &[][..]),
            Self::Min(options) => (None, &options[..]),
        };
        pair.into_iter().flatten().chain(list)
    }

    /// Whether `test` holds for this atom or any inside it.
    fn any(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        test(self) || self.children().any(|child| child.any_atom(test))
    }

    /// The same operation on mapped operands.
    fn rebuild(&self, mut map: impl FnMut(&Index) -> Index) -> Index {
        match self {
            Self::Var(_) | Self::Size(_) | Self::Derived(_) => self.clone().into(),
            Self::Div(a, b) => map(a).floor_div(map(b)),
            Self::Mod(a, b) => map(a).floor_mod(map(b)),
            Self::Min(options) => Index::least_of(options.iter().map(map)),
        }
    }
}

impl Index {
    /// A run-time size.
    pub fn size(name: &str) -> Self {
        Atom::Size(name.into()).into()
    }

    /// The first `count` axes of a stage.
    pub fn axes(count: usize) -> Vec<Self> {
        (0..count as u64).map(|axis| Var(axis).into()).collect()
    }

    fn from_terms(mut terms: Vec<Term>, constant: Int) -> Self {
        terms.sort_by(|a, b| a.atoms.cmp(&b.atoms));
        terms.dedup_by(|next, kept| {
            let alike = next.atoms == kept.atoms;
            if alike {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        Self { terms: terms.into(), constant }
    }

    /// The terms, without the constant.
    pub fn terms(&self) -> &[Term] {
        &self.terms
    }

    /// The constant that is added to the terms.
    pub fn constant(&self) -> Int {
        self.constant
    }

    /// The value, if there are no terms.
    pub fn as_constant(&self) -> Option<Int> {
        self.terms.is_empty().then_some(self.constant)
    }

    /// Whether this is the constant `value`.
    pub fn is(&self, value: Int) -> bool {
        self.as_constant() == Some(value)
    }

    /// The atom, if this is nothing else.
    pub fn as_atom(&self) -> Option<&Atom> {
        match &*self.terms {
            [Term { atoms, coefficient: 1 }] if atoms.len() == 1 && self.constant == 0 => atoms.first(),
            _ => None,
        }
    }

    /// The variable, if this is nothing else.
    pub fn as_var(&self) -> Option<Var> {
        if let Atom::Var(var) = self.as_atom()? { Some(*var) } else { None }
    }

    fn any_atom(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        self.terms.iter().flat_map(|term| &term.atoms).any(|atom| atom.any(test))
    }

    /// Whether `var` occurs anywhere.
    pub fn uses(&self, var: Var) -> bool {
        self.any_atom(&mut |atom| matches!(atom, Atom::Var(found) if *found == var))
    }

    fn gather<T: Ord>(&self, pick: impl Fn(&Atom) -> Option<T>) -> Vec<T> {
        let mut found = Vec::new();
        self.any_atom(&mut |atom| {
            found.extend(pick(atom));
            false
        });
        found.sort();
        found.dedup();
        found
    }

    /// The variables that occur, sorted.
    pub fn vars(&self) -> Vec<Var> {
        self.gather(|atom| if let Atom::Var(var) = atom { Some(*var) } else { None })
    }

    /// The run-time sizes that occur, sorted.
    pub fn sizes(&self) -> Vec<Arc<str>> {
        self.gather(|atom| atom.size_name().cloned())
    }

    /// The number of atoms, nested ones included.
    pub fn weight(&self) -> usize {
        let atoms = self.terms.iter().flat_map(|term| &term.atoms);
        atoms.map(|atom| 1 + atom.children().map(Index::weight).sum::<usize>()).sum()
    }

    /// How much the index grows when `var` grows by 1, or `None` if that depends on `var`.
    pub fn stride(&self, var: Var) -> Option<Index> {
        let own = Atom::Var(var);
        let mut stride = Index::default();
        for term in self.terms.iter().filter(|term| term.atoms.iter().any(|atom| atom.any(&mut |it| *it == own))) {
            let mut atoms = term.atoms.clone();
            atoms.remove(atoms.iter().position(|atom| *atom == own)?);
            stride = stride + Self::product(atoms, term.coefficient);
        }
        (!stride.uses(var)).then_some(stride)
    }

    fn product(atoms: Vec<Atom>, coefficient: Int) -> Self {
        if atoms.is_empty() { coefficient.into() } else { Self::from_terms(vec![Term { atoms, coefficient }], 0) }
    }

    /// Replaces each outermost atom for which `replace` gives something.
    fn map_atoms(&self, mut replace: impl FnMut(&Atom) -> Option<Index>) -> Index {
        let (mut terms, mut constant, mut changed) = (Vec::new(), self.constant, false);
        for term in self.terms.iter() {
            let factors: Vec<_> = term.atoms.iter().map(&mut replace).collect();
            if factors.iter().all(Option::is_none) {
                terms.push(term.clone());
                continue;
            }
            let factors =
                factors.into_iter().zip(&term.atoms).map(|(new, old)| new.unwrap_or_else(|| old.clone().into()));
            let product = factors.fold(Index::from(term.coefficient), |product, factor| product * factor);
            terms.extend(product.terms.iter().cloned());
            constant = constant.saturating_add(product.constant);
            changed = true;
        }
        if changed { Self::from_terms(terms, constant) } else { self.clone() }
    }

    fn map_leaves(&self, replace: &dyn Fn(&Atom) -> Option<Index>) -> Index {
        self.map_atoms(|atom| match atom {
            Atom::Var(_) | Atom::Size(_) | Atom::Derived(_) => replace(atom),
            _ => Some(atom.rebuild(|child| child.map_leaves(replace))),
        })
    }

    /// Replaces, all at once, each variable for which `value` gives something.
    pub fn substitute(&self, value: impl Fn(Var) -> Option<Index>) -> Index {
        self.map_leaves(&|atom| if let Atom::Var(var) = atom { value(*var) } else { None })
    }

    /// Replaces one variable.
    pub fn with(&self, var: Var, value: impl Into<Index>) -> Index {
        let value = value.into();
        self.substitute(|found| (found == var).then(|| value.clone()))
    }

    /// Replaces a stage's axes by `indices`.
    pub fn at(&self, indices: &[Index]) -> Index {
        self.substitute(|var| indices.get(var.0 as usize).cloned())
    }

    /// Replaces each run-time size.
    pub fn with_sizes(&self, value: impl Fn(&str) -> Int) -> Index {
        self.resized(|name| Some(value(name).into()))
    }

    /// Replaces each run-time size for which `value` gives something.
    pub(crate) fn resized(&self, value: impl Fn(&str) -> Option<Index>) -> Index {
        self.map_leaves(&|atom| value(atom.size_name()?))
    }

    /// If this is a minimum plus something, the options whose minimum it is.
    fn min_options(&self) -> Option<Vec<Index>> {
        self.terms.iter().find_map(|term| match &term.atoms[..] {
            [Atom::Min(options)] if term.coefficient > 0 => {
                let rest = self - Index::from(term.clone());
                Some(options.iter().map(|option| option * term.coefficient + &rest).collect())
            }
            _ => None,
        })
    }

    /// Indices that are all at least 0 exactly when this one is.
    pub fn conjuncts(&self) -> Vec<Index> {
        self.min_options()
            .map_or_else(|| vec![self.clone()], |options| options.iter().flat_map(Self::conjuncts).collect())
    }

    fn least_of(options: impl IntoIterator<Item = Index>) -> Index {
        let mut options: Vec<Index> = options.into_iter().flat_map(|option| option.conjuncts()).collect();
        options.sort();
        options.dedup_by(|larger, kept| larger.terms == kept.terms);
        if options.len() == 1 { options.remove(0) } else { Atom::Min(options).into() }
    }

    /// Cancels minima that differ only by a shift, so that the parts of a cut add up: `min(1, n) + max(0, n - 1)` is `n`.
    pub(crate) fn without_opposed_minima(&self) -> Index {
        let in_common_form = self.map_atoms(|atom| {
            let Atom::Min(options) = atom else { return None };
            let shifted_by = |shift: &Index| Self::least_of(options.iter().map(|option| option - shift));
            let (minimum, shift) = options.iter().map(|shift| (shifted_by(shift), shift)).min()?;
            Some(minimum + shift)
        });
        if in_common_form.weight() < self.weight() { in_common_form } else { self.clone() }
    }

    /// The smaller of the two.
    pub fn lesser(&self, other: impl Into<Index>) -> Index {
        Self::least_of([self.clone(), other.into()])
    }

    /// The larger of the two.
    pub fn greater(&self, other: impl Into<Index>) -> Index {
        -(-self).lesser(-other.into())
    }

    /// The condition that holds when this one, read as `self >= 0`, does not.
    pub fn negated(&self) -> Index {
        -self - 1
    }

    /// The row-major position of `indices` in `shape`.
    pub fn offset(indices: &[Index], shape: &[Index]) -> Index {
        indices.iter().zip(shape).fold(Index::default(), |offset, (index, size)| offset * size + index).recombined()
    }

    /// The conditions under which `indices` are those of an element.
    pub fn inside(indices: &[Index], shape: &[Index]) -> Vec<Index> {
        indices.iter().zip(shape).flat_map(|(index, size)| [index.clone(), size - 1 - index]).collect()
    }

    fn plus(&self, other: &Index) -> Index {
        let constant = self.constant.saturating_add(other.constant);
        match (&*self.terms, &*other.terms) {
            (_, []) => Self { terms: self.terms.clone(), constant },
            ([], _) => Self { terms: other.terms.clone(), constant },
            (ours, theirs) => Self::from_terms([ours, theirs].concat(), constant),
        }
    }

    fn times(&self, other: &Index) -> Index {
        if other.is(1) || self.is(1) {
            return if other.is(1) { self } else { other }.clone();
        }
        let scaled =
            |term: &Term, factor: Int| Term { coefficient: term.coefficient.saturating_mul(factor), ..term.clone() };
        let mut terms: Vec<Term> = self.terms.iter().map(|term| scaled(term, other.constant)).collect();
        for theirs in other.terms.iter() {
            terms.push(scaled(theirs, self.constant));
            for ours in self.terms.iter() {
                let mut product = scaled(ours, theirs.coefficient);
                product.atoms.extend_from_slice(&theirs.atoms);
                product.atoms.sort();
                terms.push(product);
            }
        }
        Self::from_terms(terms, self.constant.saturating_mul(other.constant))
    }
}

macro_rules! conversions {
    ($($type:ty => |$value:ident| $index:expr;)+) => {$(
        impl From<$type> for Index {
            fn from($value: $type) -> Self { $index }
        }
    )+};
}

conversions! {
    Int => |constant| Self { terms: Arc::default(), constant };
    i32 => |value| Int::from(value).into();
    i64 => |value| Int::from(value).into();
    usize => |value| (value as Int).into();
    Var => |var| Atom::Var(var).into();
    Atom => |atom| Term { atoms: vec![atom], coefficient: 1 }.into();
    Term => |term| Self { terms: [term].into(), constant: 0 };
    &Index => |index| index.clone();
}

macro_rules! arithmetic {
    ($($type:ty),+) => {$(
        impl<T: Into<Index>> Add<T> for $type {
            type Output = Index;
            fn add(self, other: T) -> Index { self.plus(&other.into()) }
        }

        impl<T: Into<Index>> Sub<T> for $type {
            type Output = Index;
            fn sub(self, other: T) -> Index { self.plus(&other.into().neg()) }
        }

        impl<T: Into<Index>> Mul<T> for $type {
            type Output = Index;
            fn mul(self, other: T) -> Index { self.times(&other.into()) }
        }

        impl Neg for $type {
            type Output = Index;
            fn neg(self) -> Index { self.times(&Index::from(-1)) }
        }
    )+};
}

arithmetic!(Index, &Index);

#[cfg(test)]
mod tests;
