//! The tables of a draft's variables and buffers.

use std::ops::{self, IndexMut};

use rustc_hash::FxHashMap;
use tenweft_abi::DType;
use tenweft_te::Tensor;
use tenweft_te::ir::{Index, Var};

use crate::Schedule;
use crate::lower::ir::{Access, BufferId, Label};

/// A draft's variables, by their numbers.
#[derive(Default)]
pub(crate) struct Variables(Vec<Variable>);

struct Variable {
    name: Label,
    limit: Index,
}

impl Variables {
    /// Adds a variable that stays below `limit`, which may depend on run-time sizes but not on other variables.
    pub fn add(&mut self, name: &str, limit: Index) -> Var {
        self.0.push(Variable { name: Label(name.to_owned()), limit });
        Var(self.0.len() as u64 - 1)
    }

    pub fn limit(&self, var: Var) -> &Index {
        &self.0[var.0 as usize].limit
    }

    pub fn name(&self, var: Var) -> &Label {
        &self.0[var.0 as usize].name
    }

    pub fn names(&self) -> Vec<Label> {
        self.0.iter().map(|variable| variable.name.clone()).collect()
    }
}

/// A buffer with dimensions.
pub(crate) struct DraftBuffer {
    pub name: Label,
    pub dtype: DType,
    pub shape: Vec<Index>,
    /// Set for a whole tensor in memory. Reads of an attached stage name such a buffer until `attach` redirects them.
    pub tensor: Option<Tensor>,
    /// See [`Buffer::padded`](crate::ir::Buffer::padded).
    pub padded: bool,
    /// See [`Buffer::prefetched`](crate::ir::Buffer::prefetched).
    pub prefetched: bool,
    /// The buffer is in a GPU's shared memory.
    pub is_shared: bool,
    /// How many threads share out the elements among their registers. Only the fragments of a matrix instruction have several.
    pub holders: usize,
}

/// A draft's buffers, by their ids.
#[derive(Default)]
pub(crate) struct Buffers {
    all: Vec<DraftBuffer>,
    by_tensor: FxHashMap<Tensor, BufferId>,
}

impl Buffers {
    pub fn add(&mut self, name: &str, dtype: DType, shape: Vec<Index>) -> BufferId {
        self.all.push(DraftBuffer {
            name: Label(name.to_owned()),
            dtype,
            shape,
            tensor: None,
            padded: false,
            prefetched: false,
            is_shared: false,
            holders: 1,
        });
        BufferId(self.all.len() - 1)
    }

    /// The buffer that stands for all of `tensor`. A tensor that is updated in place has the buffer of the update.
    pub fn whole(&mut self, schedule: &Schedule, tensor: &Tensor) -> BufferId {
        let tensor = schedule[schedule.id_of(tensor)].updated_by.as_ref().unwrap_or(tensor);
        if let Some(&id) = self.by_tensor.get(tensor) {
            return id;
        }
        let id = self.add(tensor.name(), tensor.dtype(), tensor.extents());
        self[id].tensor = Some(tensor.clone());
        self.by_tensor.insert(tensor.clone(), id);
        id
    }

    /// Adds a padded buffer for each of the `originals`, with a dimension for each of `dimensions`.
    ///
    /// Returns the accesses to the new buffers at those variables.
    pub fn add_like(
        &mut self,
        originals: &[Access],
        suffix: &str,
        dimensions: &[Var],
        vars: &Variables,
    ) -> Vec<Access> {
        let shape: Vec<Index> = dimensions.iter().map(|&var| vars.limit(var).greater(1)).collect();
        let mut accesses = Vec::new();
        for original in originals {
            let original = &self[original.buffer];
            let name = format!("{}_{suffix}", original.name.0.trim_end_matches("_tile"));
            let id = self.add(&name, original.dtype, shape.clone());
            self[id].padded = true;
            accesses.push(Access::new(id, dimensions.iter().map(|&var| var.into()).collect()));
        }
        accesses
    }

    pub fn iter(&self) -> impl Iterator<Item = &DraftBuffer> {
        self.all.iter()
    }
}

impl ops::Index<BufferId> for Buffers {
    type Output = DraftBuffer;

    fn index(&self, id: BufferId) -> &DraftBuffer {
        &self.all[id.0]
    }
}

impl IndexMut<BufferId> for Buffers {
    fn index_mut(&mut self, id: BufferId) -> &mut DraftBuffer {
        &mut self.all[id.0]
    }
}

/// The buffers that `accesses` touch.
pub(super) fn buffers_of(accesses: &[Access]) -> Vec<BufferId> {
    accesses.iter().map(|access| access.buffer).collect()
}

/// The `accesses`, with `value` in place of `var`.
pub(super) fn accesses_at(accesses: &[Access], var: Var, value: &Index) -> Vec<Access> {
    accesses.iter().map(|access| access.map(|index| index.with(var, value))).collect()
}
