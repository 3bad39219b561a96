//! Converts a manifest to the latest stored version, or refuses a plan that the format cannot hold.
//!
//! Each function takes its value apart with no `..`. A new field of a plan therefore stops this file from compiling,
//! until somebody decides whether the field is stored, ignored or refused.

use tenweft_abi::plan::{
    Argument, Assertion, Assignment, Check, Formula, Kernel, Launch, Loop, Measurement, Phase, Port, Preparation,
    Signature, Storage, Stride, Unit,
};
use tenweft_abi::{DType, Plan, Result, bail, ensure};

use super::format;
use super::manifest::{BoundParams, Manifest, Span, StoredArray};

pub(super) fn manifest(manifest: &Manifest) -> Result<format::Manifest> {
    let Manifest { plan: exported_plan, constants, bound, images } = manifest;
    Ok(format::Manifest {
        plan: plan(exported_plan)?,
        constants: constants.iter().map(array).collect::<Result<_>>()?,
        binding: bound.as_ref().map(bound_params).transpose()?,
        images: images.iter().map(|images| images.iter().map(span).collect()).collect(),
    })
}

fn span(span: &Span) -> format::Span {
    format::Span { start: span.start, end: span.end }
}

fn array(array: &StoredArray) -> Result<format::StoredArray> {
    let StoredArray { dtype: element, shape, span: place } = array;
    Ok(format::StoredArray { dtype: dtype(*element)?, shape: shape.clone(), span: span(place) })
}

fn kept_arrays(arrays: &[Option<StoredArray>]) -> Result<Vec<Option<format::StoredArray>>> {
    arrays.iter().map(|kept| kept.as_ref().map(array).transpose()).collect()
}

fn bound_params(bound: &BoundParams) -> Result<format::BoundParams> {
    let BoundParams { sizes, params, slots } = bound;
    Ok(format::BoundParams { sizes: sizes.clone(), params: kept_arrays(params)?, slots: kept_arrays(slots)? })
}

fn plan(plan: &Plan) -> Result<format::Plan> {
    // The manifest lists the constants itself, as spans.
    let Plan { target, constants: _, signature: interface, units, kernels, bind, preparations, call } = plan;
    Ok(format::Plan {
        target: target.clone(),
        signature: signature(interface)?,
        units: units.iter().map(unit).collect(),
        kernels: kernels.iter().map(kernel).collect(),
        bind: phase(bind)?,
        preparations: preparations.iter().map(preparation).collect(),
        call: phase(call)?,
    })
}

fn signature(signature: &Signature) -> Result<format::Signature> {
    let Signature { sizes, derived, measured, inputs, params, outputs, checks, assignments } = signature;
    Ok(format::Signature {
        sizes: sizes.clone(),
        derived: formulas(derived),
        measured: measured.clone(),
        inputs: ports(inputs)?,
        params: ports(params)?,
        outputs: ports(outputs)?,
        checks: checks.iter().map(check).collect(),
        assignments: assignments
            .iter()
            .map(|&Assignment { input, output }| format::Assignment { input, output })
            .collect(),
    })
}

fn ports(ports: &[Port]) -> Result<Vec<format::Port>> {
    ports.iter().map(port).collect()
}

fn port(port: &Port) -> Result<format::Port> {
    let Port { name, dtype: element, shape, declaration, gives_size } = port;
    Ok(format::Port {
        name: name.clone(),
        dtype: dtype(*element)?,
        shape: formulas(shape),
        declaration: declaration.clone(),
        gives_size: *gives_size,
    })
}

fn check(check: &Check) -> format::Check {
    let Check { slack, sizes, message } = check;
    format::Check { slack: formula(slack), sizes: sizes.clone(), message: message.clone() }
}

fn unit(unit: &Unit) -> format::Unit {
    let Unit { source, flags } = unit;
    format::Unit { source: source.clone(), flags: flags.clone() }
}

fn kernel(kernel: &Kernel) -> format::Kernel {
    // Only targets that cannot be exported use bindings.
    let Kernel { name, symbol, unit, tasks, scratch, threads, sizes, span: _, key: _, bindings: _ } = kernel;
    format::Kernel {
        name: name.clone(),
        symbol: symbol.clone(),
        unit: *unit,
        tasks: formula(tasks),
        scratch: formula(scratch),
        threads: *threads,
        sizes: sizes.clone(),
    }
}

