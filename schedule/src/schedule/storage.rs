//! The primitives that shape the buffer of a stage that is computed inside another.

use tenweft_abi::{Error, Result, bail, ensure};
use tenweft_te::Tensor;

use super::{Loop, LoopId, Nest, Placement, Schedule, Scope, StageId};

/// More would not fit in shared memory with tiles of any use.
const MAX_SLOTS: usize = 8;
/// A page. Padding is for banks and cache sets, which repeat sooner.
const MAX_ALIGNMENT: usize = 4096;

/// A buffer that is laid out by `nest`, where the stride of `padded` is `offset` more than a multiple of `factor`.
#[derive(Clone)]
pub(crate) struct Alignment {
    pub nest: Nest,
    pub padded: LoopId,
    pub factor: usize,
    pub offset: usize,
}

impl Schedule {
    /// Pads a stage's buffer, so that the stride of a loop is `offset` elements more than a multiple of `factor`.
    ///
    /// That spreads a column over the banks of shared memory. It also fixes the layout, in the order that the stage's
    /// loops have now: later primitives change only how the buffer is filled. A stage that is stored whole stays row-major.
    ///
    /// ```text
    /// tile[i * 32 + j]        tile[i * 33 + j]      # storage_align(i, 32, 1)
    /// ```
    pub fn storage_align(&mut self, padded: Loop, factor: usize, offset: usize) -> Result<()> {
        self.primitive("storage_align", |s| {
            s.locate_real(padded)?;
            let (stage, name) = (&s[padded.stage], s.loop_name(padded));
            ensure!(!stage.nest[padded.id].reduces, "`{name}` is a reduction, so it has no stride in the buffer");
            ensure!(stage.alignment.is_none(), "the layout of `{}` is fixed already", stage.name);
            ensure!(
                offset < factor && factor <= MAX_ALIGNMENT,
                "the factor of `{name}` must be above the offset, and at most {MAX_ALIGNMENT}"
            );
            if stage.placement == Placement::Root {
                let message = format!("`{}` is stored whole, in row-major order", stage.name);
                return Err(Error::invalid(message).help("use `compute_at` or `cache_read` first"));
            }
            let alignment = Alignment { nest: stage.nest.clone(), padded: padded.id, factor, offset };
            s.edit(padded.stage).alignment = Some(alignment);
            Ok(((), format!("{name} {factor} {offset}")))
        })
    }

    /// Gives a shared cache room for two iterations of its loop, and fills the next while this one is read.
    ///
    /// From `sm_80` on, a plain copy then goes straight to shared memory, and holds up no thread. A CPU ignores it.
    ///
    /// ```text
    /// for ko:                     fill(tile[0], 0)
    ///   fill(tile, ko); barrier   for ko:
    ///   read(tile); barrier         barrier; fill(tile[(ko + 1) % 2], ko + 1); read(tile[ko % 2])
    /// ```
    pub fn double_buffer(&mut self, cache: impl AsRef<Tensor>) -> Result<()> {
        self.primitive("double_buffer", |s| Ok(((), s.set_slots(cache.as_ref(), 2)?)))
    }

    /// [`Self::double_buffer`] with room for 2 to 8 iterations. Such caches at one loop all get the largest number.
    pub fn multi_buffer(&mut self, cache: impl AsRef<Tensor>, slots: usize) -> Result<()> {
        self.primitive("multi_buffer", |s| Ok(((), format!("{} {slots}", s.set_slots(cache.as_ref(), slots)?))))
    }

    /// Gives the cache's name.
    fn set_slots(&mut self, cache: &Tensor, slots: usize) -> Result<String> {
        let id = self.computed(cache)?;
        let name = self[id].name.clone();
        ensure!(self[id].scope == Some(Scope::Shared), "`{name}` is not a shared cache");
        ensure!((2..=MAX_SLOTS).contains(&slots), "`{name}` can have 2 to {MAX_SLOTS} slots, not {slots}");
        self.checked(&[id], |s| s.edit(id).slots = slots).map(|()| name)
    }

    /// What is filled ahead cannot wait for anything that its own iteration computes.
    pub(super) fn verify_slots(&self, id: StageId) -> Result<()> {
        let stage = &self[id];
        if stage.slots == 1 || stage.placement == Placement::Root {
            return Ok(());
        }
        let beside = self.sources(id).into_iter().map(|source| self.id_of(&source));
        match beside.filter(|&it| self[it].placement == stage.placement).chain(stage.attached.iter().copied()).min() {
            Some(late) => bail!("`{}` is filled ahead, before `{}` is computed for it", stage.name, self[late].name),
            None => Ok(()),
        }
    }
}
