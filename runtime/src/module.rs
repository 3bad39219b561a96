//! A plan with its kernels loaded and its params bound.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tenweft_abi::plan::{Argument, Formula, Phase, Signature, Sizes, Storage};
use tenweft_abi::{Error, Plan, Result};

use crate::{Compiler, Gpu, Location, NdArray, Nvrtc, Profile, cpu, cuda};

/// What compiles a plan's source, and where the result runs.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Toolchain {
    Cpu(Compiler),
    Cuda(&'static Gpu, Nvrtc),
}

/// A plan's kernels, loaded on a device.
pub(crate) trait Kernels: Send + Sync {
    fn workspace(self: Arc<Self>) -> Box<dyn Workspace>;
}

/// The memory of one run of a phase. Kept from call to call, so that a call allocates nothing.
pub(crate) trait Workspace: Send + Sync {
    /// Runs `phase`, or on a GPU queues it. `locate` gives the addresses of the buffers that are not in its slots.
    ///
    /// # Safety
    /// `plan` must be that of the kernels, and `phase` the same each time. `sizes` must have passed the plan's checks, and
    /// each buffer must be on the device, with the dtype and shape that they imply. An output must not be in use elsewhere.
    unsafe fn run(
        &mut self,
        plan: &Plan,
        phase: &Phase,
        sizes: &[i64],
        locate: &mut Locate<'_>,
        times: Times<'_>,
    ) -> Result<()>;

    /// The address of a slot, after a run. For reading only.
    fn slot(&self, slot: usize) -> usize;
}

pub(crate) type Locate<'a> = dyn FnMut(Storage) -> Option<usize> + 'a;

/// If given, each launch is timed by itself, and has a place here.
pub(crate) type Times<'a> = Option<&'a mut [Duration]>;

/// A number of bytes or of tasks.
pub(crate) fn count(formula: &Formula, sizes: &[i64]) -> Result<usize> {
    let value = formula.evaluate(sizes).and_then(|value| usize::try_from(value.max(0)).ok());
    value.ok_or_else(|| {
        Error::system("with these sizes, a temporary array or a number of tasks is larger than any memory")
    })
}

/// A program that is ready to run on one device. Clones share everything.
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
    workspaces: Mutex<Vec<Box<dyn Workspace>>>,
}

struct Bound {
    /// Those that the params give; the rest are unknown.
    sizes: Sizes,
    /// Copies of the params that calls read as they are.
    params: Vec<Option<NdArray>>,
    workspace: Box<dyn Workspace>,
}

impl Module {
    /// Compiles the plan's source, or finds it in the cache, and loads it. The plan is trusted as a library would be.
    pub fn new(plan: Plan, toolchain: &Toolchain) -> Result<Self> {
        let (location, kernels): (_, Arc<dyn Kernels>) = match toolchain {
            Toolchain::Cpu(compiler) => (Location::Host, Arc::new(cpu::Functions::load(&plan, compiler)?)),
            Toolchain::Cuda(gpu, nvrtc) => (Location::Gpu(gpu), Arc::new(cuda::Functions::load(&plan, gpu, nvrtc)?)),
        };
        let module =
            Self { code: Arc::new(Code { plan, location, kernels, workspaces: Mutex::default() }), bound: None };
        if module.signature().params.is_empty() { module.bind(&[]) } else { Ok(module) }
    }

    /// What it takes and gives.
    pub fn signature(&self) -> &Signature {
        &self.code.plan.signature
    }

