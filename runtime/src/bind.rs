//! Binds a module's params: keeps those that calls read as they are, and runs the plan's preparations on the rest.
//!
//! Both are shared with other modules that are bound to the same arrays, and nothing that no call reads is kept.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use tenweft_abi::plan::{Launch, Sizes, Storage};
use tenweft_abi::{DType, Plan, Result, byte_count};

use crate::kernels::{Kernels, Run, Workspace, check_assertions, count};
use crate::sharing::Made;
use crate::{Location, NdArray};

/// What calls read of a module's params.
pub(crate) struct Bound {
    /// Those that the params give; the rest are unknown.
    pub sizes: Sizes,
    /// The params, and then the constants.
    pub params: Vec<Option<Kept>>,
    /// The slots of the bind phase.
    pub slots: Vec<Option<Kept>>,
}

/// One of the arrays that something has made.
pub(crate) struct Kept {
    made: Arc<Made>,
    position: usize,
}

impl Kept {
    /// The array at `location`, in memory that nothing can change.
    pub fn of(array: &NdArray, location: Location) -> Result<Self> {
        let made = match array.share() {
            Some(shared) if array.location() == location => Made::unshared(vec![shared]),
            _ => Made::find_or("a copy".to_owned(), &[array], location, || Ok(vec![array.to_device(location)?]))?,
        };
        Ok(Self { made, position: 0 })
    }

    pub fn array(&self) -> &NdArray {
        &self.made.arrays[self.position]
    }
}

/// Some launches of the bind phase that need no others, and what they use, in the order of first use.
struct Step<'a> {
    launches: Range<usize>,
    /// `None` in a module of version 1.
    recipe: Option<&'a str>,
    params: Vec<usize>,
    slots: Vec<usize>,
}

impl<'a> Step<'a> {
    fn all(plan: &'a Plan) -> Vec<Self> {
        let mut steps = Vec::new();
        let mut start = 0;
        for preparation in &plan.preparations {
            steps.push(Self::new(plan, start..start + preparation.launches, Some(&preparation.recipe)));
            start += preparation.launches;
        }
        if start < plan.bind.launches.len() {
            steps.push(Self::new(plan, start..plan.bind.launches.len(), None));
        }
        steps
    }

    fn new(plan: &Plan, launches: Range<usize>, recipe: Option<&'a str>) -> Self {
        let mut step = Self { launches: launches.clone(), recipe, params: Vec::new(), slots: Vec::new() };
        let mut seen = HashSet::new();
        for argument in plan.bind.launches[launches].iter().flat_map(|launch| &launch.arguments) {
            match argument.storage {
                storage if !seen.insert(storage) => {}
                Storage::Param(position) => step.params.push(position),
                Storage::Bound(slot) => step.slots.push(slot),
                other => unreachable!("{other:?} is not available when params are bound"),
            }
        }
        step
    }
}

struct Binder<'a> {
    plan: &'a Plan,
    location: Location,
    kernels: &'a dyn Kernels,
    workspace: Box<dyn Workspace>,
    /// The params, and then the constants.
    given: &'a [&'a NdArray],
    read_by_calls: HashSet<Storage>,
    bound: Bound,
}

/// `given` has the params, which have been checked and gave `sizes`, and then the constants.
pub(crate) fn bind(
    plan: &Plan,
    kernels: &Arc<dyn Kernels>,
    location: Location,
    given: &[&NdArray],
    sizes: Sizes,
) -> Result<Bound> {
    let read_by_calls: HashSet<Storage> = plan.call.storages().collect();
    let mut params = Vec::new();
    for (position, array) in given.iter().enumerate() {
        let is_kept = read_by_calls.contains(&Storage::Param(position));
        params.push(if is_kept { Some(Kept::of(array, location)?) } else { None });
    }
    let bound = Bound { sizes, params, slots: plan.bind.slots.iter().map(|_| None).collect() };
    let workspace = kernels.clone().workspace();
    let mut binder = Binder { plan, location, kernels: &**kernels, workspace, given, read_by_calls, bound };

    // A step needs room for both its sources and its results, so the largest go first, while little else is held.
    let bytes = |&position: &usize| byte_count(given[position].shape(), given[position].dtype()).unwrap_or_default();
    let mut steps = Step::all(plan);
    steps.sort_by_cached_key(|step| Reverse(step.params.iter().map(bytes).sum::<usize>()));
    for step in &steps {
        binder.take(step)?;
    }
    Ok(binder.bound)
}

