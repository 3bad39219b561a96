//! The primitives that shape the buffer of a stage that is computed inside another.

use tenweft_abi::{Error, Result, bail, ensure};
use tenweft_te::Tensor;

use super::{Loop, LoopId, Nest, Placement, Schedule, Scope, StageId};

/// More slots would not fit in shared memory with tiles of any use.
const MAX_SLOTS: usize = 8;
/// Padding is for memory banks and cache sets, which repeat within a page.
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
        self.primitive("storage_align", |schedule| {
            schedule.locate_real(padded)?;
            let stage = &schedule[padded.stage];
            let name = schedule.loop_name(padded);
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
            schedule.edit(padded.stage).alignment = Some(alignment);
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
        self.primitive("double_buffer", |schedule| {
            let id = schedule.set_slots(cache.as_ref(), 2)?;
            Ok(((), schedule[id].name.clone()))
        })
    }

    /// [`Self::double_buffer`] with room for 2 to 8 iterations. Such caches at one loop all get the largest number.
    pub fn multi_buffer(&mut self, cache: impl AsRef<Tensor>, slots: usize) -> Result<()> {
        self.primitive("multi_buffer", |schedule| {
            let id = schedule.set_slots(cache.as_ref(), slots)?;
            Ok(((), format!("{} {slots}", schedule[id].name)))
        })
    }

    fn set_slots(&mut self, cache: &Tensor, slots: usize) -> Result<StageId> {
        let id = self.computed(cache)?;
        let name = &self[id].name;
        ensure!(self[id].scope == Some(Scope::Shared), "`{name}` is not a shared cache");
        ensure!((2..=MAX_SLOTS).contains(&slots), "`{name}` can have 2 to {MAX_SLOTS} slots, not {slots}");
        self.checked(&[id], |schedule| schedule.edit(id).slots = slots)?;
        Ok(id)
    }

    /// A cache that is filled an iteration ahead cannot read a stage that is computed at the same loop, or inside the cache.
    pub(super) fn verify_slots(&self, id: StageId) -> Result<()> {
        let cache = &self[id];
        if cache.slots == 1 || cache.placement == Placement::Root {
            return Ok(());
        }
        let sources = self.sources(id).into_iter().map(|source| self.id_of(&source));
        let at_same_loop = sources.filter(|&source| self[source].placement == cache.placement);
        match at_same_loop.chain(cache.attached.iter().copied()).min() {
            Some(late) => bail!("`{}` is filled ahead, before `{}` is computed for it", cache.name, self[late].name),
            None => Ok(()),
        }
    }
}
