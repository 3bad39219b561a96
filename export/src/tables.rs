//! Prints a plan as the C tables that `support/plan.h` declares. Each initializer has its struct's fields in order.

use std::collections::HashSet;

use tenweft_abi::plan::{
    Argument, Assertion, Check, GPU_ARRAY_ALIGNMENT, Kernel, Launch, Loop, MAX_GPU_PARAMETERS, Phase, Port, Segment,
    Signature, Storage, Stride,
};
use tenweft_abi::{CpuFeature, Plan, Target, list};
use tenweft_runtime::package::{BoundParams, Manifest, Package, Span, StoredArray};
use tenweft_runtime::{CudaVersion, Image, compiler_of};

use crate::c_text::{array, counted, literal};
use crate::formulas::Formulas;

/// Stands for no formula or no size, in a field that holds the number of one.
const ABSENT: isize = -1;

/// `values` is the part of the package that holds the constants and the bound params.
pub(crate) fn print(package: &Package<'_>, values: &Span, target: &Target) -> String {
    let manifest = &package.manifest;
    let mut printer = Printer::default();
    printer.add_counts(manifest);
    printer.add_target(&manifest.plan, target);
    printer.add_signature(&manifest.plan.signature);
    printer.add_phases(&manifest.plan);
    printer.add_what_calls_read(&manifest.plan);
    printer.add_values(manifest, values);
    if target.is_gpu() {
        printer.add_images(package);
    } else {
        printer.add_functions(package);
    }
    let mut lines = printer.lines;
    lines.push(printer.formulas.into_function());
    lines.join("\n")
}

#[derive(Default)]
struct Printer {
    lines: Vec<String>,
    formulas: Formulas,
}

// The groups of tables.
impl Printer {
    fn define(&mut self, name: &str, value: usize) {
        self.lines.push(format!("#define {name} {value}"));
    }

    fn define_flag(&mut self, name: &str, is_set: bool) {
        self.define(name, is_set.into());
    }

    fn table(&mut self, declaration: &str, initializer: &str) {
        self.lines.push(format!("static const {declaration} = {initializer};"));
    }

    fn add_counts(&mut self, manifest: &Manifest) {
        let plan = &manifest.plan;
        self.define("SIZES", plan.signature.sizes.len());
        self.define("INPUTS", plan.signature.inputs.len());
        self.define("PARAMS", plan.signature.params.len());
        self.define("CONSTANTS", manifest.constants.len());
        self.define("OUTPUTS", plan.signature.outputs.len());
        self.define("UNITS", plan.units.len());
        self.define("KERNELS", plan.kernels.len());
        self.define("BOUND_SLOTS", plan.bind.slots.len());
        self.define("TEMPORARY_SLOTS", plan.call.slots.len());
        self.define("SEGMENTS", plan.call.segments().count());
    }

    fn add_target(&mut self, plan: &Plan, target: &Target) {
        let instructions = target.instructions();
        self.lines.push(format!("#define TARGET {}", literal(&plan.target)));
        self.define("ALIGNMENT", if target.is_gpu() { GPU_ARRAY_ALIGNMENT } else { 1 });
        self.define("MAX_GPU_PARAMETERS", MAX_GPU_PARAMETERS);
        self.define_flag("NEEDS_AVX2", instructions.has(CpuFeature::Avx2));
        self.define_flag("NEEDS_AVX512", instructions.has(CpuFeature::Avx512F));
        self.define_flag("NEEDS_AVX_VNNI", instructions.has(CpuFeature::AvxVnni));
        self.define_flag("NEEDS_AVX512_VNNI", instructions.has(CpuFeature::Avx512Vnni));
        self.define_flag("NEEDS_AVX512_BF16", instructions.has(CpuFeature::Avx512Bf16));
        self.define_flag("NEEDS_NEON", instructions.has(CpuFeature::Neon));
        self.define_flag("NEEDS_NEON_DOT", instructions.has(CpuFeature::NeonDot));
    }

