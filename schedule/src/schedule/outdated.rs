//! Tells a trace that an earlier release printed, for operators that had other stages then, from a trace with a mistake.
//!
//! The first kind must not stop a program that used to work. The second kind must give its error.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::{Schedule, Trace};

impl Trace {
    /// The stages that the program no longer has, if the trace was printed for this program. Otherwise none.
    ///
    /// `plain` is the schedule that the trace starts from.
    pub(super) fn removed_stages(&self, plain: &Schedule) -> Vec<&str> {
        let mut named = self.stages_of_graph().unwrap_or_default();
        let is_for_this_program = named.iter().any(|name| plain.names.contains_key(*name) || is_helper(name, plain));
        named.retain(|name| is_for_this_program && !plain.names.contains_key(*name) && !is_misspelled(name, plain));
        Vec::from_iter(named)
    }

    /// The stages that the trace names and does not make. `None` unless it has its heading and names all its results, as a
    /// printed trace does.
    fn stages_of_graph(&self) -> Option<BTreeSet<&str>> {
        let mut is_printed = self.has_heading();
        let mut made = FxHashSet::default();
        let mut named = BTreeSet::new();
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

/// Whether a name is that of a stage with a suffix. Operators name their helper stages so, as in `y_sum`.
fn is_helper(name: &str, plain: &Schedule) -> bool {
    name.match_indices('_').any(|(end, _)| plain.names.contains_key(&name[..end]))
}

/// Whether a name is one slip of the fingers from a stage's name. Helpers, and namesakes with other numbers, do not count.
fn is_misspelled(name: &str, plain: &Schedule) -> bool {
    let without_number = |name: &str| name.trim_end_matches(|character: char| character.is_ascii_digit()).to_owned();
    let is_one_slip_from =
        |other: &String| strsim::damerau_levenshtein(name, other) == 1 && without_number(name) != without_number(other);
    !is_helper(name, plain) && plain.names.keys().any(is_one_slip_from)
}
