//! Fills caches some iterations ahead of the one that reads them, in a ring of slots.

use tenweft_te::ir::{Index, Var};

use super::draft::Draft;
use super::instance::Instance;
use super::ir::{BufferId, For, LoopKind, Stmt, Sync};
use super::levels::Level;

/// The caches of one loop that have several slots.
pub(super) struct Prefetch {
    pub var: Var,
    pub slots: usize,
    /// For how many iterations after its own a slot may still be read, by matrix products that nobody has waited for.
    pub lag: usize,
    pub buffers: Vec<BufferId>,
    /// Fills them for the iteration `var`.
    pub fill: Vec<Stmt>,
}

impl Prefetch {
    /// `None` unless the level is a real loop on a GPU, with such caches.
    pub fn new(draft: &Draft<'_>, instance: &Instance<'_>, level: &Level) -> Option<Self> {
        let var = level.var.filter(|_| level.kind.is_some() && draft.target.is_gpu())?;
        let attached = draft.schedule.attached_at(instance.stage, level.source?);
        let counts = || attached.iter().map(|&id| draft.schedule[id].slots);
        let slots = counts().max().filter(|&slots| slots > 1)?;
        let lag = usize::from(instance.is_asynchronous() && slots > 2 && counts().all(|slots| slots > 1));
        Some(Self { var, slots, lag, buffers: Vec::new(), fill: Vec::new() })
    }

    /// The loop, with the fills. One barrier in each iteration publishes a slot, and frees the one that is filled next.
    pub fn around(self, draft: &mut Draft<'_>, mut own: For) -> Stmt {
        let ahead = self.slots - 1 - self.lag;
        // Every iteration commits a group, even an empty one, so that their count tells which has landed.
        let fill = |iteration: Index| {
            let fill = Stmt::substituted(&self.fill, &|var| (var == self.var).then(|| iteration.clone()));
            [Stmt::guarded([&own.end - 1 - &iteration], fill), vec![Stmt::Sync(Sync::CommitCopies)]].concat()
        };
        let first = draft.var("ahead", ahead.into());
        let start =
            For { var: first, start: 0.into(), end: ahead.into(), kind: LoopKind::Serial, body: fill(first.into()) };
        let next = fill(Index::from(self.var) + ahead);
        own.body = [vec![Stmt::Sync(Sync::AwaitCopies(ahead - 1)), Stmt::BARRIER], next, own.body].concat();
        let mut body = vec![Stmt::For(start), Stmt::For(own)];
        body.extend((self.lag > 0).then_some(Stmt::Sync(Sync::AwaitProducts(0))));
        body.push(Stmt::BARRIER);
        Stmt::Allocate { buffers: self.buffers, body }
    }
}
