//! One call of a module: checks its arrays, finds memory for its temporary arrays, and walks the plan's call phase.
//!
//! A call whose sizes have been seen before allocates nothing.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use tenweft_abi::plan::{Segment, Sizes, Storage};
use tenweft_abi::{Plan, Result};

use super::bind::Bound;
use super::scratch::{Claim, Scratch};
use crate::array::NdArray;
use crate::collective::Agenda;
use crate::device::{Kernels, Location};
use crate::os::lock;
use crate::walker::{Buffers, Route, Timing, Walker};

/// A call with up to this many inputs lists them without allocating.
pub(super) const INLINE_INPUTS: usize = 512;

/// A plan whose kernels are loaded. Modules that differ only in their params share it.
pub(super) struct LoadedPlan {
    pub plan: Plan,
    pub location: Location,
    pub kernels: Arc<dyn Kernels>,
    /// For each input, its position among the inputs of a call in place. No launch reads an input that has none.
    positions_in_place: Vec<usize>,
    /// Calls that run at once take one frame each. A frame is boxed, since every call moves it out and back.
    #[allow(clippy::vec_box)]
    idle_frames: Mutex<Vec<Box<Frame>>>,
    claim: Claim,
}

/// The arrays of a call.
pub(super) struct Arguments<'a> {
    pub bound: &'a Bound,
    pub inputs: &'a [&'a NdArray],
    pub outputs: &'a mut [NdArray],
    /// Whether the assigned inputs are left out of `inputs`, since their outputs hold their values.
    pub is_in_place: bool,
    /// Whether the call made `outputs` itself, and so makes those whose shapes come from data once it knows the shapes.
    pub makes_outputs: bool,
}

/// What a call works out before its launches. It is kept for the next call.
struct Frame {
    walker: Walker,
    /// The sizes that `walker` and `slot_bytes` are laid out for.
    sizes: Option<Sizes>,
    /// The bytes of each temporary slot that the segment adds, and last those of the tasks' scratch.
    slot_bytes: Vec<usize>,
    /// The addresses of the slots of all segments so far.
    slot_addresses: Vec<usize>,
    scratch_address: usize,
    output_addresses: Vec<usize>,
}

impl LoadedPlan {
    pub fn new(plan: Plan, location: Location, kernels: Arc<dyn Kernels>) -> Self {
        let assigned: HashSet<usize> = plan.signature.assignments.iter().map(|assignment| assignment.input).collect();
        let mut positions_in_place = Vec::new();
        let mut position = 0;
        for input in 0..plan.signature.inputs.len() {
            positions_in_place.push(position);
            if !assigned.contains(&input) {
                position += 1;
            }
        }
        Self { plan, location, kernels, positions_in_place, idle_frames: Mutex::default(), claim: Claim::new() }
    }

    /// Fills the outputs, or on a GPU queues the work that does, and gives the call's sizes. With `times`, each launch is
    /// timed by itself.
    pub fn call(
        &self,
        mut arguments: Arguments<'_>,
        agenda: &mut Agenda<'_>,
        times: Option<&mut [Timing]>,
    ) -> Result<Sizes> {
        let mut sizes = self.check(&arguments)?;
        self.prepare_states(&mut arguments)?;
        let mut frame = self.take_frame();
        let mut scratch = Scratch::take(self.location);
        let outcome = self.run_segments(&mut frame, &mut scratch, &mut sizes, &mut arguments, agenda, times);
        scratch.give_back();
        lock(&self.idle_frames).push(frame);
        outcome.map(|()| sizes)
    }

    /// `sizes` must be what checking the `arguments` gave. Each measurement adds to them.
    fn run_segments(
        &self,
        frame: &mut Frame,
        scratch: &mut Scratch,
        sizes: &mut Sizes,
        arguments: &mut Arguments<'_>,
        agenda: &mut Agenda<'_>,
        mut times: Option<&mut [Timing]>,
    ) -> Result<()> {
        let Plan { kernels, call: phase, signature, .. } = &self.plan;
        frame.slot_addresses.clear();
        for (number, segment) in phase.segments().enumerate() {
            let route = Route { kernels, phase, launches: segment.launches.clone(), sizes };
            if frame.sizes.as_deref() != Some(route.sizes) {
                frame.lay_out(&route, &segment)?;
            }
            frame.find_memory(number, scratch, &self.claim, arguments.outputs)?;
            // SAFETY: the arrays that the segment uses were checked, and the outputs are borrowed exclusively. A GPU may run
            // the call after the borrows end, but in its one stream, and so before any later use or release of the memory.
            let measured = unsafe {
                frame.walk(&route, &segment, arguments, &self.positions_in_place, agenda, times.as_deref_mut())
            }?;
            let Some((index, value)) = measured else { break };
            signature.solve_measured(sizes, index, value)?;
            if arguments.makes_outputs {
                let new_output = |shape: &[usize], dtype| NdArray::for_output(shape, dtype, self.location);
                signature.allocate_measured_outputs(sizes, arguments.outputs, new_output)?;
            }
            signature.check_outputs(sizes, arguments.outputs.iter())?;
        }
        Ok(())
    }

