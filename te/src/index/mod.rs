//! Indices: polynomials over variables and run-time sizes, with floor division, modulo and minimum.
//!
//! An [`Index`] is a constant plus a sum of [`Term`]s, and a term is a coefficient times some [`Atom`]s. In
//! `2 * i * n + j // 4 - 1`, the terms are `2 * i * n` and `j // 4`, and the atoms are `i`, `n` and `j // 4`.
//!
//! Every operation keeps an index in one canonical form, so that equal indices usually compare equal. An index is an
//! unbounded integer and never wraps; [`overflow`](crate::lift::overflow) makes sure that kernels agree.
//!
//! A *condition* is an index too, and holds where the index is at least 0. So `i < n` is written `n - 1 - i`, and the
//! minimum of two conditions is their conjunction. [`Facts`] proves conditions.

mod arithmetic;
mod derived;
mod division;
mod facts;
mod hint;
mod minimum;
mod print;
mod search;
mod simplify;
mod substitute;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use derived::Derived;
pub use facts::Facts;
pub use hint::NamedSize;

/// The integer type of indices, which is wide enough for the product of any two 64-bit values.
pub type Int = i128;

/// An axis or a loop counter. In a stage's body, `Var(n)` is the stage's `n`th axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var(pub u64);

/// A factor that polynomial arithmetic treats as a symbol.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// An axis or a loop counter.
    Var(Var),
    /// A run-time size, by name.
    Size(NamedSize),
    /// A run-time size that is computed from other sizes.
    Derived(Arc<Derived>),
    /// The floored quotient of a dividend and a divisor.
    Div(Index, Index),
    /// The remainder that goes with [`Atom::Div`].
    Mod(Index, Index),
    /// The least of two or more options. A maximum is the negated minimum of the negated options.
    Min(Vec<Index>),
}

/// A coefficient times one or more atoms.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// The factors, in sorted order.
    pub atoms: Vec<Atom>,
    /// The constant factor, which is never 0.
    pub coefficient: Int,
}

/// A sum of terms and a constant.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    /// The terms are sorted by their atoms, and no two terms have the same atoms.
    terms: Arc<[Term]>,
    constant: Int,
}

impl Atom {
    /// The name of the size, if the atom is a given or a derived run-time size.
    pub fn size_name(&self) -> Option<&Arc<str>> {
        match self {
            Self::Size(size) => Some(&size.name),
            Self::Derived(size) => Some(&size.name),
            _ => None,
        }
    }

    /// The operands of a division, a modulo or a minimum.
    fn operands(&self) -> impl Iterator<Item = &Index> {
        let (pair, list) = match self {
            Self::Var(_) | Self::Size(_) | Self::Derived(_) => (None, &[][..]),
            Self::Div(dividend, divisor) | Self::Mod(dividend, divisor) => (Some([dividend, divisor]), &[][..]),
            Self::Min(options) => (None, &options[..]),
        };
        pair.into_iter().flatten().chain(list)
    }

    /// Whether `test` holds for this atom or for any atom nested in it.
    fn any(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        test(self) || self.operands().any(|operand| operand.any_atom(test))
    }

    /// Whether `var` occurs anywhere in the atom.
    fn uses(&self, var: Var) -> bool {
        self.any(&mut |atom| matches!(atom, Atom::Var(found) if *found == var))
    }

    /// The number of atoms, counting this atom and those nested in it.
    fn weight(&self) -> usize {
        1 + self.operands().map(Index::weight).sum::<usize>()
    }
}

impl Index {
    /// The run-time size called `name`.
    pub fn size(name: &str) -> Self {
        Atom::Size(NamedSize { name: name.into(), hint: None }).into()
    }

    /// The variable of a stage's axis.
    pub fn axis(axis: usize) -> Self {
        Var(axis as u64).into()
    }

    /// The variables of the first `count` axes of a stage.
    pub fn axes(count: usize) -> Vec<Self> {
        (0..count).map(Self::axis).collect()
    }

    /// The terms, without the constant.
    pub fn terms(&self) -> &[Term] {
        &self.terms
    }

    /// The constant that is added to the terms.
    pub fn constant(&self) -> Int {
        self.constant
    }

    /// The value of the index, if it has no terms.
    pub fn as_constant(&self) -> Option<Int> {
        if self.terms.is_empty() { Some(self.constant) } else { None }
    }

