//! Minima and maxima of indices.
//!
//! Nested minima are flattened, and options that differ only by a constant are merged: `min(min(n, i) + 1, n)` becomes
//! `min(i + 1, n)`. Whatever needs the ranges of variables is left to [`Facts::simplify`](super::Facts::simplify).

use super::{Atom, Index};

/// One case of a proof that is split on a minimum.
pub(crate) struct Case {
    /// The condition under which this case's option is the least.
    pub condition: Index,
    /// The whole index, with that option in place of the minimum.
    pub value: Index,
}

impl Index {
    /// The condition that both conditions hold. Both are at least 0 exactly where the smaller one is.
    pub fn and(&self, other: impl Into<Index>) -> Index {
        self.lesser(other)
    }

    /// The condition that at least one of two conditions holds.
    pub fn or(&self, other: impl Into<Index>) -> Index {
        self.greater(other)
    }

    /// The smaller of the two indices.
    pub fn lesser(&self, other: impl Into<Index>) -> Index {
        Self::least_of([self.clone(), other.into()])
    }

    /// The larger of the two indices.
    pub fn greater(&self, other: impl Into<Index>) -> Index {
        -(-self).lesser(-other.into())
    }

    /// The minimum of one or more options.
    pub(super) fn least_of(options: impl IntoIterator<Item = Index>) -> Index {
        let mut options: Vec<Index> = options.into_iter().flat_map(|option| option.conjuncts()).collect();
        // Among options with the same terms, sorting puts the least constant first.
        options.sort();
        options.dedup_by(|larger, kept| larger.terms == kept.terms);
        if options.len() == 1 { options.remove(0) } else { Atom::Min(options).into() }
    }

    /// The options whose minimum this index is, if it adds a minimum to the rest of its terms.
    ///
    /// For `2 * min(a, b) + c`, they are `2 * a + c` and `2 * b + c`.
    pub(super) fn min_options(&self) -> Option<Vec<Index>> {
        for term in self.terms.iter() {
            if let [Atom::Min(options)] = &term.atoms[..]
                && term.coefficient > 0
            {
                let rest = self - Index::from(term.clone());
                return Some(options.iter().map(|option| option * term.coefficient + &rest).collect());
            }
        }
        None
    }

    /// Conditions that all hold exactly where this condition holds. Their minimum is this index.
    pub fn conjuncts(&self) -> Vec<Index> {
        match self.min_options() {
            Some(options) => options.iter().flat_map(Self::conjuncts).collect(),
            None => vec![self.clone()],
        }
    }

    /// Cancels minima that differ only by a shift, so that the lengths of the parts of a cut add up.
    ///
    /// For example, `min(1, n) + max(0, n - 1)` becomes `n`.
    pub(crate) fn without_opposed_minima(&self) -> Index {
        let in_common_form = self.map_atoms(|atom| {
            let Atom::Min(options) = atom else { return None };
            // Any option can be taken out of the minimum as a shift. The choice that sorts first is the common form.
            let shifted_by = |shift: &Index| Self::least_of(options.iter().map(|option| option - shift));
            let (minimum, shift) = options.iter().map(|shift| (shifted_by(shift), shift)).min()?;
            Some(minimum + shift)
        });
        if in_common_form.weight() < self.weight() { in_common_form } else { self.clone() }
    }

    /// Splits on a minimum that has variables, with a case for each option. There are no cases without such a minimum.
    pub(crate) fn cases(&self) -> Vec<Case> {
        let minima = self.gather(|atom| match atom {
            Atom::Min(options) if options.iter().any(|option| !option.vars().is_empty()) => Some(options.clone()),
            _ => None,
        });
        // The lightest of these minima has none of the others nested in it.
        let lightest = minima.into_iter().min_by_key(|options| options.iter().map(Index::weight).sum::<usize>());
        let Some(options) = lightest else { return Vec::new() };
        let minimum = Atom::Min(options.clone());
        let mut cases = Vec::new();
        for least in &options {
            let others = options.iter().filter(|other| *other != least);
            let condition = Self::least_of(others.map(|other| other - least));
            cases.push(Case { condition, value: self.with_atom(&minimum, least) });
        }
        cases
    }
}
