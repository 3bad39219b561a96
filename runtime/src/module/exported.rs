//! Makes a module of an exported library, and stores a module's bound params for an export.

use std::path::Path;
use std::sync::Arc;

use tenweft_abi::{Error, Plan, Result, Target, bail};

use super::api::Module;
use super::bind::Bound;
use super::call::LoadedPlan;
use super::sharing::Kept;
use crate::array::NdArray;
use crate::backends::cpu;
use crate::device::Location;
use crate::package::{BoundParams, Package, StoredArray, Writer};

impl Module {
    /// Loads a library that tenweft exported. It has the params that it was exported with, if any.
    ///
    /// The library's code is run as any shared library's is, so load only files that you trust.
    pub fn load(path: impl AsRef<Path>, location: impl AsRef<Location>) -> Result<Self> {
        let path = path.as_ref();
        load(path, *location.as_ref()).map_err(|error| error.context(format!("cannot load {}", path.display())))
    }

    /// Writes what calls read of the bound params. `None` if the module has no params, or they are not bound.
    #[doc(hidden)]
    pub fn store_bound_params(&self, writer: &mut Writer) -> Result<Option<BoundParams>> {
        let param_count = self.signature().params.len();
        let Ok(bound) = self.bound() else { return Ok(None) };
        if param_count == 0 {
            return Ok(None);
        }
        // The constants, which follow the params, are stored apart.
        let params = store(&bound.params[..param_count], writer)?;
        let slots = store(&bound.slots, writer)?;
        Ok(Some(BoundParams { sizes: bound.sizes.to_vec(), params, slots }))
    }
}

fn store(arrays: &[Option<Kept>], writer: &mut Writer) -> Result<Vec<Option<StoredArray>>> {
    let mut stored = Vec::new();
    for kept in arrays {
        stored.push(match kept {
            Some(kept) => Some(writer.store(&*kept.array().host()?)?),
            None => None,
        });
    }
    Ok(stored)
}

fn load(path: &Path, location: Location) -> Result<Module> {
    let library = std::fs::read(path).map_err(|error| Error::system(error.to_string()))?;
    let package = Package::find(&library)?;
    let mut plan = package.manifest.plan.clone();
    let target: Target = plan.target.parse()?;
    let kernels = match location {
        Location::Host if !target.is_gpu() => cpu::load_exported(path, &library, &package, &target)?,
        Location::Gpu(gpu) if target.is_gpu() => gpu.load_exported(&package, &target)?,
        _ => bail!("it is for {target}, and cannot run on {location}"),
    };
    for constant in &package.manifest.constants {
        plan.constants.push(Arc::new(package.array(constant)?));
    }
    let bound = match &package.manifest.bound {
        Some(stored) => Some(restore(&package, stored, &plan, location)?),
        None => None,
    };
    Module::assemble(LoadedPlan::new(plan, location, kernels), bound)
}

/// The params as they were bound when the module was exported.
fn restore(package: &Package<'_>, stored: &BoundParams, plan: &Plan, location: Location) -> Result<Bound> {
    let mut params = place(package, &stored.params, location)?;
    for constant in &plan.constants {
        params.push(Some(Kept::of(&NdArray::from_shared_host(constant.clone()), location)?));
    }
    Ok(Bound { sizes: stored.sizes[..].into(), params, slots: place(package, &stored.slots, location)? })
}

/// Copies stored arrays to `location`.
fn place(package: &Package<'_>, arrays: &[Option<StoredArray>], location: Location) -> Result<Vec<Option<Kept>>> {
    let mut placed = Vec::new();
    for stored in arrays {
        placed.push(match stored {
            Some(stored) => Some(Kept::of(&NdArray::from_host(package.array(stored)?), location)?),
            None => None,
        });
    }
    Ok(placed)
}