    /// Checks the arrays' number, dtypes, shapes and device, and gives the call's sizes.
    fn check(&self, arguments: &Arguments<'_>) -> Result<Sizes> {
        if !arguments.is_in_place {
            return self.check_with(arguments.inputs, arguments);
        }
        let mut inputs = SmallVec::<[&NdArray; INLINE_INPUTS]>::new();
        self.plan.signature.with_assigned_inputs(arguments.inputs, arguments.outputs, &mut inputs)?;
        self.check_with(&inputs, arguments)
    }

    /// Makes each assigned output hold its input's values, in memory that nothing else uses.
    fn prepare_states(&self, arguments: &mut Arguments<'_>) -> Result<()> {
        for assignment in &self.plan.signature.assignments {
            let output = &mut arguments.outputs[assignment.output];
            if arguments.is_in_place {
                output.address_to_change()?;
            } else {
                output.copy_from(arguments.inputs[assignment.input])?;
            }
        }
        Ok(())
    }

    /// Like [`Self::check`], given all `inputs`.
    fn check_with(&self, inputs: &[&NdArray], arguments: &Arguments<'_>) -> Result<Sizes> {
        let signature = &self.plan.signature;
        let sizes = signature.solve_call(&arguments.bound.sizes, inputs)?;
        signature.check_outputs(&sizes, arguments.outputs.iter())?;
        self.location.check("input", &signature.inputs, inputs.iter().copied())?;
        self.location.check("output", &signature.outputs, arguments.outputs.iter())?;
        Ok(sizes)
    }

    fn take_frame(&self) -> Box<Frame> {
        if let Some(frame) = lock(&self.idle_frames).pop() {
            return frame;
        }
        Box::new(Frame {
            walker: Walker::new(self.kernels.clone().launcher(), self.location),
            sizes: None,
            slot_bytes: Vec::new(),
            slot_addresses: Vec::new(),
            scratch_address: 0,
            output_addresses: Vec::new(),
        })
    }
}

impl Frame {
    /// Finds the addresses of all that the `segment` with this number writes, which must have been laid out.
    fn find_memory(
        &mut self,
        segment: usize,
        scratch: &mut Scratch,
        claim: &Claim,
        outputs: &mut [NdArray],
    ) -> Result<()> {
        scratch.place(segment, &self.slot_bytes, claim, &mut self.slot_addresses)?;
        self.scratch_address = self.slot_addresses.pop().unwrap_or_default();
        self.output_addresses.clear();
        for output in outputs {
            self.output_addresses.push(output.address_to_fill()?);
        }
        Ok(())
    }

    fn lay_out(&mut self, route: &Route<'_>, segment: &Segment) -> Result<()> {
        // After a failure the frame is laid out for no sizes.
        self.sizes = None;
        self.slot_bytes.clear();
        for bytes in &route.phase.slots[segment.slots.clone()] {
            self.slot_bytes.push(bytes.count(route.sizes)?);
        }
        self.slot_bytes.push(self.walker.lay_out(route)?);
        self.sizes = Some(Sizes::from_slice(route.sizes));
        Ok(())
    }

    /// Runs the segment. If it ends in a measurement, this gives the size's index and value.
    ///
    /// # Safety
    /// `arguments` must have been checked and have given the route's sizes, and [`Self::find_memory`] must have succeeded.
    unsafe fn walk(
        &mut self,
        route: &Route<'_>,
        segment: &Segment,
        arguments: &Arguments<'_>,
        positions_in_place: &[usize],
        agenda: &mut Agenda<'_>,
        times: Option<&mut [Timing]>,
    ) -> Result<Option<(usize, i64)>> {
        let locate = |storage| match storage {
            Storage::Input(position) if arguments.is_in_place => {
                arguments.inputs[positions_in_place[position]].address()
            }
            Storage::Input(position) => arguments.inputs[position].address(),
            Storage::Param(position) => arguments.bound.param_address(position),
            Storage::Output(position) => self.output_addresses[position],
            Storage::Bound(slot) => arguments.bound.slot_address(slot),
            Storage::Temporary(slot) => self.slot_addresses[slot],
        };
        let buffers = Buffers { locate: &locate, scratch: self.scratch_address };
        // SAFETY: the caller's promises are passed on.
        unsafe {
            self.walker.walk(route, &buffers, agenda, times)?;
            let Some(measurement) = segment.measurement else { return Ok(None) };
            Ok(Some((measurement.size, self.walker.read(measurement, route, &buffers)?)))
        }
    }
}
