//! Writes a library's package: first the values, then a GPU's images, and last the manifest.

use std::path::Path;

use tenweft_abi::{Plan, Result, Target};
use tenweft_runtime::package::{Manifest, Mapping, Span, Writer};
use tenweft_runtime::{Image, Module, Nvrtc, compile_all};

/// A package that has been written.
pub(crate) struct Packed {
    pub file: Mapping,
    pub manifest: Manifest,
    /// The part of the package that holds the constants and the bound params. A GPU is given it in one copy.
    pub values: Span,
}

pub(crate) fn write(path: &Path, plan: &Plan, target: &Target, module: Option<&Module>) -> Result<Packed> {
    let mut writer = Writer::create(path)?;
    let values_start = writer.position();
    let mut constants = Vec::new();
    for constant in &plan.constants {
        constants.push(writer.store(constant)?);
    }
    let bound = match module {
        Some(module) => module.store_bound_params(&mut writer)?,
        None => None,
    };
    let values = values_start..writer.position();
    let images = if target.is_gpu() { write_images(&mut writer, plan, target)? } else { Vec::new() };
    let manifest = Manifest { plan: plan.clone(), constants, bound, images };
    Ok(Packed { file: writer.finish(&manifest)?, manifest, values })
}

/// Each unit gets machine code for the target's architecture, and PTX for later ones.
fn write_images(writer: &mut Writer, plan: &Plan, target: &Target) -> Result<Vec<Vec<Span>>> {
    let to_machine_code = Nvrtc::find(target, Image::Cubin)?;
    let to_ptx = Nvrtc::find(target, Image::Ptx)?;
    let all_machine_code = compile_all(&to_machine_code, &plan.units)?;
    let all_ptx = compile_all(&to_ptx, &plan.units)?;
    let mut images = Vec::new();
    for (machine_code, ptx) in all_machine_code.iter().zip(&all_ptx) {
        images.push(vec![writer.add(&machine_code.bytes)?, writer.add(&ptx.bytes)?]);
    }
    Ok(images)
}
