//! Puts barriers around the reads of buffers that a block's threads fill together.
//!
//! ```text
//! fill a
//! fill b
//! barrier         publishes both buffers
//! read a and b
//! barrier         keeps the next iteration's fills from overtaking the reads
//! ```

use crate::lower::ir::{BufferId, Stmt};

/// Returns `fill` and then `body`, which reads `buffers`. Buffers that are filled side by side share both barriers.
pub(crate) fn fill_then_read(fill: Vec<Stmt>, buffers: &[BufferId], body: Vec<Stmt>) -> Vec<Stmt> {
    let reads = |stmt: &Stmt| stmt.inner_blocks().iter().any(|block| buffers.iter().any(|&buffer| block.reads(buffer)));
    let first_barrier_or_read =
        Stmt::straight_line(&body).into_iter().find(|&stmt| *stmt == Stmt::BARRIER || reads(stmt));
    let is_published = first_barrier_or_read == Some(&Stmt::BARRIER);
    let is_released = Stmt::ends_with_barrier(&body);

    let mut all = fill;
    if !is_published {
        all.push(Stmt::BARRIER);
    }
    all.extend(body);
    if !is_released {
        all.push(Stmt::BARRIER);
    }
    all
}
