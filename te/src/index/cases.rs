//! What a proof about an index can be split on.

use super::{Atom, Index};

impl Index {
    /// For each option of one minimum that has variables: when it is the least, and what this index then is.
    pub(crate) fn cases(&self) -> Vec<(Index, Index)> {
        let varying = |atom: &Atom| match atom {
            Atom::Min(options) if options.iter().any(|option| !option.vars().is_empty()) => Some(options.clone()),
            _ => None,
        };
        // The lightest has no other inside it.
        let weight = |options: &Vec<Index>| options.iter().map(Index::weight).sum::<usize>();
        let Some(options) = self.gather(varying).into_iter().min_by_key(weight) else { return Vec::new() };
        let minimum = Atom::Min(options.clone());
        let case = |least: &Index| {
            let others = options.iter().filter(|other| *other != least);
            (Self::least_of(others.map(|other| other - least)), self.replacing(&minimum, least))
        };
        options.iter().map(case).collect()
    }

    fn replacing(&self, old: &Atom, new: &Index) -> Index {
        self.map_atoms(|atom| Some(if atom == old { new.clone() } else { atom.rebuild(|it| it.replacing(old, new)) }))
    }

    /// The divisors that have run-time sizes and no variables.
    pub(crate) fn run_time_divisors(&self) -> Vec<Index> {
        self.gather(|atom| match atom {
            Atom::Div(_, by) | Atom::Mod(_, by) if by.as_constant().is_none() && by.vars().is_empty() => {
                Some(by.clone())
            }
            _ => None,
        })
    }
}
