//! The pass `rare`: marks the tails that run so seldom that their time in the C compiler matters more than their speed.
//!
//! ```text
//! for i in 0..31: ...             for i in 0..31: ...
//! for i in 31..32: ...            for i in 31..32, rarely: ...
//! ```
//!
//! The pass `transposes` then chooses shorter code there.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Facts, Index, Int, Var};

use crate::lower::ir::{For, Kernel, Stmt};

/// One iteration in this many, or in more, is rare.
const ODDS: Int = 8;

pub(crate) fn run(kernel: &mut Kernel, _: &Target) -> Result<()> {
    let facts = kernel.facts();
    mark(&mut kernel.body, &facts);
    Ok(())
}

/// `facts` has the ranges of the loops around `body`.
fn mark(body: &mut [Stmt], facts: &Facts) {
    let mut long_loops: Vec<Var> = Vec::new();
    for stmt in &*body {
        if let Stmt::For(for_loop) = stmt
            && iterations(for_loop).is_some_and(|count| count >= ODDS - 1)
        {
            long_loops.push(for_loop.var);
        }
    }

    for stmt in body {
        match stmt {
            Stmt::For(for_loop) => {
                // The parts of a loop that was cut have the same variable.
                for_loop.is_rare = iterations(for_loop) == Some(1) && long_loops.contains(&for_loop.var);
                if for_loop.body.iter().any(|inner| inner.as_block().is_none()) {
                    let mut inside = facts.clone();
                    inside.declare(for_loop.var, &for_loop.start, &for_loop.end);
                    mark(&mut for_loop.body, &inside);
                }
            }
            Stmt::If(branch) => {
                branch.seldom_fails = !branch.otherwise.is_empty() && seldom_fails(&branch.condition, facts);
                mark(&mut branch.then, facts);
                mark(&mut branch.otherwise, facts);
            }
            Stmt::Allocate(allocate) => mark(&mut allocate.body, facts),
            _ => {}
        }
    }
}

fn iterations(for_loop: &For) -> Option<Int> {
    (&for_loop.end - &for_loop.start).as_constant()
}

/// Whether `condition` depends on one long loop, and holds in that loop's first iteration and in its last but one.
fn seldom_fails(condition: &Index, facts: &Facts) -> bool {
    let [var] = condition.vars()[..] else { return false };
    let Some(last) = facts.constant_upper_bound(&var.into()) else { return false };
    let holds_at = |value: Int| facts.proves(&condition.with(var, value));
    last >= ODDS - 1 && holds_at(0) && holds_at(last - 1)
}
