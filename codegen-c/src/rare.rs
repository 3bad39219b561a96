//! Finds the tails that run so seldom that their time in the C compiler matters more than their speed.

use tenweft_schedule::ir::{For, Stmt};
use tenweft_te::ir::{Facts, Index, Int};

/// One iteration in so many, or more, is rare.
const ODDS: Int = 8;

/// Whether it is one iteration that was peeled off a long loop among its `siblings`.
pub(crate) fn is_rare_loop(own: &For, siblings: &[Stmt]) -> bool {
    let count = |own: &For| (&own.end - &own.start).as_constant();
    let is_long = |stmt: &Stmt| matches!(stmt, Stmt::For(it) if it.var == own.var && count(it) >= Some(ODDS - 1));
    count(own) == Some(1) && siblings.iter().any(is_long)
}

/// Whether it depends on one long loop, and holds in its first iteration and its last but one.
pub(crate) fn seldom_fails(condition: &Index, facts: &Facts) -> bool {
    let [var] = condition.vars()[..] else { return false };
    let holds_at = |value: Int| facts.proves(&condition.with(var, value));
    facts.maximum(&var.into()).is_some_and(|last| last >= ODDS - 1 && holds_at(0) && holds_at(last - 1))
}
