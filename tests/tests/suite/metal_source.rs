//! Tests what naga makes of the source for Metal, which needs no Mac.

use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use tenweft::prelude::*;
use tenweft_tests::report;

use crate::other_compilers::{cases, lowered, with_every_operation};

#[test]
fn naga_translates_to_metal_all_that_has_no_f64() {
    let metal = "metal".parse().unwrap();
    let mut kernels = 0;
    for (name, graph) in with_every_operation(cases()) {
        let has_f64 = graph.inputs().iter().chain(graph.outputs()).any(|tensor| tensor.dtype() == DType::F64);
        let lowered = match lowered(&graph, &metal) {
            Err(error) if has_f64 && error.is_unavailable() && error.to_string().contains("lacks f64") => continue,
            other => other.unwrap(),
        };
        let source = lowered.source();
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&source)));
        let validated = Validator::new(ValidationFlags::all(), Capabilities::SHADER_INT64).validate(&module);
        let info = validated.unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&source)));
        let options = msl::Options { lang_version: (2, 4), ..Default::default() };
        let (text, translated) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(
            translated.entry_point_names.iter().all(|name| name.as_ref().is_ok_and(|name| text.contains(name))),
            "{name}"
        );
        assert_eq!(translated.entry_point_names.len(), lowered.kernel_count());
        kernels += lowered.kernel_count();
    }
    report(&format!("naga translated {kernels} kernels to Metal"));
}