    /// The module with these values for its params, in the signature's order. They may be on any device.
    pub fn bind(&self, params: &[&NdArray]) -> Result<Self> {
        let Code { plan, location, kernels, .. } = &*self.code;
        let sizes = plan.signature.solve_params(params)?;
        let mut is_kept = vec![false; params.len()];
        for argument in plan.call.launches.iter().flat_map(|launch| &launch.arguments) {
            if let Storage::Param(position) = argument.storage {
                is_kept[position] = true;
            }
        }
        let copy = |(param, &is_kept): (&&NdArray, _)| {
            (is_kept || param.location() != *location).then(|| param.to_device(location))
        };
        let mut copies = params.iter().zip(&is_kept).map(|it| copy(it).transpose()).collect::<Result<Vec<_>>>()?;
        let mut locate = |storage| match storage {
            Storage::Param(position) => Some(copies[position].as_ref().unwrap_or(params[position]).address()),
            _ => None,
        };
        let mut workspace = kernels.clone().workspace();
        // SAFETY: the params were checked just now, and the phase writes only to its slots.
        unsafe { workspace.run(plan, &plan.bind, &sizes, &mut locate, None)? };
        copies.iter_mut().zip(is_kept).for_each(|(copy, is_kept)| _ = copy.take_if(|_| !is_kept));
        Ok(Self { code: self.code.clone(), bound: Some(Arc::new(Bound { sizes, params: copies, workspace })) })
    }

    fn bound(&self) -> Result<&Bound> {
        self.bound.as_deref().ok_or_else(|| self.signature().unbound())
    }

    /// Checks the arrays, and computes new ones.
    pub fn run(&self, inputs: &[&NdArray]) -> Result<Vec<NdArray>> {
        let sizes = self.signature().solve_call(&self.bound()?.sizes, inputs)?;
        let new = |shape: &[usize], dtype| NdArray::for_output(shape, dtype, self.code.location);
        let mut outputs = self.signature().allocate_outputs(&sizes, new)?;
        self.run_into(inputs, &mut outputs).map(|()| outputs)
    }

    /// Checks the arrays, and computes `outputs`.
    pub fn run_into(&self, inputs: &[&NdArray], outputs: &mut [NdArray]) -> Result<()> {
        self.call(inputs, outputs, None)
    }

    /// Times each launch, in calls that take about `duration` together.
    pub fn profile(&self, inputs: &[&NdArray], duration: Duration) -> Result<Profile> {
        let (plan, mut outputs) = (&self.code.plan, self.run(inputs)?);
        let (start, mut calls) = (Instant::now(), Vec::new());
        while calls.len() < 3 || start.elapsed() < duration && calls.len() < 10_000 {
            let mut times = vec![Duration::ZERO; plan.call.launches.len()];
            self.call(inputs, &mut outputs, Some(&mut times))?;
            calls.push(times);
        }
        Ok(Profile::new(plan, &plan.signature.solve_call(&self.bound()?.sizes, inputs)?, &calls))
    }

    fn call(&self, inputs: &[&NdArray], outputs: &mut [NdArray], times: Times<'_>) -> Result<()> {
        let (Code { plan, location, kernels, workspaces }, bound) = (&*self.code, self.bound()?);
        let sizes = plan.signature.solve_call(&bound.sizes, inputs)?;
        plan.signature.check_outputs(&sizes, outputs.iter())?;
        location.check("input", &plan.signature.inputs, inputs.iter().copied())?;
        location.check("output", &plan.signature.outputs, outputs.iter())?;
        let mut locate = |storage| match storage {
            Storage::Input(position) => Some(inputs[position].address()),
            Storage::Param(position) => bound.params[position].as_ref().map(NdArray::address),
            Storage::Output(position) => Some(outputs[position].address_mut()),
            Storage::Bound(slot) => Some(bound.workspace.slot(slot)),
            Storage::Temporary(_) => None,
        };
        let pool = || workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let mut workspace = pool().pop().unwrap_or_else(|| kernels.clone().workspace());
        // SAFETY: the arrays were checked just now, and the outputs are borrowed exclusively. A GPU may run the call
        // after the borrows end, but in its one stream, and so before any later use or release of the arrays.
        let result = unsafe { workspace.run(plan, &plan.call, &sizes, &mut locate, times) };
        pool().push(workspace);
        result
    }
}

/// The address that a kernel is given. `slot` gives those of the running phase's own slots.
pub(crate) fn address(argument: &Argument, locate: &mut Locate<'_>, slot: impl FnOnce(usize) -> usize) -> usize {
    let start = match (locate(argument.storage), argument.storage) {
        (Some(start), _) => start,
        (None, Storage::Bound(number) | Storage::Temporary(number)) => slot(number),
        (None, other) => unreachable!("{other:?} is not available in this phase"),
    };
    start.wrapping_add_signed(argument.offset as isize)
}
