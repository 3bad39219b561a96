//! Inverts a read: given an element, which points of the reader's domain read it.

use crate::index::{Atom, Facts, Index, Var};

/// The domain's own variables are numbered from here while it is solved. Those below are the element's indices.
const FIRST_UNKNOWN: u64 = 1 << 16;
/// How often a variable may be split to remove a division.
const MAX_SPLITS: usize = 8;

/// The points that read one element. Its variables are the element's indices, and then one for each of `extents`.
pub(super) struct Preimage {
    pub extents: Vec<Index>,
    /// The value of each of the reader's axes.
    pub point: Vec<Index>,
    /// It is a point of the domain, and reads the element, where these are at least 0.
    pub conditions: Vec<Index>,
    /// The ranges of its variables.
    pub facts: Facts,
}

struct System {
    /// With their extents.
    unknowns: Vec<(Var, Index)>,
    made: u64,
    point: Vec<Index>,
    conditions: Vec<Index>,
    /// Each is 0.
    equations: Vec<Index>,
}

/// `None` unless `indices` are linear in the axes of `domain`, apart from divisions that reshape or repeat.
pub(super) fn preimage(domain: &[Index], indices: &[Index], shape: &[Index]) -> Option<Preimage> {
    let mut system =
        System { unknowns: Vec::new(), made: 0, point: Vec::new(), conditions: Vec::new(), equations: Vec::new() };
    system.point = domain.iter().map(|extent| system.unknown(extent.clone())).collect();
    let differences: Vec<Index> =
        indices.iter().zip(Index::axes(shape.len())).map(|(index, own)| index.at(&system.point) - own).collect();
    system.equations.clone_from(&differences);

    // The divisions of a reshape cancel in the offset of the dimensions that they span.
    let is_curved = |equation: &Index| system.slopes(equation).is_none();
    if let (Some(first), Some(last)) = (differences.iter().position(is_curved), differences.iter().rposition(is_curved))
    {
        let offset = Index::offset(&differences[first..=last], &shape[first..=last]);
        if !is_curved(&offset) {
            system.equations.splice(first..=last, [offset]);
        }
    }
    (0..MAX_SPLITS).map_while(|_| system.split_dividend()).for_each(drop);
    while !system.equations.is_empty() {
        let equation = system.equations.remove(0);
        system.solve(equation)?;
    }

    let renumbered =
        |var| system.unknowns.iter().position(|it| it.0 == var).map(|at| Var((shape.len() + at) as u64).into());
    let extents: Vec<Index> = system.unknowns.iter().map(|(_, extent)| extent.clone()).collect();
    let facts = (0..)
        .zip(shape.iter().chain(&extents))
        .fold(Facts::default(), |facts, (var, extent)| facts.within(Var(var), extent));
    let plain = |index: &Index| facts.simplify(&index.substitute(renumbered));
    let mut conditions: Vec<Index> = system.conditions.iter().map(plain).filter(|it| !facts.proves(it)).collect();
    conditions.sort();
    conditions.dedup();
    Some(Preimage { extents, point: system.point.iter().map(plain).collect(), conditions, facts })
}

impl System {
    fn unknown(&mut self, extent: Index) -> Index {
        if extent.is(1) {
            return 0.into();
        }
        self.made += 1;
        self.unknowns.push((Var(FIRST_UNKNOWN + self.made), extent));
        Var(FIRST_UNKNOWN + self.made).into()
    }

    fn facts(&self) -> Facts {
        self.unknowns.iter().fold(Facts::default(), |facts, (var, extent)| facts.within(*var, extent))
    }

    /// Replaces an unknown, which must stay in its range.
    fn set(&mut self, var: Var, value: &Index) {
        let extent = self.unknowns.extract_if(.., |it| it.0 == var).map(|it| it.1).last().unwrap_or_default();
        let all = self.point.iter_mut().chain(&mut self.conditions).chain(&mut self.equations);
        all.for_each(|index| *index = index.with(var, value));
        self.conditions.extend([value.clone(), extent - 1 - value]);
    }

