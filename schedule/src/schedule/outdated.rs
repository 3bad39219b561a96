//! Tells a trace that an earlier release printed, for operators that had other stages then, from a trace with a mistake.
//!
//! The first kind must not stop a program that used to work. The second kind must give its error.

use rustc_hash::FxHashSet;

use super::{Schedule, Trace};

impl Trace {
    /// Whether the trace was printed for this program, and names a stage that the program no longer has.
    ///
    /// `plain` is the schedule that the trace starts from.
    pub(super) fn is_outdated(&self, plain: &Schedule) -> bool {
        let Some(named) = self.stages_of_graph() else { return false };
        let (present, missing): (Vec<&str>, Vec<&str>) =
            named.into_iter().partition(|name| plain.names.contains_key(*name));
        !present.is_empty() && missing.iter().any(|name| !is_misspelled(name, plain))
    }

    /// The stages that the trace names and does not make. `None` unless it has its heading and names all its results, as a
    /// printed trace does.
    fn stages_of_graph(&self) -> Option<FxHashSet<&str>> {
        let mut is_printed = self.has_heading();
        let mut made = FxHashSet::default();
        let mut named = FxHashSet::default();
        let outcome = self.visit_steps(|step| {
            is_printed &= step.results.len() == step.usage().results.len();
            for word in step.stages_and_loops().filter(|word| !made.contains(word)) {
                let stage = word.split(['.', ':']).next().unwrap_or(word);
                if !made.contains(stage) {
                    named.insert(stage);
                }
            }
            made.extend(step.results);
            Ok(())
        });
        (outcome.is_ok() && is_printed).then_some(named)
    }
}

/// Whether a name is one slip of the fingers from a stage's name, and is not a name that an operator might have given.
///
/// Operators name a helper stage after a tensor, as in `y_sum`, and namesakes differ in a number.
fn is_misspelled(name: &str, plain: &Schedule) -> bool {
    let is_helper = name.match_indices('_').any(|(end, _)| plain.names.contains_key(&name[..end]));
    let without_number = |name: &str| name.trim_end_matches(|character: char| character.is_ascii_digit()).to_owned();
    let is_one_slip_from =
        |other: &String| strsim::damerau_levenshtein(name, other) == 1 && without_number(name) != without_number(other);
    !is_helper && plain.names.keys().any(is_one_slip_from)
}
