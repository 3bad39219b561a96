//! A plan with its kernels loaded and its params bound.

use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;
use tenweft_abi::plan::{Signature, Sizes, Storage};
use tenweft_abi::{HostArray, Plan, Result};

use crate::launch::{Arena, Workspace};
use crate::library::{Function, Library};
use crate::{Compiler, NdArray, cache};

/// A program that is ready to run on the CPU. Clones share everything.
#[derive(Clone)]
pub struct Module {
    code: Arc<Code>,
    bound: Option<Arc<Bound>>,
}

struct Code {
    plan: Plan,
    functions: Vec<Function>,
    _libraries: Vec<Library>,
    /// Calls that run at once take one each.
    workspaces: Mutex<Vec<Workspace>>,
}

struct Bound {
    /// Those that the params give; the rest are unknown.
    sizes: Sizes,
    /// Copies of the params that calls read as they are.
    params: Vec<Option<HostArray>>,
    arena: Arena,
}

impl Module {
    /// Compiles the plan's source, or finds it in the cache, and loads it. The plan is trusted as a library would be.
    pub fn new(plan: Plan, compiler: &Compiler) -> Result<Self> {
        let libraries = plan.units.par_iter().map(|unit| cache::library(unit, compiler)).collect::<Result<Vec<_>>>()?;
        let functions =
            plan.kernels.iter().map(|kernel| libraries[kernel.unit].function(&kernel.symbol)).collect::<Result<_>>()?;
        let module = Self {
            code: Arc::new(Code { plan, functions, _libraries: libraries, workspaces: Mutex::default() }),
            bound: None,
        };
        if module.signature().params.is_empty() { module.bind(&[]) } else { Ok(module) }
    }

    /// What it takes and gives.
    pub fn signature(&self) -> &Signature {
        &self.code.plan.signature
    }

    /// The module with these values for its params, in the signature's order.
    pub fn bind(&self, params: &[&HostArray]) -> Result<Self> {
        let Code { plan, functions, .. } = &*self.code;
        let sizes = plan.signature.solve_params(params)?;
        let mut workspace = Workspace::default();
        let locate =
            |storage| if let Storage::Param(position) = storage { Some(address(params[position])) } else { None };
        // SAFETY: the params were checked just now, and the phase writes only to its arena.
        unsafe { workspace.run((plan, functions), &plan.bind, &sizes, locate)? };
        let mut copies: Vec<Option<HostArray>> = params.iter().map(|_| None).collect();
        for argument in plan.call.launches.iter().flat_map(|launch| &launch.arguments) {
            if let Storage::Param(position) = argument.storage
                && copies[position].is_none()
            {
                copies[position] = Some(params[position].try_clone()?);
            }
        }
        Ok(Self {
            code: self.code.clone(),
            bound: Some(Arc::new(Bound { sizes, params: copies, arena: workspace.arena })),
        })
    }

    /// The sizes that the params give, or an error if they are not bound.
    pub fn bound_sizes(&self) -> Result<&[i64]> {
        Ok(&self.bound()?.sizes)
    }

    fn bound(&self) -> Result<&Bound> {
        self.bound.as_deref().ok_or_else(|| self.signature().unbound())
    }

    /// Checks the arrays, and computes `outputs`.
    pub fn run_into(&self, inputs: &[&HostArray], outputs: &mut [NdArray]) -> Result<()> {
        let (Code { plan, functions, workspaces, .. }, bound) = (&*self.code, self.bound()?);
        let sizes = plan.signature.solve_call(&bound.sizes, inputs)?;
        plan.signature.check_outputs(&sizes, outputs.iter().map(NdArray::host))?;
        let locate = |storage| match storage {
            Storage::Input(position) => Some(address(inputs[position])),
            Storage::Param(position) => bound.params[position].as_ref().map(address),
            Storage::Output(position) => Some(outputs[position].host_mut().bytes_mut().as_mut_ptr()),
            Storage::Bound(slot) => Some(bound.arena.slot(slot)),
            Storage::Temporary(_) => None,
        };
        let pool = || workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let mut workspace = pool().pop().unwrap_or_default();
        // SAFETY: the arrays were checked just now, and the outputs are borrowed exclusively.
        let result = unsafe { workspace.run((plan, functions), &plan.call, &sizes, locate) };
        pool().push(workspace);
        result
    }
}

/// For reading only.
fn address(array: &HostArray) -> *mut u8 {
    array.bytes().as_ptr().cast_mut()
}
