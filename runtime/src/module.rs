//! A plan with its kernels loaded and its params bound.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tenweft_abi::plan::{Signature, Sizes, Storage};
use tenweft_abi::{Plan, Result, ensure};

use crate::array::Elements;
use crate::bind::{self, Bound, Kept};
use crate::collective::{Agenda, Transfer};
use crate::kernels::{Kernels, Run, Times, Workspace, check_assertions, count};
use crate::scratch::{Claim, Scratch};
use crate::{Location, NdArray, Port, Profile, Toolchain};

/// A program that is ready to run on one device. Clones are cheap, and any number of threads may call it at once.
#[derive(Clone)]
pub struct Module {
    code: Arc<Code>,
    bound: Option<Arc<Bound>>,
}

struct Code {
    plan: Plan,
    location: Location,
    kernels: Arc<dyn Kernels>,
    /// Calls that run at once take one each.
    frames: Mutex<Vec<Frame>>,
    claim: Claim,
}

/// What a call works out before its launches. It is kept for the next call, which then allocates nothing.
struct Frame {
    workspace: Box<dyn Workspace>,
    /// The sizes that `slot_bytes` are for.
    sizes: Option<Sizes>,
    /// Of each temporary slot, and last of the threads' scratch.
    slot_bytes: Vec<usize>,
    slot_addresses: Vec<usize>,
    output_addresses: Vec<usize>,
}

impl Code {
    fn new_frame(&self) -> Frame {
        Frame {
            workspace: self.kernels.clone().workspace(),
            sizes: None,
            slot_bytes: Vec::new(),
            slot_addresses: Vec::new(),
            output_addresses: Vec::new(),
        }
    }

    /// Finds the addresses of all that a call writes.
    fn lay_out(&self, frame: &mut Frame, sizes: &Sizes, scratch: &mut Scratch, outputs: &mut [NdArray]) -> Result<()> {
        if frame.sizes.as_ref() != Some(sizes) {
            frame.sizes = None;
            frame.slot_bytes.clear();
            for bytes in &self.plan.call.slots {
                frame.slot_bytes.push(count(bytes, sizes)?);
            }
            frame.slot_bytes.push(self.kernels.scratch_bytes(&self.plan, &self.plan.call.launches, sizes)?);
            frame.sizes = Some(sizes.clone());
        }
        scratch.lay_out(&frame.slot_bytes, &self.claim, &mut frame.slot_addresses)?;
        frame.output_addresses.clear();
        for output in outputs {
            frame.output_addresses.push(output.address_to_fill()?);
        }
        Ok(())
    }

    /// Runs the call phase's launches, and the collectives between them.
    ///
    /// # Safety
    /// `inputs` must have been checked and have given `sizes`, for which the frame must have been laid out.
    unsafe fn follow(
        &self,
        frame: &mut Frame,
        (bound, inputs): (&Bound, &[&NdArray]),
        sizes: &[i64],
        agenda: &mut Agenda<'_>,
        times: Times<'_>,
    ) -> Result<()> {
        let Frame { workspace, slot_addresses, output_addresses, .. } = frame;
        let kept = |array: &Option<Kept>| array.as_ref().map_or(0, |kept| kept.array().address());
        let locate = |storage| match storage {
            Storage::Input(position) => inputs[position].address(),
            Storage::Param(position) => kept(&bound.params[position]),
            Storage::Output(position) => output_addresses[position],
            Storage::Bound(slot) => kept(&bound.slots[slot]),
            Storage::Temporary(slot) => slot_addresses[slot],
        };
        let phase = &self.plan.call;
        let scratch = slot_addresses[phase.slots.len()];
        let mut run = Run { plan: &self.plan, phase, launches: 0..0, sizes, locate: &locate, scratch };
        // SAFETY: the caller's promises are passed on.
        unsafe {
            for exchange in &phase.exchanges {
                run.launches = run.launches.end..exchange.position;
                workspace.run(&run, None)?;
                check_assertions(&run, self.location)?;
                let addresses = exchange.arguments.iter().map(|argument| locate(argument.storage));
                agenda.run(&Transfer::of(exchange, self.location, sizes, addresses)?)?;
            }
            run.launches = run.launches.end..phase.launches.len();
            workspace.run(&run, times)?;
            check_assertions(&run, self.location)
        }
    }
}

