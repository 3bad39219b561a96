//! Converts a stored manifest of any version to today's types. What a version lacks gets its neutral value.

use tenweft_abi::plan::{
    Argument, Assertion, Assignment, Check, Failures, Formula, Kernel, Launch, Loop, Measurement, Phase, Port,
    Preparation, Signature, Storage, Stride, Unit,
};
use tenweft_abi::{DType, Plan};

use super::format;
use super::manifest::{BoundParams, Manifest, Span, StoredArray};

pub(super) fn manifest(stored: format::Manifest) -> Manifest {
    Manifest {
        plan: plan(stored.plan),
        constants: stored.constants.into_iter().map(array).collect(),
        bound: stored.binding.map(bound_params),
        images: stored.images.into_iter().map(|images| images.into_iter().map(span).collect()).collect(),
    }
}

fn span(stored: format::Span) -> Span {
    stored.start..stored.end
}

fn array(stored: format::StoredArray) -> StoredArray {
    StoredArray { dtype: dtype(stored.dtype), shape: stored.shape, span: span(stored.span) }
}

fn bound_params(stored: format::BoundParams) -> BoundParams {
    BoundParams {
        sizes: stored.sizes,
        params: stored.params.into_iter().map(|param| param.map(array)).collect(),
        slots: stored.slots.into_iter().map(|slot| slot.map(array)).collect(),
    }
}

fn plan(stored: format::Plan) -> Plan {
    Plan {
        target: stored.target,
        constants: Vec::new(),
        signature: signature(stored.signature),
        units: stored.units.into_iter().map(unit).collect(),
        kernels: stored.kernels.into_iter().map(kernel).collect(),
        bind: phase(stored.bind),
        preparations: stored.preparations.into_iter().map(preparation).collect(),
        call: phase(stored.call),
    }
}

fn signature(stored: format::Signature) -> Signature {
    Signature {
        sizes: stored.sizes,
        derived: formulas(stored.derived),
        measured: stored.measured,
        inputs: ports(stored.inputs),
        params: ports(stored.params),
        outputs: ports(stored.outputs),
        checks: stored.checks.into_iter().map(check).collect(),
        assignments: stored
            .assignments
            .into_iter()
            .map(|format::Assignment { input, output }| Assignment { input, output })
            .collect(),
    }
}

fn ports(stored: Vec<format::Port>) -> Vec<Port> {
    stored.into_iter().map(port).collect()
}

fn port(stored: format::Port) -> Port {
    Port {
        name: stored.name,
        dtype: dtype(stored.dtype),
        shape: formulas(stored.shape),
        declaration: stored.declaration,
        gives_size: stored.gives_size,
    }
}

fn check(stored: format::Check) -> Check {
    Check { slack: formula(stored.slack), sizes: stored.sizes, message: stored.message }
}

fn unit(stored: format::Unit) -> Unit {
    Unit { source: stored.source, flags: stored.flags }
}

fn kernel(stored: format::Kernel) -> Kernel {
    Kernel {
        name: stored.name,
        symbol: stored.symbol,
        unit: stored.unit,
        tasks: formula(stored.tasks),
        scratch: formula(stored.scratch),
        threads: stored.threads,
        sizes: stored.sizes,
        span: 0..0,
        key: None,
        bindings: Vec::new(),
    }
}

fn phase(stored: format::Phase) -> Phase {
    Phase {
        slots: formulas(stored.slots),
        launches: stored.launches.into_iter().map(launch).collect(),
        exchanges: Vec::new(),
        loops: stored.loops.into_iter().map(plan_loop).collect(),
        first_overwrite: stored.first_overwrite,
        measurements: stored.measurements.into_iter().map(measurement).collect(),
    }
}

fn measurement(format::Measurement { launch, argument, size, slots }: format::Measurement) -> Measurement {
    Measurement { launch, argument, size, slots }
}

fn plan_loop(stored: format::Loop) -> Loop {
    Loop {
        launches: stored.launches.start..stored.launches.end,
        steps: formula(stored.steps),
        swaps: stored.swaps,
        running: stored.running,
        has_independent_tasks: stored.has_independent_tasks,
    }
}

fn stride(stored: format::Stride) -> Stride {
    Stride { of_loop: stored.of_loop, bytes: formula(stored.bytes) }
}

fn preparation(stored: format::Preparation) -> Preparation {
    Preparation { launches: stored.launches, recipe: stored.recipe }
}

fn launch(stored: format::Launch) -> Launch {
    Launch {
        kernel: stored.kernel,
        arguments: stored.arguments.into_iter().map(argument).collect(),
        assertion: stored.assertion.map(assertion),
        operations: formula(stored.operations),
        bytes: formula(stored.bytes),
    }
}

fn assertion(stored: format::Assertion) -> Assertion {
    match stored {
        format::Assertion::Code { argument, failures } => Assertion::Code { argument, failures: Failures(failures) },
        format::Assertion::Flag(argument, message) => Assertion::Flag { argument, message },
    }
}

fn argument(stored: format::Argument) -> Argument {
    let storage = match stored.storage {
        format::Storage::Input(position) => Storage::Input(position),
        format::Storage::Param(position) => Storage::Param(position),
        format::Storage::Output(position) => Storage::Output(position),
        format::Storage::Bound(slot) => Storage::Bound(slot),
        format::Storage::Temporary(slot) => Storage::Temporary(slot),
    };
    Argument {
        storage,
        offset: stored.offset,
        sized_offset: stored.sized_offset.map(formula),
        strides: stored.strides.into_iter().map(stride).collect(),
    }
}

fn formulas(stored: Vec<format::Formula>) -> Vec<Formula> {
    stored.into_iter().map(formula).collect()
}

fn formula(stored: format::Formula) -> Formula {
    match stored {
        format::Formula::Constant(value) => Formula::Constant(value),
        format::Formula::Size(index) => Formula::Size(index),
        format::Formula::Sum(terms) => Formula::Sum(formulas(terms)),
        format::Formula::Product(factors) => Formula::Product(formulas(factors)),
        format::Formula::Min(parts) => Formula::Min(formulas(parts)),
        format::Formula::FloorDiv(pair) => Formula::FloorDiv(Box::new(pair.map(formula))),
        format::Formula::FloorMod(pair) => Formula::FloorMod(Box::new(pair.map(formula))),
    }
}

fn dtype(stored: format::DType) -> DType {
    match stored {
        format::DType::Bool => DType::Bool,
        format::DType::U8 => DType::U8,
        format::DType::U16 => DType::U16,
        format::DType::U32 => DType::U32,
        format::DType::U64 => DType::U64,
        format::DType::I8 => DType::I8,
        format::DType::I16 => DType::I16,
        format::DType::I32 => DType::I32,
        format::DType::I64 => DType::I64,
        format::DType::F16 => DType::F16,
        format::DType::BF16 => DType::BF16,
        format::DType::F32 => DType::F32,
        format::DType::F64 => DType::F64,
    }
}
