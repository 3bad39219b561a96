//! Inverts a read: given an element, finds the points of the reader's domain that read the element.
//!
//! A stage over `i < m` and `k < 3` reads `x[i + k]`. For the element `x[j]`, the equation `i + k = j` gives
//!
//! ```text
//! the points (i, k) = (j - k, k) for k < 3,    where j - k >= 0 and m - 1 - (j - k) >= 0
//! ```
//!
//! Each axis of the domain starts as an *unknown*, and each dimension of the read gives an equation. Solving an
//! equation replaces unknowns by indices, and turns their ranges into conditions. The unknowns that remain are summed
//! over.

use crate::index::{Atom, Facts, Index, Int, Var};

/// Unknowns are numbered above this variable. The variables below it are the indices of the element.
const FIRST_UNKNOWN: u64 = 1 << 16;
/// How often an unknown may be split to remove a division.
const MAX_SPLITS: usize = 8;

/// The points that read one element. Its variables are the element's indices, and then a variable for each of
/// `extents`.
pub(super) struct Preimage {
    /// The extents of the axes that tell the points apart.
    pub extents: Vec<Index>,
    /// The value of each of the reader's axes.
    pub point: Vec<Index>,
    /// Where these conditions all hold, `point` lies in the domain and reads the element.
    pub conditions: Vec<Index>,
    /// The ranges of the variables.
    pub facts: Facts,
}

/// Inverts a read at `indices` of a tensor of `shape`, by a stage whose axes have the extents `domain`.
///
/// Gives `None` unless the indices are linear in those axes, apart from divisions that reshape or repeat.
pub(super) fn preimage(domain: &[Index], indices: &[Index], shape: &[Index]) -> Option<Preimage> {
    let mut system = System::default();
    system.point = domain.iter().map(|extent| system.new_unknown(extent.clone())).collect();
    for (dimension, index) in indices.iter().enumerate() {
        system.equations.push(index.at(&system.point) - Index::axis(dimension));
    }
    system.merge_reshaped_dimensions(shape);
    for _ in 0..MAX_SPLITS {
        let Some((unknown, divisor)) = system.divided_unknown() else { break };
        system.split(&unknown, &divisor);
    }
    while !system.equations.is_empty() {
        let equation = system.equations.remove(0);
        system.solve(equation)?;
    }
    Some(system.into_preimage(shape))
}

/// A variable that goes from 0 up to its extent.
#[derive(Clone)]
struct Unknown {
    var: Var,
    extent: Index,
}

/// The term `slope * var` of a linear equation, where `var` is an unknown with this extent.
struct LinearTerm {
    var: Var,
    extent: Index,
    slope: Index,
}

#[derive(Default)]
struct System {
    unknowns: Vec<Unknown>,
    /// The number of unknowns that have been made, including those that are solved.
    made: u64,
    /// The value of each of the reader's axes.
    point: Vec<Index>,
    /// Each of these must be at least 0.
    conditions: Vec<Index>,
    /// Each of these must be 0.
    equations: Vec<Index>,
}

impl System {
    /// A new unknown, or 0 if that is the only value below `extent`.
    fn new_unknown(&mut self, extent: Index) -> Index {
        if extent.is(1) {
            return 0.into();
        }
        self.made += 1;
        let var = Var(FIRST_UNKNOWN + self.made);
        self.unknowns.push(Unknown { var, extent });
        var.into()
    }

    /// The ranges of the unknowns.
    fn facts(&self) -> Facts {
        let mut facts = Facts::default();
        for unknown in &self.unknowns {
            facts.declare(unknown.var, &Index::default(), &unknown.extent);
        }
        facts
    }

    /// Replaces the unknown `var` by `value`, on the condition that the value lies in the unknown's range.
    fn assign(&mut self, var: Var, extent: &Index, value: &Index) {
        self.unknowns.retain(|unknown| unknown.var != var);
        for index in self.point.iter_mut().chain(&mut self.conditions).chain(&mut self.equations) {
            *index = index.with(var, value);
        }
        self.conditions.extend([value.clone(), extent - 1 - value]);
    }

    /// The terms of `equation` that have unknowns, or `None` if the equation is not linear in the unknowns.
    fn linear_terms(&self, equation: &Index) -> Option<Vec<LinearTerm>> {
        let mut terms = Vec::new();
        for Unknown { var, extent } in self.unknowns.iter().filter(|unknown| equation.uses(unknown.var)) {
            let slope = equation.stride(*var)?;
            if !slope.vars().is_empty() {
                return None;
            }
            terms.push(LinearTerm { var: *var, extent: extent.clone(), slope });
        }
        Some(terms)
    }