impl Binder<'_> {
    fn is_kept(&self, slot: usize) -> bool {
        self.read_by_calls.contains(&Storage::Bound(slot))
    }

    fn launches(&self, step: &Step<'_>) -> &[Launch] {
        &self.plan.bind.launches[step.launches.clone()]
    }

    /// All that the run-time sizes decide about a step.
    fn values_of_sizes(&self, step: &Step<'_>) -> Vec<Option<i64>> {
        let sizes = &self.bound.sizes;
        let mut values = Vec::new();
        for launch in self.launches(step) {
            values.extend(self.plan.kernels[launch.kernel].sizes.iter().map(|&size| Some(sizes[size])));
            let offsets = launch.arguments.iter().filter_map(|argument| argument.sized_offset.as_ref());
            values.extend(offsets.map(|offset| offset.evaluate(sizes)));
        }
        // The other slots are shared with other steps, whose params have no bearing on this one's results.
        let kept_slots = step.slots.iter().filter(|&&slot| self.is_kept(slot));
        values.extend(kept_slots.map(|&slot| self.plan.bind.slots[slot].evaluate(sizes)));
        values
    }

    /// Finds the step's results, or else computes them.
    fn take(&mut self, step: &Step<'_>) -> Result<()> {
        let made = match step.recipe {
            Some(recipe) => {
                let recipe = format!("{recipe} {:?}", self.values_of_sizes(step));
                let sources: Vec<&NdArray> = step.params.iter().map(|&position| self.given[position]).collect();
                Made::find_or(recipe, &sources, self.location, || self.compute(step))?
            }
            None => Made::unshared(self.compute(step)?),
        };
        let kept_slots: Vec<usize> = step.slots.iter().copied().filter(|&slot| self.is_kept(slot)).collect();
        for (position, slot) in kept_slots.into_iter().enumerate() {
            self.bound.slots[slot] = Some(Kept { made: made.clone(), position });
        }
        Ok(())
    }

    /// Runs the step's launches, and gives the slots that calls read.
    fn compute(&mut self, step: &Step<'_>) -> Result<Vec<NdArray>> {
        let mut addresses = HashMap::new();
        let mut uploads = Vec::new();
        for &position in &step.params {
            let mut array = self.bound.params[position].as_ref().map_or(self.given[position], Kept::array);
            if array.location() != self.location {
                uploads.push(array.to_device(self.location)?);
                array = &uploads[uploads.len() - 1];
            }
            addresses.insert(Storage::Param(position), array.address());
        }
        let allocate = |bytes: usize| {
            NdArray::for_output(&[bytes], DType::U8, self.location).map_err(|error| error.context("packed params"))
        };
        let mut slots = Vec::new();
        for &slot in &step.slots {
            let mut array = allocate(count(&self.plan.bind.slots[slot], &self.bound.sizes)?)?;
            addresses.insert(Storage::Bound(slot), array.address_to_fill()?);
            slots.push((slot, array));
        }
        let mut scratch = allocate(self.kernels.scratch_bytes(self.plan, self.launches(step), &self.bound.sizes)?)?;

        let run = Run {
            plan: self.plan,
            phase: &self.plan.bind,
            launches: step.launches.clone(),
            sizes: &self.bound.sizes,
            locate: &|storage| addresses[&storage],
            scratch: scratch.address_to_fill()?,
        };
        // SAFETY: the params were checked, and the launches write only to their slots, which were allocated just now.
        unsafe {
            self.workspace.run(&run, None)?;
            check_assertions(&run, self.location)?;
        }
        for &position in &step.params {
            self.given[position].release_pages();
        }
        Ok(slots.into_iter().filter(|(slot, _)| self.is_kept(*slot)).map(|(_, array)| array).collect())
    }
}
