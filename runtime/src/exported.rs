//! Makes a module of an exported library, and stores a module's bound params for one.

use std::path::Path;
use std::sync::Arc;

use tenweft_abi::{Error, Plan, Result, Target, bail};

use crate::array::Elements;
use crate::bind::{Bound, Kept};
use crate::gpu::Gpu;
use crate::kernels::Kernels;
use crate::package::{Binding, Package, Span, Stored, Writer};
use crate::{Location, Module, NdArray, cpu, cuda};

impl Module {
    /// Loads a library that tenweft exported. It has the params that it was exported with, if any.
    ///
    /// The library's code is run as any shared library's is, so load only files that you trust.
    pub fn load(path: impl AsRef<Path>, location: impl AsRef<Location>) -> Result<Self> {
        let path = path.as_ref();
        load(path, *location.as_ref()).map_err(|error| error.context(format!("cannot load {}", path.display())))
    }

    /// Writes what calls read of the bound params. `None` if there are none.
    #[doc(hidden)]
    pub fn store_binding(&self, writer: &mut Writer) -> Result<Option<Binding>> {
        let count = self.signature().params.len();
        let Some(bound) = self.bound().ok().filter(|_| count > 0) else { return Ok(None) };
        let mut store_all = |arrays: &[Option<Kept>]| -> Result<Vec<Option<Stored>>> {
            let mut stored = Vec::new();
            for kept in arrays {
                stored.push(match kept {
                    Some(kept) => Some(writer.store(&*kept.array().host()?)?),
                    None => None,
                });
            }
            Ok(stored)
        };
        let params = store_all(&bound.params[..count])?;
        Ok(Some(Binding { sizes: bound.sizes.to_vec(), params, slots: store_all(&bound.slots)? }))
    }
}

fn load(path: &Path, location: Location) -> Result<Module> {
    let library = std::fs::read(path).map_err(|error| Error::system(error.to_string()))?;
    let package = Package::find(&library)?;
    let (manifest, mut plan) = (&package.manifest, package.manifest.plan.clone());
    let target: Target = plan.target.parse()?;
    let kernels: Arc<dyn Kernels> = match (location, location.cuda()) {
        (Location::Host, _) if !target.is_gpu() => {
            if !target.instructions().is_present() {
                let error = Error::unavailable(format!("this CPU cannot run {target}"));
                return Err(error.help("export the library again with a lower `--cpu`"));
            }
            Arc::new(cpu::Functions::exported(&plan, path, &library, &package.table_symbol())?)
        }
        (_, Some(gpu)) if target.is_gpu() => {
            if !gpu.target().runs(&target) {
                let error = Error::unavailable(format!("it is for {target}, which this GPU cannot run"));
                return Err(error.help(format!("export it again for {}", gpu.target())));
            }
            gpu.check_package(&package, &target)?;
            // The driver needs an image aligned, as a fresh allocation is.
            let copies = |spans: &Vec<Span>| spans.iter().map(|span| Ok(package.span(span)?.to_vec())).collect();
            Arc::new(cuda::Functions::load(
                &plan,
                gpu,
                &manifest.images.iter().map(copies).collect::<Result<Vec<_>>>()?,
            )?)
        }
        _ => bail!("it is for {target}, and cannot run on {location}"),
    };
    plan.constants = manifest.constants.iter().map(|it| package.array(it).map(Arc::new)).collect::<Result<_>>()?;
    let bound = manifest.binding.as_ref().map(|binding| restore(&package, binding, &plan, location)).transpose()?;
    Module::assemble(plan, location, kernels, bound)
}

/// The params as they were bound when the module was exported.
fn restore(package: &Package<'_>, binding: &Binding, plan: &Plan, location: Location) -> Result<Bound> {
    let place = |stored: &Stored| Kept::of(&NdArray::from_host(package.array(stored)?), location);
    let place_all = |stored: &[Option<Stored>]| -> Result<Vec<Option<Kept>>> {
        stored.iter().map(|stored| stored.as_ref().map(place).transpose()).collect()
    };
    let mut params = place_all(&binding.params)?;
    for values in &plan.constants {
        params.push(Some(Kept::of(&NdArray(Elements::Host(values.clone())), location)?));
    }
    Ok(Bound { sizes: binding.sizes[..].into(), params, slots: place_all(&binding.slots)? })
}
