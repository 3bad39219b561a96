//! Fills caches some iterations ahead of the iteration that reads them, in a ring of slots. With three slots:
//!
//! ```text
//! for k in 0..n:              for ahead in 0..2:
//!   fill cache for k            if ahead < n: fill slot `ahead`
//!   barrier                     commit copies
//!   read cache                for k in 0..n:
//!   barrier                     await copies but 1
//!                               barrier
//!                               if k + 2 < n: fill slot (k + 2) % 3
//!                               commit copies
//!                               read slot k % 3
//!                             barrier
//! ```

use tenweft_te::ir::{Index, Var};

use crate::lower::draft::Draft;
use crate::lower::draft::instance::Instance;
use crate::lower::draft::levels::Level;
use crate::lower::draft::symbols::Variables;
use crate::lower::ir::{BufferId, For, LoopKind, Stmt, Sync};

/// The caches of one loop that have several slots.
pub(in crate::lower::draft) struct Prefetch {
    /// The loop's variable.
    pub var: Var,
    pub slots: usize,
    /// For how many iterations after its own a slot may still be read, by matrix products that nobody has waited for.
    pub lag: usize,
    buffers: Vec<BufferId>,
    /// Fills the buffers for the iteration `var`.
    fill: Vec<Stmt>,
}

impl Prefetch {
    /// Returns `None` unless the level is a real loop on a GPU, and has caches with several slots.
    pub fn new(draft: &Draft<'_>, instance: &Instance<'_>, level: &Level) -> Option<Self> {
        if !draft.target.is_gpu() {
            return None;
        }
        let var = level.loop_var()?;
        let attached = draft.schedule.attached_at(instance.stage, level.source?);
        let slots = attached.iter().map(|&id| draft.schedule[id].slots).max()?;
        if slots <= 1 {
            return None;
        }
        // Products may run into the next iteration if a slot can be spared for them, and no cache is overwritten meanwhile.
        let all_are_rings = attached.iter().all(|&id| draft.schedule[id].slots > 1);
        let lag = if instance.is_asynchronous() && slots > 2 && all_are_rings { 1 } else { 0 };
        Some(Self { lag, ..Self::with_slots(var, slots) })
    }

    /// For a loop whose iterations are done with their slots when they end.
    pub fn with_slots(var: Var, slots: usize) -> Self {
        Self { var, slots, lag: 0, buffers: Vec::new(), fill: Vec::new() }
    }

    /// Takes over a cache. Caches come with consumers first, so each fill goes before the earlier ones.
    pub fn take_over(&mut self, buffers: Vec<BufferId>, fill: Vec<Stmt>) {
        self.buffers.extend(buffers);
        self.fill.splice(..0, fill);
    }

    /// The loop, with the fills. One barrier in each iteration publishes a slot, and frees the slot that is filled next.
    pub fn around(self, mut main_loop: For, vars: &mut Variables) -> Stmt {
        let ahead = self.slots - 1 - self.lag;
        let early = vars.add("ahead", ahead.into());
        let first_fills = For::new(early, ahead.into(), LoopKind::Serial, self.fill_for(early.into(), &main_loop.end));

        let mut opening = vec![Stmt::Sync(Sync::AwaitCopies(ahead - 1)), Stmt::BARRIER];
        opening.extend(self.fill_for(Index::from(self.var) + ahead, &main_loop.end));
        main_loop.body.splice(..0, opening);

        let mut body = vec![Stmt::For(first_fills), Stmt::For(main_loop)];
        if self.lag > 0 {
            body.push(Stmt::Sync(Sync::AwaitProducts(0)));
        }
        body.push(Stmt::BARRIER);
        Stmt::allocate(self.buffers, body)
    }

    /// Every iteration commits a group of copies, even an empty one, so that the count of groups tells which has landed.
    fn fill_for(&self, iteration: Index, end: &Index) -> Vec<Stmt> {
        let fill = Stmt::substituted(&self.fill, &|var| (var == self.var).then(|| iteration.clone()));
        let mut body = Stmt::guarded([end - 1 - &iteration], fill);
        body.push(Stmt::Sync(Sync::CommitCopies));
        body
    }
}