    fn add_signature(&mut self, signature: &Signature) {
        self.table("char *const size_names[]", &array(signature.sizes.iter().map(literal)));
        for (role, ports) in
            [("input", &signature.inputs), ("param", &signature.params), ("output", &signature.outputs)]
        {
            let ports = counted("Port", ports.iter().map(|port| self.port(port)));
            self.table(&format!("Ports {role}s"), &format!("{{\"{role}\", {ports}}}"));
        }
        let derived_sizes = counted("int", signature.derived.iter().map(|size| self.formulas.number(size)));
        self.table("LIST(int) derived_sizes", &derived_sizes);
        let checks = counted("Check", signature.checks.iter().map(|check| self.check(check)));
        self.table("LIST(Check) checks", &checks);
        let assignments = signature.assignments.iter().map(|pair| format!("{{{}, {}}}", pair.input, pair.output));
        self.table("LIST(Assignment) assignments", &counted("Assignment", assignments));
    }

    fn add_phases(&mut self, plan: &Plan) {
        let kernels = array(plan.kernels.iter().map(|kernel| self.kernel(kernel)));
        self.table("Kernel kernels[]", &kernels);
        let bind_phase = self.phase(&plan.bind, "BOUND");
        self.table("Phase bind_phase", &bind_phase);
        let call_phase = self.phase(&plan.call, "TEMPORARY");
        self.table("Phase call_phase", &call_phase);
    }

    /// The params and the bind phase's slots that a bound module must keep.
    fn add_what_calls_read(&mut self, plan: &Plan) {
        let read: HashSet<Storage> = plan.call.storages().collect();
        let params = 0..plan.signature.params.len();
        let kept_params = params.filter(|&position| read.contains(&Storage::Param(position)));
        self.table("LIST(int) kept_params", &counted("int", kept_params));
        let is_slot_kept = (0..plan.bind.slots.len()).map(|slot| read.contains(&Storage::Bound(slot)));
        self.table("bool is_slot_kept[]", &array(is_slot_kept));
    }

    /// Where each stored array is, as an offset from the start of `values`.
    fn add_values(&mut self, manifest: &Manifest, values: &Span) {
        let offset = |stored: &StoredArray| stored.span.start - values.start;
        let offsets = |arrays: &[Option<StoredArray>]| array(arrays.iter().map(|kept| kept.as_ref().map_or(0, offset)));
        self.table("Span value_span", &span(values));
        self.table("size_t constant_offsets[]", &array(manifest.constants.iter().map(offset)));

        let unbound =
            BoundParams { sizes: vec![-1; manifest.plan.signature.sizes.len()], params: Vec::new(), slots: Vec::new() };
        let bound = manifest.bound.as_ref().unwrap_or(&unbound);
        self.define_flag("IS_BOUND", manifest.bound.is_some());
        self.table("size_t param_offsets[]", &offsets(&bound.params));
        self.table("size_t slot_offsets[]", &offsets(&bound.slots));
        self.table("int64_t exported_sizes[]", &array(&bound.sizes));
    }

    /// A GPU's images, and what a driver needs to load them.
    fn add_images(&mut self, package: &Package<'_>) {
        let nvrtc = compiler_of(package).unwrap_or(CudaVersion::OLDEST);
        self.table("struct { int major, minor; } nvrtc", &format!("{{{}, {}}}", nvrtc.major, nvrtc.minor));
        self.table("char needed_driver[]", &literal(nvrtc.needed_for(Image::Cubin).driver()));
        let units = package.manifest.images.iter().map(|images| format!("{{{}}}", list(images.iter().map(span))));
        self.table("Span images[][2]", &array(units));
    }

    /// A CPU's kernels.
    fn add_functions(&mut self, package: &Package<'_>) {
        let symbols: Vec<&str> = package.manifest.plan.kernels.iter().map(|kernel| kernel.symbol.as_str()).collect();
        for symbol in &symbols {
            self.lines.push(format!("Function {symbol};"));
        }
        self.lines.push(format!("static Function *const functions[] = {};", array(&symbols)));
    }
}

// The initializers of single structs.
impl Printer {
    fn port(&mut self, port: &Port) -> String {
        let name = literal(&port.name);
        let declaration = literal(&port.declaration);
        let (code, bits) = port.dtype.dlpack();
        let mut dimensions = Vec::new();
        for formula in &port.shape {
            let size = formula.as_size().map_or(ABSENT, |index| index as isize);
            dimensions.push(format!("{{{}, {size}}}", self.formulas.number(formula)));
        }
        let dimensions = counted("Dimension", dimensions);
        let gives_size = port.gives_size.map_or(ABSENT, |index| index as isize);
        let last_size = port.last_size().map_or(ABSENT, |index| index as isize);
        format!("\n    {{{name}, {declaration}, {{{code}, {bits}, 1}}, {dimensions}, {gives_size}, {last_size}}}")
    }