    /// The unknowns in a linear equation, each with its extent and its slope.
    fn slopes(&self, equation: &Index) -> Option<Vec<(Var, Index, Index)>> {
        let slope = |(var, extent): &(Var, Index)| {
            Some((*var, extent.clone(), equation.stride(*var).filter(|it| it.vars().is_empty())?))
        };
        self.unknowns.iter().filter(|(var, _)| equation.uses(*var)).map(slope).collect()
    }

    /// Makes an unknown that is divided into its quotient and its remainder. `None` if there is none.
    fn split_dividend(&mut self) -> Option<()> {
        let atoms = self.equations.iter().flat_map(|equation| equation.terms()).flat_map(|term| &term.atoms);
        let (var, divisor, extent) = atoms.into_iter().find_map(|atom| {
            let (Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor)) = atom else { return None };
            let (var, extent) = self.unknowns.iter().find(|(var, _)| dividend.as_var() == Some(*var))?;
            // A divisor of 0 gives 0, so such an axis must be empty.
            (divisor.vars().is_empty() && self.facts().proves(&(divisor - 1)))
                .then(|| (*var, divisor.clone(), extent.clone()))
        })?;
        let quotients = extent.exact_div(&divisor).unwrap_or_else(|| extent.ceil_div(divisor.greater(1)));
        let value = self.unknown(quotients) * &divisor + self.unknown(divisor.clone());
        self.set(var, &value);
        let mut facts = self.facts();
        facts.assume(&(divisor - 1));
        self.equations.iter_mut().for_each(|equation| *equation = facts.simplify(equation));
        Some(())
    }

    fn solve(&mut self, mut equation: Index) -> Option<()> {
        let facts = self.facts();
        for (var, extent, slope) in self.slopes(&equation)? {
            if !facts.proves(&(&slope - 1)) {
                facts.proves(&(-slope - 1)).then_some(())?;
                let mirrored = &extent - 1 - self.unknown(extent.clone());
                equation = equation.with(var, &mirrored);
                self.set(var, &mirrored);
            }
        }
        // From here on, the terms add up to `total`.
        let (mut terms, facts) = (self.slopes(&equation)?, self.facts());
        let mut total = -terms.iter().fold(equation, |rest, term| rest.with(term.0, 0));
        while !terms.is_empty() {
            // A digit of a mixed radix: one step of it is more than the others can reach together.
            let is_top = |(var, _, slope): &(Var, Index, Index)| {
                let reach = terms.iter().filter(|other| other.0 != *var).map(|(_, extent, slope)| (extent - 1) * slope);
                facts.proves(&reach.fold(slope - 1, |slack, reach| slack - reach))
            };
            let Some(top) = terms.iter().position(is_top) else { return self.solve_window(terms, &total) };
            let (var, _, slope) = terms.remove(top);
            self.set(var, &total.floor_div(&slope));
            total = total.floor_mod(slope);
        }
        self.conditions.extend([-&total, total]);
        Some(())
    }

    /// Several points add up to `total`, as a window's do. The longest axis follows from the others, which remain.
    fn solve_window(&mut self, mut terms: Vec<(Var, Index, Index)>, total: &Index) -> Option<()> {
        // Of axes with run-time sizes, the first is taken to be the longest: a window's taps come after its place.
        terms.reverse();
        terms.sort_by_key(|(_, extent, _)| extent.as_constant().unwrap_or(i128::MAX));
        let (var, _, step) = terms.pop()?;
        let tap = terms.iter().position(|(_, _, slope)| slope.is(1) && !step.is(1)).map(|at| terms.remove(at));
        let rest = terms.iter().fold(total.clone(), |rest, (var, _, slope)| rest - slope * *var);
        let mut value = rest.floor_div(&step);
        match tap {
            // With a stride, only the taps of one phase reach an element.
            Some((tap, extent, _)) => {
                let turn = self.unknown(extent.ceil_div(&step));
                self.set(tap, &(rest.floor_mod(&step) + &turn * &step));
                value = value - turn;
            }
            None => self.conditions.push(-rest.floor_mod(&step)),
        }
        self.set(var, &value);
        Some(())
    }
}
