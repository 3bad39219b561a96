//! The state of one kernel while its loop nests are built.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{DType, Error, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{Facts, Index, Var};

use super::ir::{BufferId, Label, Stmt};
use crate::Schedule;
use crate::schedule::StageId;

/// A buffer with dimensions.
pub(super) struct DraftBuffer {
    pub name: Label,
    pub dtype: DType,
    pub shape: Vec<Index>,
    /// Set for a whole tensor in memory. Reads of an attached stage name it this way until they are redirected.
    pub tensor: Option<Tensor>,
    pub padded: bool,
    /// It is in a GPU's shared memory.
    pub is_shared: bool,
    pub prefetched: bool,
    /// How many threads share out its elements among their registers, as tensor cores have them.
    pub holders: usize,
}

/// A loop nest that becomes one launch.
pub(super) struct Task {
    /// The stage that it computes or caches.
    pub stage: StageId,
    pub grid: Vec<Var>,
    pub threads: [Option<Var>; 3],
    pub body: Vec<Stmt>,
}

pub(super) struct Draft<'a> {
    pub schedule: &'a Schedule,
    pub target: &'a Target,
    pub buffers: Vec<DraftBuffer>,
    /// Each variable's name, and a limit on it that depends on sizes alone.
    pub vars: Vec<(Label, Index)>,
    /// The limits of the loops around the code that is being built.
    pub facts: Facts,
    /// The variables of the block's threads along x, y and z. `facts` does not have them.
    pub threads: [Option<Var>; 3],
    /// Conditions that every iteration of the loops so far meets, whatever its region: those that cut off splits' tails.
    /// All instances have the same threads, so one that uses a thread holds only for its owner.
    pub tails: Vec<(Index, Option<usize>)>,
    /// The nests that fill global caches, each before those that it reads.
    pub fills: Vec<Task>,
    /// Why the schedule cannot be lowered, if it cannot.
    pub refusal: Option<Error>,
    /// How many stage instances there are so far.
    pub owners: usize,
    /// The stages that compute whole tiles, past any tail, and so need whole tiles of their caches.
    pub unguarded: FxHashSet<StageId>,
    by_tensor: FxHashMap<Tensor, BufferId>,
}

impl<'a> Draft<'a> {
    pub fn new(schedule: &'a Schedule, target: &'a Target) -> Self {
        let (buffers, vars, tails, fills) = Default::default();
        Self {
            schedule,
            target,
            buffers,
            vars,
            facts: Facts::default(),
            threads: [None; 3],
            tails,
            fills,
            refusal: None,
            owners: 0,
            unguarded: FxHashSet::default(),
            by_tensor: FxHashMap::default(),
        }
    }

    pub fn var(&mut self, name: &str, limit: Index) -> Var {
        self.vars.push((Label(name.to_owned()), limit));
        Var(self.vars.len() as u64 - 1)
    }

    pub fn limit(&self, var: Var) -> &Index {
        &self.vars[var.0 as usize].1
    }

    /// The threads of the block along one of x, y and z.
    pub fn width(&self, axis: usize) -> usize {
        self.threads[axis].map_or(1, |thread| self.limit(thread).constant() as usize)
    }

    pub fn buffer(&mut self, name: String, dtype: DType, shape: Vec<Index>, padded: bool) -> BufferId {
        self.buffers.push(DraftBuffer {
            name: Label(name),
            dtype,
            shape,
            tensor: None,
            padded,
            is_shared: false,
            prefetched: false,
            holders: 1,
        });
        BufferId(self.buffers.len() - 1)
    }

    /// The buffer that stands for all of `tensor`.
    pub fn whole(&mut self, tensor: &Tensor) -> BufferId {
        let tensor = self.schedule[self.schedule.id_of(tensor)].updated_by.as_ref().unwrap_or(tensor);
        if let Some(&id) = self.by_tensor.get(tensor) {
            return id;
        }
        let id = self.buffer(tensor.name().to_owned(), tensor.dtype(), tensor.extents(), false);
        self.buffers[id.0].tensor = Some(tensor.clone());
        self.by_tensor.insert(tensor.clone(), id);
        id
    }

    /// Runs `build` with other facts.
    pub fn knowing<T>(&mut self, facts: Facts, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.facts, facts);
        let built = build(self);
        self.facts = outer;
        built
    }

    /// Runs `build` inside loops over `vars`.
    pub fn within<T>(&mut self, vars: &[Var], build: impl FnOnce(&mut Self) -> T) -> T {
        let mut facts = self.facts.clone();
        vars.iter().for_each(|&var| facts.declare(var, &0.into(), self.limit(var)));
        self.knowing(facts, build)
    }
}
