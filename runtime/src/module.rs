//! A plan with its kernels loaded and its params bound.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tenweft_abi::plan::{Signature, Sizes, Storage};
use tenweft_abi::{HostArray, Plan, Result, ensure};

use crate::collective::{Agenda, Transfer};
use crate::kernels::{Kernels, Times, Workspace, address};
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
    constants: Vec<NdArray>,
    /// Calls that run at once take one each.
    workspaces: Mutex<Vec<Box<dyn Workspace>>>,
}

pub(crate) struct Bound {
    /// Those that the params give; the rest are unknown.
    pub sizes: Sizes,
    /// Copies of the params that calls read as they are.
    pub params: Vec<Option<NdArray>>,
    pub slots: Slots,
}

/// What the bind phase made.
pub(crate) enum Slots {
    Computed(Box<dyn Workspace>),
    /// Those that calls read.
    Loaded(Vec<Option<NdArray>>),
}

impl Slots {
    pub fn address(&self, slot: usize) -> usize {
        match self {
            Self::Computed(workspace) => workspace.slot(slot),
            Self::Loaded(arrays) => arrays[slot].as_ref().map_or(0, NdArray::address),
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

    /// The module with these values for its params. They may be on any device: it keeps its own copies, packed where that helps.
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
        let place = |values: &Arc<HostArray>| {
            let (address, shape) = (values.bytes().as_ptr().expose_provenance(), values.shape().to_vec());
            // SAFETY: the plan keeps the values as long as the module lives, and kernels only read them.
            unsafe { NdArray::foreign(address, shape, values.dtype(), Location::Host) }?.moved_to(location)
        };
        let constants = plan.constants.iter().map(place);
        let code = Code {
            constants: constants.collect::<Result<_>>()?,
            plan,
            location,
            kernels,
            workspaces: Mutex::default(),
        };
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
        let Code { plan, location, kernels, constants, .. } = &*self.code;
        let sizes = plan.signature.solve_params(params)?;
        let read: HashSet<Storage> = plan.call.storages().collect();
        let is_kept = |position| read.contains(&Storage::Param(position));
        let copy = |(position, param): (_, &&NdArray)| {
            (is_kept(position) || param.location() != *location).then(|| param.to_device(location)).transpose()
        };
        let mut copies = params.iter().enumerate().map(copy).collect::<Result<Vec<_>>>()?;
        let fixed = copies.iter().zip(params).map(|(copy, &param)| copy.as_ref().unwrap_or(param)).chain(constants);
        let addresses: Vec<usize> = fixed.map(NdArray::address).collect();
        let mut locate =
            |storage| if let Storage::Param(position) = storage { Some(addresses[position]) } else { None };
        let mut workspace = kernels.clone().workspace();
        // SAFETY: the params were checked just now, and the phase writes only to its slots.
        unsafe { workspace.run(plan, &plan.bind, 0..plan.bind.launches.len(), &sizes, &mut locate, None)? };
        copies.iter_mut().enumerate().for_each(|(position, copy)| _ = copy.take_if(|_| !is_kept(position)));
        let bound = Bound { sizes, params: copies, slots: Slots::Computed(workspace) };
        Ok(Self { code: self.code.clone(), bound: Some(Arc::new(bound)) })
    }

    pub(crate) fn location(&self) -> Location {
        self.code.location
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
        let (Code { plan, location, kernels, constants, workspaces }, bound) = (&*self.code, self.bound()?);
        let sizes = plan.signature.solve_call(&bound.sizes, inputs)?;
        plan.signature.check_outputs(&sizes, outputs.iter())?;
        location.check("input", &plan.signature.inputs, inputs.iter().copied())?;
        location.check("output", &plan.signature.outputs, outputs.iter())?;
        let mut locate = |storage| match storage {
            Storage::Input(position) => Some(inputs[position].address()),
            Storage::Param(position) => bound
                .params
                .get(position)
                .map_or_else(|| Some(&constants[position - bound.params.len()]), Option::as_ref)
                .map(NdArray::address),
            Storage::Output(position) => Some(outputs[position].address_mut()),
            Storage::Bound(slot) => Some(bound.slots.address(slot)),
            Storage::Temporary(_) => None,
        };
        let pool = || workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let mut workspace = pool().pop().unwrap_or_else(|| kernels.clone().workspace());
        // SAFETY: the arrays were checked just now, and the outputs are borrowed exclusively. A GPU may run the call
        // after the borrows end, but in its one stream, and so before any later use or release of the arrays.
        let run = || unsafe {
            let mut start = 0;
            for exchange in &plan.call.exchanges {
                workspace.run(plan, &plan.call, start..exchange.position, &sizes, &mut locate, None)?;
                let address = |argument| address(argument, &mut locate, |slot| workspace.slot(slot));
                agenda.run(&Transfer::of(exchange, *location, &sizes, exchange.arguments.iter().map(address))?)?;
                start = exchange.position;
            }
            workspace.run(plan, &plan.call, start..plan.call.launches.len(), &sizes, &mut locate, times)
        };
        let result = run();
        pool().push(workspace);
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