    fn check(&mut self, check: &Check) -> String {
        let slack = self.formulas.number(&check.slack);
        format!("\n    {{{slack}, {}, {}}}", literal(&check.message), counted("int", &check.sizes))
    }

    fn kernel(&mut self, kernel: &Kernel) -> String {
        let symbol = literal(&kernel.symbol);
        let tasks = self.formulas.number(&kernel.tasks);
        let scratch = self.formulas.number(&kernel.scratch);
        let threads = list(kernel.threads);
        let sizes = counted("int", &kernel.sizes);
        format!("\n    {{{symbol}, {}, {tasks}, {scratch}, {{{threads}}}, {sizes}}}", kernel.unit)
    }

    /// `slot_storage` is the `Storage` of the phase's slots.
    fn phase(&mut self, phase: &Phase, slot_storage: &str) -> String {
        let slots = counted("int", phase.slots.iter().map(|bytes| self.formulas.number(bytes)));
        let launches = counted("Launch", phase.launches.iter().map(|launch| self.launch(launch)));
        let loops = counted("Loop", phase.loops.iter().map(|repeated| self.repeated(repeated)));
        let first_overwrite = phase.first_overwrite.unwrap_or(phase.launches.len());
        let segments = counted("Segment", phase.segments().map(segment));
        format!("{{{slot_storage}, {slots}, {launches}, {loops}, {first_overwrite}, {segments}}}")
    }

    fn repeated(&mut self, repeated: &Loop) -> String {
        let Loop { launches, steps, swaps, running, has_independent_tasks } = repeated;
        let steps = self.formulas.number(steps);
        let swaps = counted("Swap", swaps.iter().map(|[first, second]| format!("{{{first}, {second}}}")));
        let running = running.map_or(ABSENT, |slot| slot as isize);
        format!("\n    {{{}, {}, {steps}, {swaps}, {running}, {has_independent_tasks}}}", launches.start, launches.end)
    }

    fn launch(&mut self, launch: &Launch) -> String {
        let arguments = counted("Argument", launch.arguments.iter().map(|argument| self.argument(argument)));
        let assertion = match &launch.assertion {
            None => "{0, false, {0, NULL}}".to_owned(),
            Some(Assertion::Code { argument, failures }) => {
                format!("{{{argument}, true, {}}}", counted("Text", failures.0.iter().map(literal)))
            }
            Some(Assertion::Flag { argument, message }) => {
                format!("{{{argument}, false, {}}}", counted("Text", [literal(message)]))
            }
        };
        format!("\n    {{{}, {arguments}, {assertion}}}", launch.kernel)
    }

    fn argument(&mut self, argument: &Argument) -> String {
        let (storage, number) = match argument.storage {
            Storage::Input(number) => ("INPUT", number),
            Storage::Param(number) => ("PARAM", number),
            Storage::Output(number) => ("OUTPUT", number),
            Storage::Bound(number) => ("BOUND", number),
            Storage::Temporary(number) => ("TEMPORARY", number),
        };
        let sized_offset = argument.sized_offset.as_ref().map_or(ABSENT, |bytes| self.formulas.number(bytes) as isize);
        let stride = |stride: &Stride| format!("{{{}, {}}}", stride.of_loop, self.formulas.number(&stride.bytes));
        let strides = counted("Stride", argument.strides.iter().map(stride));
        format!("{{{storage}, {number}, {}, {sized_offset}, {strides}}}", argument.offset)
    }
}

fn segment(Segment { launches, slots, measurement }: Segment) -> String {
    let (argument, size) = measurement.map_or((0, ABSENT), |last| (last.argument, last.size as isize));
    format!("{{{}, {}, {}, {}, {argument}, {size}}}", launches.start, launches.end, slots.start, slots.end)
}

fn span(span: &Span) -> String {
    format!("{{{}, {}}}", span.start, span.end)
}