    /// Replaces the equations of the dimensions that a reshape spans by one equation of their offset, if that is
    /// linear.
    ///
    /// The divisions of a reshape cancel in the offset: `i // n = a` and `i % n = b` become `i = a * n + b`.
    fn merge_reshaped_dimensions(&mut self, shape: &[Index]) {
        let is_curved = |equation: &Index| self.linear_terms(equation).is_none();
        let Some(first) = self.equations.iter().position(is_curved) else { return };
        let last = self.equations.iter().rposition(is_curved).unwrap_or(first);
        let offset = Index::offset(&self.equations[first..=last], &shape[first..=last]);
        if !is_curved(&offset) {
            self.equations.splice(first..=last, [offset]);
        }
    }

    /// The first unknown that an equation divides by a positive size, and that divisor.
    fn divided_unknown(&self) -> Option<(Unknown, Index)> {
        for atom in self.equations.iter().flat_map(Index::outer_atoms) {
            // A divisor that may be 0 is left alone: the quotient would be 0, so the axis would have to be empty.
            if let Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor) = atom
                && let Some(unknown) = self.unknowns.iter().find(|unknown| dividend.as_var() == Some(unknown.var))
                && divisor.vars().is_empty()
                && self.facts().proves(&(divisor - 1))
            {
                return Some((unknown.clone(), divisor.clone()));
            }
        }
        None
    }

    /// Replaces `unknown` by `quotient * divisor + remainder`, for two new unknowns, so that its divisions simplify.
    fn split(&mut self, unknown: &Unknown, divisor: &Index) {
        let Unknown { var, extent } = unknown;
        let quotient_count = extent.exact_div(divisor).unwrap_or_else(|| extent.ceil_div(divisor.greater(1)));
        let quotient = self.new_unknown(quotient_count);
        let remainder = self.new_unknown(divisor.clone());
        self.assign(*var, extent, &(quotient * divisor + remainder));
        let mut facts = self.facts();
        facts.assume(&(divisor - 1));
        for equation in &mut self.equations {
            *equation = facts.simplify(equation);
        }
    }

    /// Eliminates unknowns with `equation`. Gives `None` if it is not linear, or if the sign of a slope is not known.
    fn solve(&mut self, equation: Index) -> Option<()> {
        let equation = self.with_positive_slopes(equation)?;
        let mut terms = self.linear_terms(&equation)?;
        let facts = self.facts();
        // The equation says that the terms add up to `total`.
        let mut total = -terms.iter().fold(equation, |rest, term| rest.with(term.var, 0));
        while !terms.is_empty() {
            let Some(position) = terms.iter().position(|term| is_top_digit(term, &terms, &facts)) else {
                self.solve_window(terms, &total);
                return Some(());
            };
            let LinearTerm { var, extent, slope } = terms.remove(position);
            self.assign(var, &extent, &total.floor_div(&slope));
            total = total.floor_mod(slope);
        }
        // What is left of the total must be 0.
        self.conditions.extend([-&total, total]);
        Some(())
    }

    /// The equation after each unknown with a negative slope is replaced by its mirror image, `extent - 1 - unknown`.
    fn with_positive_slopes(&mut self, mut equation: Index) -> Option<Index> {
        let facts = self.facts();
        for LinearTerm { var, extent, slope } in self.linear_terms(&equation)? {
            if facts.proves(&(&slope - 1)) {
                continue;
            }
            if !facts.proves(&(-slope - 1)) {
                return None;
            }
            let mirrored = &extent - 1 - self.new_unknown(extent.clone());
            equation = equation.with(var, &mirrored);
            self.assign(var, &extent, &mirrored);
        }
        Some(equation)
    }

    /// Solves an equation that several points meet, as in a window. The axis that reaches furthest follows from the
    /// others, which remain. That leaves the fewest points.
    fn solve_window(&mut self, mut terms: Vec<LinearTerm>, total: &Index) {
        // Of axes with run-time sizes, the first is taken to be the longest, since a window's taps come after its
        // place.
        terms.reverse();
        let reach =
            |term: &LinearTerm| Some(term.extent.as_constant()?.saturating_mul(term.slope.as_constant().unwrap_or(1)));
        terms.sort_by_key(|term| reach(term).unwrap_or(Int::MAX));
        let Some(place) = terms.pop() else { return };
        let stride = &place.slope;
        let tap_position = if stride.is(1) { None } else { terms.iter().position(|term| term.slope.is(1)) };
        let tap = tap_position.map(|position| terms.remove(position));
        // The equation is `stride * place + tap = rest`.
        let rest = terms.iter().fold(total.clone(), |rest, term| rest - &term.slope * term.var);
        let mut place_value = rest.floor_div(stride);
        match tap {
            // With a stride, only every `stride`th tap reaches an element, so a shorter unknown replaces the tap.
            Some(tap) => {
                let turn = self.new_unknown(tap.extent.ceil_div(stride));
                self.assign(tap.var, &tap.extent, &(rest.floor_mod(stride) + &turn * stride));
                place_value = place_value - turn;
            }
            None => self.conditions.push(-rest.floor_mod(stride)),
        }
        self.assign(place.var, &place.extent, &place_value);
    }

    /// Numbers the unknowns that remain after the indices of an element of `shape`, and drops needless conditions.
    fn into_preimage(self, shape: &[Index]) -> Preimage {
        let extents: Vec<Index> = self.unknowns.iter().map(|unknown| unknown.extent.clone()).collect();
        let facts = Facts::of_axes(&[shape, &extents].concat());
        let renumbered = |var: Var| {
            let position = self.unknowns.iter().position(|unknown| unknown.var == var)?;
            Some(Index::axis(shape.len() + position))
        };
        let finished = |index: &Index| facts.simplify(&index.substitute(renumbered));
        let point = self.point.iter().map(finished).collect();
        let mut conditions: Vec<Index> = self.conditions.iter().map(finished).collect();
        conditions.retain(|condition| !facts.proves(condition));
        conditions.sort();
        conditions.dedup();
        Preimage { extents, point, conditions, facts }
    }
}

