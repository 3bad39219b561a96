//! Makes a module of an exported library, and stores a module's bound params for one.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use tenweft_abi::plan::Storage;
use tenweft_abi::{DType, Error, Result, Target, bail};

use crate::gpu::Gpu;
use crate::kernels::{Kernels, count};
use crate::module::{Bound, Slots};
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
        let (plan, location) = (self.plan(), self.location());
        let Some(bound) = self.bound().ok().filter(|_| !plan.signature.params.is_empty()) else { return Ok(None) };
        let mut store = |array: &NdArray| Ok(writer.store(&*array.host()?));
        let params =
            bound.params.iter().map(|param| param.as_ref().map(&mut store).transpose()).collect::<Result<_>>()?;
        let read: HashSet<Storage> = plan.call.storages().collect();
        let mut store_slot = |slot: usize| {
            let bytes = count(&plan.bind.slots[slot], &bound.sizes)?;
            // SAFETY: the slot is that large, lives as long as `bound`, and is only read.
            store(&unsafe { NdArray::foreign(bound.slots.address(slot), vec![bytes], DType::U8, location) }?)
        };
        let slots = (0..plan.bind.slots.len())
            .map(|slot| read.contains(&Storage::Bound(slot)).then(|| store_slot(slot)).transpose());
        Ok(Some(Binding { sizes: bound.sizes.to_vec(), params, slots: slots.collect::<Result<_>>()? }))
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
    let place = |stored: &Stored| NdArray::from_host(package.array(stored)?).moved_to(location);
    let all =
        |stored: &[Option<Stored>]| stored.iter().map(|it| it.as_ref().map(place).transpose()).collect::<Result<_>>();
    let bound = match &manifest.binding {
        Some(it) => {
            Some(Bound { sizes: it.sizes[..].into(), params: all(&it.params)?, slots: Slots::Loaded(all(&it.slots)?) })
        }
        None => None,
    };
    Module::assemble(plan, location, kernels, bound)
}
