//! Binds a module's params: keeps those that calls read as they are, and runs the plan's preparations on the rest.
//!
//! Both results are shared with other modules that are bound to the same arrays, and nothing that no call reads is kept.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use tenweft_abi::plan::{Sizes, Storage};
use tenweft_abi::{DType, Plan, Result, byte_count};

use super::sharing::{Kept, Made};
use crate::array::NdArray;
use crate::collective::Agenda;
use crate::device::{Kernels, Location};
use crate::os;
use crate::walker::{Buffers, Route, Walker};

/// Packing this much takes far longer than giving back the memory that compiling has freed, which would add to the peak.
const LARGE_MODEL_BYTES: usize = 32 << 20;

/// What calls read of a module's params. An array that no call reads is `None`.
pub(super) struct Bound {
    /// The sizes that the params give. The rest are unknown.
    pub sizes: Sizes,
    /// The params, and then the constants.
    pub params: Vec<Option<Kept>>,
    /// The slots of the bind phase.
    pub slots: Vec<Option<Kept>>,
}

impl Bound {
    pub fn param_address(&self, position: usize) -> usize {
        self.params[position].as_ref().map_or(0, |kept| kept.array().address())
    }

    pub fn slot_address(&self, slot: usize) -> usize {
        self.slots[slot].as_ref().map_or(0, |kept| kept.array().address())
    }
}

/// Checks the `params`, which are in the signature's order, and binds them and the plan's constants.
pub(super) fn bind(plan: &Plan, kernels: &Arc<dyn Kernels>, location: Location, params: &[&NdArray]) -> Result<Bound> {
    let sizes = plan.signature.solve_params(params)?;
    let constants: Vec<NdArray> = plan.constants.iter().cloned().map(NdArray::from_shared_host).collect();
    let given: Vec<&NdArray> = params.iter().copied().chain(&constants).collect();

    let read_by_calls: HashSet<Storage> = plan.call.storages().collect();
    let mut bound = Bound { sizes, params: Vec::new(), slots: vec![None; plan.bind.slots.len()] };
    for (position, array) in given.iter().enumerate() {
        let is_kept = read_by_calls.contains(&Storage::Param(position));
        bound.params.push(if is_kept { Some(Kept::of(array, location)?) } else { None });
    }

    // A part needs room for both its sources and its results, so the largest go first, while little else is held.
    let mut parts = Part::all(plan, &read_by_calls);
    parts.sort_by_cached_key(|part| Reverse(part.source_bytes(&given)));
    if parts.iter().map(|part| part.source_bytes(&given)).sum::<usize>() >= LARGE_MODEL_BYTES {
        os::release_freed_memory();
    }
    let mut binder = Binder { plan, kernels, location, given: &given, bound };
    for part in &parts {
        binder.bind_part(part)?;
    }
    Ok(binder.bound)
}

/// Launches of the bind phase that need no others, and what they use, in the order of first use.
struct Part<'a> {
    launches: Range<usize>,
    /// The recipe of the plan's preparation. An exported module of version 1 has none.
    recipe: Option<&'a str>,
    params: Vec<usize>,
    slots: Vec<usize>,
    /// Those of `slots` that calls read. They are the part's results.
    kept_slots: Vec<usize>,
}

impl<'a> Part<'a> {
    fn all(plan: &'a Plan, read_by_calls: &HashSet<Storage>) -> Vec<Self> {
        let mut parts = Vec::new();
        let mut start = 0;
        for preparation in &plan.preparations {
            let end = start + preparation.launches;
            parts.push(Self::new(plan, start..end, Some(&preparation.recipe), read_by_calls));
            start = end;
        }
        if start < plan.bind.launches.len() {
            parts.push(Self::new(plan, start..plan.bind.launches.len(), None, read_by_calls));
        }
        parts
    }

    fn new(plan: &Plan, launches: Range<usize>, recipe: Option<&'a str>, read_by_calls: &HashSet<Storage>) -> Self {
        let mut params = Vec::new();
        let mut slots = Vec::new();
        let mut seen = HashSet::new();
        for argument in plan.bind.launches[launches.clone()].iter().flat_map(|launch| &launch.arguments) {
            if !seen.insert(argument.storage) {
                continue;
            }
            match argument.storage {
                Storage::Param(position) => params.push(position),
                Storage::Bound(slot) => slots.push(slot),
                other => unreachable!("{other:?} is not available when params are bound"),
            }
        }
        let kept_slots = slots.iter().copied().filter(|&slot| read_by_calls.contains(&Storage::Bound(slot))).collect();
        Self { launches, recipe, params, slots, kept_slots }
    }

