//! Tests a plan's two stored forms: its own, which is whole and disposable, and the frozen form of exported modules.

use std::fs;
use std::path::Path;

use tenweft_abi::plan::{
    Argument, Assertion, Binding, Collective, Exchange, Formula, Members, Purpose, Reduce, Storage,
};
use tenweft_abi::{DType, Plan, Result};
use tenweft_runtime::package::{Manifest, Package, Writer};

fn library(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/suite/fixtures/module-{name}.so"))).unwrap()
}

fn stored_json(package: &[u8]) -> String {
    let start = u64::from_le_bytes(package[32..40].try_into().unwrap()) as usize;
    String::from_utf8(package[start..].to_vec()).unwrap()
}

/// A package that holds only `manifest`.
fn written(manifest: &Manifest) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    Ok(Writer::create(&folder.path().join("package"))?.finish(manifest)?.bytes().to_vec())
}

fn exchange() -> Exchange {
    let argument = Argument { storage: Storage::Temporary(0), offset: 0, sized_offset: None, strides: Vec::new() };
    Exchange {
        position: 1,
        collective: Collective::AllReduce(Reduce::Max),
        members: Members { ranks: [4, 2, 7].into(), position: 1 },
        dtype: DType::F32,
        arguments: vec![argument; 2],
        source_shape: vec![Formula::Size(0)],
        result_shape: vec![Formula::Constant(3)],
        purpose: Purpose(vec![("all_reduce of f32".into(), vec![Formula::Size(0)])]),
    }
}

#[test]
fn a_manifest_of_version_2_is_written_as_it_was_stored() -> Result<()> {
    for name in ["v2-x86-64", "v2-sized-x86-64", "v2-cuda"] {
        let library = library(name);
        let package = Package::find(&library)?;
        assert_eq!(stored_json(&written(&package.manifest)?), stored_json(package.bytes), "{name}");
    }
    Ok(())
}

#[test]
fn a_plan_of_version_1_survives_being_exported_again() -> Result<()> {
    let library = library("v1-x86-64");
    let manifest = Package::find(&library)?.manifest;
    let mut assertions = manifest.plan.call.launches.iter().map(|launch| &launch.assertion);
    assert!(assertions.any(|assertion| matches!(assertion, Some(Assertion::Flag { .. }))));
    let again = Package::read(&written(&manifest)?)?.manifest;
    assert_eq!(format!("{:?}", again.plan), format!("{:?}", manifest.plan));
    Ok(())
}

#[test]
fn the_exported_format_refuses_what_it_cannot_hold() -> Result<()> {
    let mut manifest = Package::find(&library("v2-x86-64"))?.manifest;
    manifest.plan.call.exchanges.push(exchange());
    assert!(written(&manifest).unwrap_err().to_string().contains("collectives cannot be exported"));
    Ok(())
}

#[test]
fn a_plan_serializes_whole() -> Result<()> {
    for name in ["v1-x86-64", "v2-x86-64", "v2-sized-x86-64"] {
        let mut plan = Package::find(&library(name))?.manifest.plan;
        plan.kernels[0].bindings.push(Binding { arguments: vec![2, 0], is_written: true });
        plan.call.exchanges.push(exchange());
        let read: Plan = serde_json::from_str(&serde_json::to_string(&plan).unwrap()).unwrap();
        assert_eq!(format!("{read:?}"), format!("{plan:?}"), "{name}");
    }
    Ok(())
}
