//! One stage's loops: how they derive from its axes, their order and their modes.

use tenweft_te::ir::{Index, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LoopId(pub usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Serial,
    Unrolled,
    Vectorized,
    Parallel,
}

#[derive(Clone)]
pub(crate) struct LoopInfo {
    pub name: String,
    pub reduces: bool,
    pub mode: Mode,
}

#[derive(Clone, Copy)]
enum Relation {
    Split { parent: LoopId, outer: LoopId, inner: LoopId, factor: usize },
    Fuse { outer: LoopId, inner: LoopId, fused: LoopId },
}

#[derive(Clone)]
pub(crate) struct Nest {
    /// The stage's axes, the loop of one iteration around them, and every loop made since.
    loops: Vec<LoopInfo>,
    relations: Vec<Relation>,
    /// The live loops, outermost first. The first is the one of one iteration.
    pub order: Vec<LoopId>,
}

impl std::ops::Index<LoopId> for Nest {
    type Output = LoopInfo;

    fn index(&self, id: LoopId) -> &LoopInfo {
        &self.loops[id.0]
    }
}

impl Nest {
    pub fn new(stage: &Stage) -> Self {
        let mut nest = Self { loops: Vec::new(), relations: Vec::new(), order: Vec::new() };
        for axis in 0..stage.extents().len() {
            // A reduction starts at `k`.
            let place = if axis < stage.shape.len() { axis } else { axis + 2_usize.saturating_sub(stage.shape.len()) };
            let letter = || "ijklmnpqrstuvw".chars().nth(place).map_or_else(|| format!("x{axis}"), String::from);
            let id = nest.add(stage.axis_names.get(axis).cloned().unwrap_or_else(letter), axis >= stage.shape.len());
            nest.order.push(id);
        }
        let whole = nest.add("whole".to_owned(), false);
        nest.order.insert(0, whole);
        nest
    }

    fn add(&mut self, mut name: String, reduces: bool) -> LoopId {
        while self.loops.iter().any(|other| other.name == name) {
            name.push('_');
        }
        self.loops.push(LoopInfo { name, reduces, mode: Mode::Serial });
        LoopId(self.loops.len() - 1)
    }

    pub fn has(&self, id: LoopId) -> bool {
        id.0 < self.loops.len()
    }

    pub fn position(&self, id: LoopId) -> Option<usize> {
        self.order.iter().position(|&live| live == id)
    }

    pub fn innermost(&self) -> LoopId {
        self.order[self.order.len() - 1]
    }

    /// Whether no primitive has changed it.
    pub fn is_plain(&self) -> bool {
        self.relations.is_empty()
            && self.order[1..].is_sorted_by_key(|id| id.0)
            && self.loops.iter().all(|it| it.mode == Mode::Serial)
    }

    pub fn set_mode(&mut self, id: LoopId, mode: Mode) {
        self.loops[id.0].mode = mode;
    }

    pub fn split(&mut self, position: usize, factor: usize) -> (LoopId, LoopId) {
        let parent = self.order[position];
        let LoopInfo { name, reduces, .. } = self[parent].clone();
        let (outer, inner) = (self.add(format!("{name}o"), reduces), self.add(format!("{name}i"), reduces));
        self.relations.push(Relation::Split { parent, outer, inner, factor });
        self.order.splice(position..=position, [outer, inner]);
        (outer, inner)
    }

    /// Fuses the loop at `position` with the next.
    pub fn fuse(&mut self, position: usize) -> LoopId {
        let (outer, inner) = (self.order[position], self.order[position + 1]);
        let fused = self.add(format!("{}{}", self[outer].name, self[inner].name), self[outer].reduces);
        self.relations.push(Relation::Fuse { outer, inner, fused });
        self.order.splice(position..=position + 1, [fused]);
        fused
    }

    /// The most iterations of every loop, given the extents of the axes.
    pub fn extents(&self, axes: &[Index]) -> Vec<Index> {
        let mut extents = axes.to_vec();
        extents.resize(self.loops.len(), 1.into());
        for relation in &self.relations {
            match *relation {
                Relation::Split { parent, outer, inner, factor } => {
                    let whole = extents[parent.0].clone();
                    extents[outer.0] = whole.ceil_div(factor);
                    extents[inner.0] = if whole.as_constant().is_some() { whole.lesser(factor) } else { factor.into() };
                }
                Relation::Fuse { outer, inner, fused } => extents[fused.0] = &extents[outer.0] * &extents[inner.0],
            }
        }
        extents
    }

    /// Fills in the `values` of all loops from those of the live ones. Gives the conditions that cut off each split's tail.
    pub fn derive_axes(&self, values: &mut [Index], extents: &[Index]) -> Vec<Index> {
        let mut conditions = Vec::new();
        for relation in self.relations.iter().rev() {
            match *relation {
                Relation::Split { parent, outer, inner, factor } => {
                    values[parent.0] = &values[outer.0] * factor + &values[inner.0];
                    if &extents[outer.0] * &extents[inner.0] != extents[parent.0] {
                        conditions.push(&extents[parent.0] - 1 - &values[parent.0]);
                    }
                }
                Relation::Fuse { outer, inner, fused } => {
                    values[outer.0] = values[fused.0].floor_div(&extents[inner.0]);
                    values[inner.0] = values[fused.0].floor_mod(&extents[inner.0]);
                }
            }
        }
        conditions
    }

    /// The values of the live loops at which the axes have these values.
    pub fn coordinates(&self, axes: &[Index], extents: &[Index]) -> Vec<Index> {
        let mut values = axes.to_vec();
        values.resize(self.loops.len(), 0.into());
        for relation in &self.relations {
            match *relation {
                Relation::Split { parent, outer, inner, .. } if extents[outer.0].is(1) => {
                    values[inner.0] = values[parent.0].clone()
                }
                Relation::Split { parent, outer, inner, factor } => {
                    values[outer.0] = values[parent.0].floor_div(factor);
                    values[inner.0] = values[parent.0].floor_mod(factor);
                }
                Relation::Fuse { outer, inner, fused } => {
                    values[fused.0] = &values[outer.0] * &extents[inner.0] + &values[inner.0]
                }
            }
        }
        self.order.iter().map(|id| values[id.0].clone()).collect()
    }
}