    fn source_bytes(&self, given: &[&NdArray]) -> usize {
        let sources = self.params.iter().map(|&position| given[position]);
        sources.map(|array| byte_count(array.shape(), array.dtype()).unwrap_or_default()).sum()
    }
}

struct Binder<'a> {
    plan: &'a Plan,
    kernels: &'a Arc<dyn Kernels>,
    location: Location,
    /// The params, and then the constants.
    given: &'a [&'a NdArray],
    bound: Bound,
}

impl Binder<'_> {
    /// Finds the part's results in another module, or else computes them.
    fn bind_part(&mut self, part: &Part<'_>) -> Result<()> {
        let made = match part.recipe {
            Some(recipe) => {
                let recipe = format!("{recipe} {:?}", self.values_from_sizes(part));
                let sources: Vec<&NdArray> = part.params.iter().map(|&position| self.given[position]).collect();
                Made::find_or(recipe, &sources, self.location, || self.compute(part))?
            }
            None => Made::unshared(self.compute(part)?),
        };
        for (position, &slot) in part.kept_slots.iter().enumerate() {
            self.bound.slots[slot] = Some(Kept::new(made.clone(), position));
        }
        Ok(())
    }

    /// All that the run-time sizes decide about a part's results.
    fn values_from_sizes(&self, part: &Part<'_>) -> Vec<Option<i64>> {
        let sizes = &self.bound.sizes;
        let mut values = Vec::new();
        for launch in &self.plan.bind.launches[part.launches.clone()] {
            values.extend(self.plan.kernels[launch.kernel].sizes.iter().map(|&size| Some(sizes[size])));
            let offsets = launch.arguments.iter().filter_map(|argument| argument.sized_offset.as_ref());
            values.extend(offsets.map(|offset| offset.evaluate(sizes)));
        }
        // The slots that are not kept are shared with other parts, whose params have no bearing on this part's results.
        values.extend(part.kept_slots.iter().map(|&slot| self.plan.bind.slots[slot].evaluate(sizes)));
        values
    }

    /// Runs the part's launches, and gives its kept slots.
    fn compute(&self, part: &Part<'_>) -> Result<Vec<NdArray>> {
        let mut addresses = HashMap::new();
        let _uploads = self.place_params(part, &mut addresses)?;
        let mut slots = HashMap::new();
        for &slot in &part.slots {
            let mut array = self.allocate(self.plan.bind.slots[slot].count(&self.bound.sizes)?)?;
            addresses.insert(Storage::Bound(slot), array.address_to_fill()?);
            slots.insert(slot, array);
        }

        let route = Route {
            kernels: &self.plan.kernels,
            phase: &self.plan.bind,
            launches: part.launches.clone(),
            sizes: &self.bound.sizes,
        };
        let mut walker = Walker::new(self.kernels.clone().launcher(), self.location);
        let mut scratch = self.allocate(walker.lay_out(&route)?)?;
        let buffers = Buffers { locate: &|storage| addresses[&storage], scratch: scratch.address_to_fill()? };
        // SAFETY: the params were checked, and the launches write only to their slots, which were allocated just now.
        unsafe { walker.walk(&route, &buffers, &mut Agenda::empty(), None) }?;

        for &position in &part.params {
            self.given[position].release_pages();
        }
        Ok(part.kept_slots.iter().filter_map(|slot| slots.remove(slot)).collect())
    }

    /// Adds the addresses of the part's params on the device. Gives the copies that it had to make, which must outlive them.
    fn place_params(&self, part: &Part<'_>, addresses: &mut HashMap<Storage, usize>) -> Result<Vec<NdArray>> {
        let mut uploads = Vec::new();
        for &position in &part.params {
            let array = self.bound.params[position].as_ref().map_or(self.given[position], Kept::array);
            if array.location() == self.location {
                addresses.insert(Storage::Param(position), array.address());
            } else {
                let upload = array.to_device(self.location)?;
                addresses.insert(Storage::Param(position), upload.address());
                uploads.push(upload);
            }
        }
        Ok(uploads)
    }

    fn allocate(&self, bytes: usize) -> Result<NdArray> {
        NdArray::for_output(&[bytes], DType::U8, self.location).map_err(|error| error.context("packed params"))
    }
}
