//! The type that users hold, and its methods.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tenweft_abi::plan::{Signature, Sizes};
use tenweft_abi::{Plan, Result, ensure};

use super::bind::{self, Bound};
use super::call::{Arguments, INLINE_INPUTS, LoadedPlan};
use super::port::Port;
use super::profile::Profile;
use crate::array::NdArray;
use crate::collective::Agenda;
use crate::toolchain::Toolchain;
use crate::walker::Timing;

/// A profile takes each launch's median over at least and at most so many calls.
const MIN_PROFILED_CALLS: usize = 3;
const MAX_PROFILED_CALLS: usize = 10_000;

/// A program that is ready to run on one device. Clones are cheap, and any number of threads may call it at once.
#[derive(Clone)]
pub struct Module {
    loaded: Arc<LoadedPlan>,
    /// `None` until the params are bound.
    bound: Option<Arc<Bound>>,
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
        with_references(inputs, |inputs| self.call_with_new_outputs(inputs))
    }

    /// Like [`Self::run`], into arrays of the right dtypes and shapes.
    pub fn run_into(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, outputs: &mut [NdArray]) -> Result<()> {
        with_references(inputs, |inputs| self.call(inputs, outputs, None).map(drop))
    }

    /// Like [`Self::run_into`], but each output that is assigned to an input also gives that input, and is changed in
    /// place. `inputs` are the other inputs.
    pub fn run_in_place(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, outputs: &mut [NdArray]) -> Result<()> {
        with_references(inputs, |inputs| {
            self.with_agenda(|agenda| {
                let arguments =
                    Arguments { bound: self.bound()?, inputs, outputs, is_in_place: true, makes_outputs: false };
                self.loaded.call(arguments, agenda, None).map(drop)
            })
        })
    }
}

// For tenweft's other crates.
#[doc(hidden)]
impl Module {
    /// Compiles the plan's source, or finds it in the cache, and loads it. The plan is trusted as a library would be.
    pub fn new(plan: Plan, toolchain: &Toolchain) -> Result<Self> {
        let kernels = toolchain.load(&plan)?;
        Self::assemble(LoadedPlan::new(plan, toolchain.location(), kernels), None)
    }

    pub fn plan(&self) -> &Plan {
        &self.loaded.plan
    }

    pub fn signature(&self) -> &Signature {
        &self.plan().signature
    }

    /// Checks the inputs of a call, and gives those of its sizes that need no measurement.
    pub fn sizes(&self, inputs: &[&NdArray]) -> Result<Sizes> {
        self.signature().solve_call(&self.bound()?.sizes, inputs)
    }

    /// Times each launch, in calls that take about `duration` together.
    pub fn profile(&self, inputs: &[&NdArray], duration: Duration) -> Result<Profile> {
        let plan = self.plan();
        ensure!(plan.call.exchanges.is_empty(), "a profile works on one rank alone, and the module has collectives");
        let mut outputs = self.call_with_new_outputs(inputs)?;
        let start = Instant::now();
        let mut calls = Vec::new();
        let mut sizes = Sizes::new();
        while calls.len() < MIN_PROFILED_CALLS || (start.elapsed() < duration && calls.len() < MAX_PROFILED_CALLS) {
            let mut times = vec![Timing::default(); plan.call.launches.len()];
            sizes = self.call(inputs, &mut outputs, Some(&mut times))?;
            calls.push(times);
        }
        Ok(Profile::new(plan, &sizes, &calls))
    }
}

impl Module {
    /// A module without params is bound at once, since its constants may need packing.
    pub(super) fn assemble(loaded: LoadedPlan, bound: Option<Bound>) -> Result<Self> {
        let module = Self { loaded: Arc::new(loaded), bound: bound.map(Arc::new) };
        if module.signature().params.is_empty() { module.bind_in_order(&[]) } else { Ok(module) }
    }

    pub(super) fn bound(&self) -> Result<&Bound> {
        self.bound.as_deref().ok_or_else(|| self.signature().unbound())
    }

    fn bind_in_order(&self, params: &[&NdArray]) -> Result<Self> {
        let bound = bind::bind(self.plan(), &self.loaded.kernels, self.loaded.location, params)?;
        Ok(Self { loaded: self.loaded.clone(), bound: Some(Arc::new(bound)) })
    }

    fn call_with_new_outputs(&self, inputs: &[&NdArray]) -> Result<Vec<NdArray>> {
        self.with_agenda(|agenda| {
            let new_output = |shape: &[usize], dtype| NdArray::for_output(shape, dtype, self.loaded.location);
            let mut outputs = self.signature().allocate_outputs(&self.sizes(inputs)?, new_output)?;
            self.loaded.call(
                Arguments {
                    bound: self.bound()?,
                    inputs,
                    outputs: &mut outputs,
                    is_in_place: false,
                    makes_outputs: true,
                },
                agenda,
                None,
            )?;
            Ok(outputs)
        })
    }

    fn call(&self, inputs: &[&NdArray], outputs: &mut [NdArray], times: Option<&mut [Timing]>) -> Result<Sizes> {
        self.with_agenda(|agenda| {
            let arguments =
                Arguments { bound: self.bound()?, inputs, outputs, is_in_place: false, makes_outputs: false };
            self.loaded.call(arguments, agenda, times)
        })
    }

    /// Everything that can make a call fail must happen inside `call`, so that the other ranks are told.
    fn with_agenda<T>(&self, call: impl FnOnce(&mut Agenda<'_>) -> Result<T>) -> Result<T> {
        Agenda::follow(self.plan().call.exchanges.iter().map(|exchange| &exchange.members), call)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module{}", self.signature())
    }
}

/// Calls `work` with references to the arrays. It allocates nothing for up to 512 arrays.
pub fn with_references<T>(arrays: impl IntoIterator<Item: AsRef<NdArray>>, work: impl FnOnce(&[&NdArray]) -> T) -> T {
    // The lists are filled in place, since moving them would copy all of their room.
    let mut held = SmallVec::<[_; INLINE_INPUTS]>::new();
    held.extend(arrays);
    let mut references = SmallVec::<[&NdArray; INLINE_INPUTS]>::new();
    references.extend(held.iter().map(AsRef::as_ref));
    work(&references)
}
