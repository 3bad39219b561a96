//! Substitution into an index, and its value at a point.
//!
//! The result of a substitution is in canonical form again: with `4 * j` for `i`, the index `i // 4 + i % 4` becomes
//! `j`.

use std::collections::BTreeMap;

use tenweft_abi::plan::{floor_div, floor_mod};

use super::{Atom, Index, Int, NamedSize, Var};

impl Atom {
    /// The same operation on the operands that `map` gives, simplified.
    pub(super) fn map_operands(&self, mut map: impl FnMut(&Index) -> Index) -> Index {
        match self {
            Self::Var(_) | Self::Size(_) | Self::Derived(_) => self.clone().into(),
            Self::Div(dividend, divisor) => map(dividend).floor_div(map(divisor)),
            Self::Mod(dividend, divisor) => map(dividend).floor_mod(map(divisor)),
            Self::Min(options) => Index::least_of(options.iter().map(map)),
        }
    }

    fn evaluate(&self, point: &[Int]) -> Int {
        match self {
            Self::Var(Var(axis)) => point[*axis as usize],
            Self::Size(_) | Self::Derived(_) => panic!("the size {} has no value", Index::from(self.clone())),
            Self::Div(dividend, divisor) => floor_div(dividend.evaluate(point), divisor.evaluate(point)),
            Self::Mod(dividend, divisor) => floor_mod(dividend.evaluate(point), divisor.evaluate(point)),
            Self::Min(options) => options.iter().map(|option| option.evaluate(point)).min().unwrap_or(0),
        }
    }
}

impl Index {
    /// Replaces each outermost atom for which `replace` gives an index.
    pub(super) fn map_atoms(&self, mut replace: impl FnMut(&Atom) -> Option<Index>) -> Index {
        let mut terms = Vec::new();
        let mut constant = self.constant;
        let mut has_changed = false;
        for term in self.terms.iter() {
            let replacements: Vec<Option<Index>> = term.atoms.iter().map(&mut replace).collect();
            if replacements.iter().all(Option::is_none) {
                terms.push(term.clone());
                continue;
            }
            let mut product = Index::from(term.coefficient);
            for (replacement, atom) in replacements.into_iter().zip(&term.atoms) {
                product = product * replacement.unwrap_or_else(|| atom.clone().into());
            }
            terms.extend_from_slice(&product.terms);
            constant = constant.saturating_add(product.constant);
            has_changed = true;
        }
        if has_changed { Self::from_terms(terms, constant) } else { self.clone() }
    }

    /// Replaces each variable and size, at any depth, for which `replace` gives an index.
    pub(super) fn map_leaves(&self, replace: &dyn Fn(&Atom) -> Option<Index>) -> Index {
        self.map_atoms(|atom| match atom {
            Atom::Var(_) | Atom::Size(_) | Atom::Derived(_) => replace(atom),
            _ => Some(atom.map_operands(|operand| operand.map_leaves(replace))),
        })
    }

    /// Replaces the atom `old` by `new`, at any depth.
    pub(super) fn with_atom(&self, old: &Atom, new: &Index) -> Index {
        self.map_atoms(|atom| {
            Some(if atom == old { new.clone() } else { atom.map_operands(|operand| operand.with_atom(old, new)) })
        })
    }

    /// Replaces, all at once, each variable for which `value` gives an index.
    pub fn substitute(&self, value: impl Fn(Var) -> Option<Index>) -> Index {
        self.map_leaves(&|atom| if let Atom::Var(var) = atom { value(*var) } else { None })
    }

    /// Replaces the variable `var` by `value`.
    pub fn with(&self, var: Var, value: impl Into<Index>) -> Index {
        let value = value.into();
        self.substitute(|found| (found == var).then(|| value.clone()))
    }

    /// Replaces each axis `Var(n)` of a stage by `indices[n]`.
    pub fn at(&self, indices: &[Index]) -> Index {
        self.substitute(|var| indices.get(var.0 as usize).cloned())
    }

    /// Replaces each run-time size by the number that `value` gives for its name.
    pub fn with_sizes(&self, value: impl Fn(&str) -> Int) -> Index {
        self.substitute_sizes(|name| Some(value(name).into()))
    }

    /// Replaces each run-time size for whose name `value` gives an index.
    pub(crate) fn substitute_sizes(&self, value: impl Fn(&str) -> Option<Index>) -> Index {
        self.map_leaves(&|atom| value(atom.size_name()?))
    }

    /// Replaces each run-time size that is not derived, and for which `value` gives an index.
    pub(crate) fn with_named_sizes(&self, value: &dyn Fn(&NamedSize) -> Option<Index>) -> Index {
        self.map_leaves(&|atom| if let Atom::Size(size) = atom { value(size) } else { None })
    }

    /// The index with each part that has no variables put through `rename`: each term's factor, and the rest of the sum.
    ///
    /// `i * n + i + n // 2 + 3` gives `i * rename(n + 1) + rename(n // 2) + 3`. What lies inside an atom stays as it is.
    pub fn with_unmoving_parts(&self, rename: &dyn Fn(Index) -> Index) -> Index {
        let mut factors: BTreeMap<Vec<Atom>, Index> = BTreeMap::new();
        for term in self.terms.iter() {
            let moves = |atom: &Atom| atom.any(&mut |nested| matches!(nested, Atom::Var(_)));
            let (moving, unmoving): (Vec<Atom>, Vec<Atom>) = term.atoms.iter().cloned().partition(moves);
            let factor = factors.entry(moving).or_default();
            *factor = &*factor + Index::product(unmoving, term.coefficient);
        }
        let renamed = factors.into_iter().map(|(moving, factor)| Index::product(moving, 1) * rename(factor));
        renamed.fold(self.constant.into(), |sum, part| sum + part)
    }

    /// The value of the index where each `Var(n)` is `point[n]`.
    ///
    /// # Panics
    /// If the index still has a run-time size.
    pub fn evaluate(&self, point: &[Int]) -> Int {
        let mut sum = self.constant;
        for term in self.terms.iter() {
            let mut product = term.coefficient;
            for atom in &term.atoms {
                product = product.wrapping_mul(atom.evaluate(point));
            }
            sum = sum.wrapping_add(product);
        }
        sum
    }
}