impl Module {
    /// What a call takes, in order.
    pub fn inputs(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().inputs)
    }

    /// What [`Self::bind`] takes.
    pub fn params(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().params)
    }

    /// What a call gives, in order.
    pub fn outputs(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().outputs)
    }

    /// The module with these values for its params. They may be on any device, and later changes to them do not reach it.
    ///
    /// It keeps only what its calls read, packed where that helps, and shares that with other modules that are bound
    /// to the same arrays.
    ///
    /// Arrays that no param is named after are ignored. A param's `_` matches any other character than a
    /// letter or digit, so `fc1_weight` finds `fc1.weight`. `_0_weight` finds `0.weight`.
    pub fn bind(&self, params: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<NdArray>)>) -> Result<Self> {
        let params: Vec<_> = params.into_iter().collect();
        let named: Vec<_> = params.iter().map(|(name, array)| (name.as_ref(), array.as_ref())).collect();
        self.bind_in_order(&self.signature().pick_params(&named)?)
    }

    /// Computes the outputs into new arrays. The inputs' number, dtypes, shapes and device are checked.
    pub fn run(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<Vec<NdArray>> {
        with_references(inputs, |inputs| {
            self.with_agenda(|agenda| {
                let new = |shape: &[usize], dtype| NdArray::for_output(shape, dtype, self.code.location);
                let mut outputs = self.signature().allocate_outputs(&self.sizes(inputs)?, new)?;
                self.call(inputs, &mut outputs, agenda, None).map(|()| outputs)
            })
        })
    }

    /// Like [`Self::run`], into arrays of the right dtypes and shapes.
    pub fn run_into(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, outputs: &mut [NdArray]) -> Result<()> {
        with_references(inputs, |inputs| self.with_agenda(|agenda| self.call(inputs, outputs, agenda, None)))
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl Module {
    /// Compiles the plan's source, or finds it in the cache, and loads it. The plan is trusted as a library would be.
    pub fn new(plan: Plan, toolchain: &Toolchain) -> Result<Self> {
        let kernels = toolchain.load(&plan)?;
        Self::assemble(plan, toolchain.location(), kernels, None)
    }

    pub(crate) fn assemble(
        plan: Plan,
        location: Location,
        kernels: Arc<dyn Kernels>,
        bound: Option<Bound>,
    ) -> Result<Self> {
        let code = Code { plan, location, kernels, frames: Mutex::default(), claim: Claim::new() };
        let module = Self { code: Arc::new(code), bound: bound.map(Arc::new) };
        if module.signature().params.is_empty() { module.bind_in_order(&[]) } else { Ok(module) }
    }

    pub fn plan(&self) -> &Plan {
        &self.code.plan
    }

    pub fn signature(&self) -> &Signature {
        &self.code.plan.signature
    }

    /// Checks the inputs of a call, and gives its sizes.
    pub fn sizes(&self, inputs: &[&NdArray]) -> Result<Sizes> {
        self.signature().solve_call(&self.bound()?.sizes, inputs)
    }

    fn bind_in_order(&self, params: &[&NdArray]) -> Result<Self> {
        let Code { plan, location, kernels, .. } = &*self.code;
        let sizes = plan.signature.solve_params(params)?;
        let constants: Vec<NdArray> =
            plan.constants.iter().map(|values| NdArray(Elements::Host(values.clone()))).collect();
        let given: Vec<&NdArray> = params.iter().copied().chain(&constants).collect();
        let bound = bind::bind(plan, kernels, *location, &given, sizes)?;
        Ok(Self { code: self.code.clone(), bound: Some(Arc::new(bound)) })
    }

    pub(crate) fn bound(&self) -> Result<&Bound> {
        self.bound.as_deref().ok_or_else(|| self.signature().unbound())
    }

    /// Times each launch, in calls that take about `duration` together.
    pub fn profile(&self, inputs: &[&NdArray], duration: Duration) -> Result<Profile> {
        let plan = &self.code.plan;
        ensure!(plan.call.exchanges.is_empty(), "a profile works on one rank alone, and the module has collectives");
        let mut outputs = self.run(inputs)?;
        let (start, mut calls) = (Instant::now(), Vec::new());
        while calls.len() < 3 || start.elapsed() < duration && calls.len() < 10_000 {
            let mut times = vec![Duration::ZERO; plan.call.launches.len()];
            self.with_agenda(|agenda| self.call(inputs, &mut outputs, agenda, Some(&mut times)))?;
            calls.push(times);
        }
        Ok(Profile::new(plan, &self.sizes(inputs)?, &calls))
    }

    fn with_agenda<T>(&self, call: impl FnOnce(&mut Agenda<'_>) -> Result<T>) -> Result<T> {
        Agenda::follow(self.code.plan.call.exchanges.iter().map(|exchange| &exchange.members), call)
    }

    fn call(
        &self,
        inputs: &[&NdArray],
        outputs: &mut [NdArray],
        agenda: &mut Agenda<'_>,
        times: Times<'_>,
    ) -> Result<()> {
        let code @ Code { plan, location, frames, .. } = &*self.code;
        let bound = self.bound()?;
        let sizes = plan.signature.solve_call(&bound.sizes, inputs)?;
        plan.signature.check_outputs(&sizes, outputs.iter())?;
        location.check("input", &plan.signature.inputs, inputs.iter().copied())?;
        location.check("output", &plan.signature.outputs, outputs.iter())?;

        let idle_frames = || frames.lock().unwrap_or_else(PoisonError::into_inner);
        let mut frame = idle_frames().pop().unwrap_or_else(|| code.new_frame());
        let mut scratch = Scratch::take(*location);
        let result = code.lay_out(&mut frame, &sizes, &mut scratch, outputs).and_then(|()| {
            // SAFETY: the arrays were checked just now, and the outputs are borrowed exclusively. A GPU may run the call
            // after the borrows end, but in its one stream, and so before any later use or release of the memory.
            unsafe { code.follow(&mut frame, (bound, inputs), &sizes, agenda, times) }
        });
        scratch.give_back();
        idle_frames().push(frame);
        result
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module{}", self.signature())
    }
}

/// Calls `work` with references to the arrays. It allocates nothing for up to 512.
pub fn with_references<T>(arrays: impl IntoIterator<Item: AsRef<NdArray>>, work: impl FnOnce(&[&NdArray]) -> T) -> T {
    // Filled in place, since moving them would copy all of their room.
    let mut held = SmallVec::<[_; 512]>::new();
    held.extend(arrays);
    let mut references = SmallVec::<[&NdArray; 512]>::new();
    references.extend(held.iter().map(AsRef::as_ref));
    work(&references)
}