fn phase(phase: &Phase) -> Result<format::Phase> {
    let Phase { slots, launches, exchanges, loops, first_overwrite, measurements } = phase;
    ensure!(exchanges.is_empty(), "a module with collectives cannot be exported");
    Ok(format::Phase {
        slots: formulas(slots),
        launches: launches.iter().map(launch).collect(),
        loops: loops.iter().map(stored_loop).collect(),
        first_overwrite: *first_overwrite,
        measurements: measurements.iter().map(measurement).collect(),
    })
}

fn measurement(&Measurement { launch, argument, size, slots }: &Measurement) -> format::Measurement {
    format::Measurement { launch, argument, size, slots }
}

fn stored_loop(repeated: &Loop) -> format::Loop {
    let Loop { launches, steps, swaps, running, has_independent_tasks } = repeated;
    format::Loop {
        launches: span(launches),
        steps: formula(steps),
        swaps: swaps.clone(),
        running: *running,
        has_independent_tasks: *has_independent_tasks,
    }
}

fn stride(stride: &Stride) -> format::Stride {
    let Stride { of_loop, bytes } = stride;
    format::Stride { of_loop: *of_loop, bytes: formula(bytes) }
}

fn preparation(preparation: &Preparation) -> format::Preparation {
    let Preparation { launches, recipe } = preparation;
    format::Preparation { launches: *launches, recipe: recipe.clone() }
}

fn launch(launch: &Launch) -> format::Launch {
    let Launch { kernel, arguments, assertion: checked, operations, bytes } = launch;
    format::Launch {
        kernel: *kernel,
        arguments: arguments.iter().map(argument).collect(),
        assertion: checked.as_ref().map(assertion),
        operations: formula(operations),
        bytes: formula(bytes),
    }
}

fn assertion(assertion: &Assertion) -> format::Assertion {
    match assertion.clone() {
        Assertion::Code { argument, failures } => format::Assertion::Code { argument, failures: failures.0 },
        Assertion::Flag { argument, message } => format::Assertion::Flag(argument, message),
    }
}

fn argument(argument: &Argument) -> format::Argument {
    let Argument { storage, offset, sized_offset, strides } = argument;
    let storage = match *storage {
        Storage::Input(position) => format::Storage::Input(position),
        Storage::Param(position) => format::Storage::Param(position),
        Storage::Output(position) => format::Storage::Output(position),
        Storage::Bound(slot) => format::Storage::Bound(slot),
        Storage::Temporary(slot) => format::Storage::Temporary(slot),
    };
    format::Argument {
        storage,
        offset: *offset,
        sized_offset: sized_offset.as_ref().map(formula),
        strides: strides.iter().map(stride).collect(),
    }
}

fn formulas(formulas: &[Formula]) -> Vec<format::Formula> {
    formulas.iter().map(formula).collect()
}

fn formula(value: &Formula) -> format::Formula {
    match value {
        Formula::Constant(value) => format::Formula::Constant(*value),
        Formula::Size(index) => format::Formula::Size(*index),
        Formula::Sum(terms) => format::Formula::Sum(formulas(terms)),
        Formula::Product(factors) => format::Formula::Product(formulas(factors)),
        Formula::Min(parts) => format::Formula::Min(formulas(parts)),
        Formula::FloorDiv(pair) => format::Formula::FloorDiv(Box::new(pair.each_ref().map(formula))),
        Formula::FloorMod(pair) => format::Formula::FloorMod(Box::new(pair.each_ref().map(formula))),
    }
}

fn dtype(dtype: DType) -> Result<format::DType> {
    Ok(match dtype {
        DType::Bool => format::DType::Bool,
        DType::U8 => format::DType::U8,
        DType::U16 => format::DType::U16,
        DType::U32 => format::DType::U32,
        DType::U64 => format::DType::U64,
        DType::I8 => format::DType::I8,
        DType::I16 => format::DType::I16,
        DType::I32 => format::DType::I32,
        DType::I64 => format::DType::I64,
        DType::F16 => format::DType::F16,
        DType::BF16 => format::DType::BF16,
        DType::F32 => format::DType::F32,
        DType::F64 => format::DType::F64,
        _ => bail!("the format of exported modules has no {dtype}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_has_every_dtype() {
        for &element in DType::ALL {
            assert!(dtype(element).is_ok(), "{element} needs a new version of the format");
        }
    }
}