    /// Whether the index is the constant `value`.
    pub fn is(&self, value: Int) -> bool {
        self.as_constant() == Some(value)
    }

    /// The atom, if the index is one atom and nothing else.
    pub fn as_atom(&self) -> Option<&Atom> {
        match &*self.terms {
            [Term { atoms, coefficient: 1 }] if atoms.len() == 1 && self.constant == 0 => atoms.first(),
            _ => None,
        }
    }

    /// The variable, if the index is one variable and nothing else.
    pub fn as_var(&self) -> Option<Var> {
        if let Atom::Var(var) = self.as_atom()? { Some(*var) } else { None }
    }

    /// The factors of all terms, without the atoms that are nested in them.
    pub(crate) fn outer_atoms(&self) -> impl Iterator<Item = &Atom> {
        self.terms.iter().flat_map(|term| &term.atoms)
    }

    /// Whether `test` holds for any atom, nested atoms included.
    fn any_atom(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        self.outer_atoms().any(|atom| atom.any(test))
    }

    /// What `pick` gives for all atoms, nested atoms included, sorted and without repeats.
    fn gather<T: Ord>(&self, pick: impl Fn(&Atom) -> Option<T>) -> Vec<T> {
        let mut found = Vec::new();
        self.any_atom(&mut |atom| {
            if let Some(picked) = pick(atom) {
                found.push(picked);
            }
            false
        });
        found.sort();
        found.dedup();
        found
    }

    /// Whether `var` occurs anywhere in the index.
    pub fn uses(&self, var: Var) -> bool {
        self.outer_atoms().any(|atom| atom.uses(var))
    }

    /// The variables that occur in the index, sorted.
    pub fn vars(&self) -> Vec<Var> {
        self.gather(|atom| if let Atom::Var(var) = atom { Some(*var) } else { None })
    }

    /// The names of the run-time sizes that occur in the index, sorted.
    pub fn sizes(&self) -> Vec<Arc<str>> {
        self.gather(|atom| atom.size_name().cloned())
    }

    /// The number of atoms, nested atoms included.
    pub fn weight(&self) -> usize {
        self.outer_atoms().map(Atom::weight).sum()
    }

    /// How much the index grows when `var` grows by 1, or `None` if the index is not linear in `var`.
    ///
    /// The stride of `i * n + j // 2` is `n` along `i`, 0 along `k`, and `None` along `j`.
    pub fn stride(&self, var: Var) -> Option<Index> {
        let mut stride = Index::default();
        for term in self.terms.iter() {
            if term.atoms.iter().any(|atom| atom.uses(var)) {
                let position = term.atoms.iter().position(|atom| *atom == Atom::Var(var))?;
                let mut other_factors = term.atoms.clone();
                other_factors.remove(position);
                stride = stride + Self::product(other_factors, term.coefficient);
            }
        }
        if stride.uses(var) { None } else { Some(stride) }
    }

    /// Whether the stride along `var` is a number.
    pub(crate) fn has_constant_stride(&self, var: Var) -> bool {
        self.stride(var).is_some_and(|stride| stride.terms.is_empty())
    }

    /// The condition that holds exactly where this condition does not. The complement of `x` is `-x - 1`.
    pub fn complement(&self) -> Index {
        -self - 1
    }

    /// The row-major position of the element at `indices` in an array of `shape`.
    pub fn offset(indices: &[Index], shape: &[Index]) -> Index {
        let mut offset = Index::default();
        for (index, size) in indices.iter().zip(shape) {
            offset = offset * size + index;
        }
        offset.recombined()
    }

    /// The indices of the element at the row-major position `offset` in an array of `shape`.
    pub(crate) fn unravel(offset: &Index, shape: &[Index]) -> Vec<Index> {
        let mut indices = Vec::new();
        let mut rest = offset.clone();
        for size in shape.iter().rev() {
            indices.push(rest.floor_mod(size));
            rest = rest.floor_div(size);
        }
        indices.reverse();
        indices
    }

    /// The conditions under which `indices` lie inside `shape`: a lower and an upper bound for each dimension.
    pub fn inside(indices: &[Index], shape: &[Index]) -> Vec<Index> {
        indices.iter().zip(shape).flat_map(|(index, size)| [index.clone(), size - 1 - index]).collect()
    }
}