/// Whether one step of `term` is more than the other `terms` can reach together, as for the first digit of a number.
fn is_top_digit(term: &LinearTerm, terms: &[LinearTerm], facts: &Facts) -> bool {
    let mut slack = &term.slope - 1;
    for other in terms.iter().filter(|other| other.var != term.var) {
        slack = slack - (&other.extent - 1) * &other.slope;
    }
    facts.proves(&slack)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every point of a box with these extents.
    fn points(extents: &[Index]) -> Vec<Vec<Int>> {
        let count: Int = extents.iter().map(Index::constant).product();
        (0..count).map(|number| Index::unravel(&number.into(), extents).iter().map(Index::constant).collect()).collect()
    }

    fn values(indices: &[Index], point: &[Int]) -> Vec<Int> {
        indices.iter().map(|index| index.evaluate(point)).collect()
    }

    /// Checks that the preimage of each element has exactly the points that read the element, once each.
    fn check(domain: &[Int], indices: &[Index], shape: &[Int]) {
        let domain: Vec<Index> = domain.iter().copied().map(Index::from).collect();
        let shape: Vec<Index> = shape.iter().copied().map(Index::from).collect();
        let preimage = preimage(&domain, indices, &shape).unwrap();
        for element in points(&shape) {
            let mut readers = points(&domain);
            readers.retain(|point| values(indices, point) == element);
            let mut found = Vec::new();
            for unknowns in points(&preimage.extents) {
                let variables = [element.clone(), unknowns].concat();
                if values(&preimage.conditions, &variables).iter().all(|&slack| slack >= 0) {
                    found.push(values(&preimage.point, &variables));
                }
            }
            found.sort();
            assert_eq!(found, readers, "element {element:?} of a read at {indices:?}");
        }
    }

    #[test]
    fn a_preimage_has_the_points_that_read_its_element() {
        let i = Index::axis(0);
        let k = Index::axis(1);
        // A window, a strided window, and a dilated window that runs backwards.
        check(&[6, 3], &[&i + &k], &[8]);
        check(&[4, 3], &[&i * 2 + &k], &[10]);
        check(&[5, 3], &[&i - &k * 2 + 4], &[9]);
        // A repeat, a reshape, and a diagonal.
        check(&[7], &[i.floor_div(3)], &[3]);
        check(&[12], &[i.floor_div(4), i.floor_mod(4)], &[3, 4]);
        check(&[3, 2], &[i.clone(), i.clone()], &[3, 3]);
    }

    #[test]
    fn a_product_of_axes_is_not_inverted() {
        assert!(preimage(&[3.into(), 3.into()], &[Index::axis(0) * Index::axis(1)], &[5.into()]).is_none());
    }
}
