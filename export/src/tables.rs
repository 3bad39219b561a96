//! Prints a plan as the C tables that `support/plan.h` declares.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::Display;

use tenweft_abi::plan::{
    Argument, Assertion, Check, Formula, GPU_ARRAY_ALIGNMENT, Kernel, Launch, MAX_GPU_PARAMETERS, Phase, Port, Storage,
};
use tenweft_abi::{CpuFeature, Target, list};
use tenweft_runtime::package::{Package, Span, StoredArray};
use tenweft_runtime::{CudaVersion, Image, compiler_of};

/// A C string that holds exactly these bytes, whatever they are. The assembler reads it the same way.
pub(super) fn literal(text: impl AsRef<[u8]>) -> String {
    let is_plain = |byte: u8| (b' '..=b'~').contains(&byte) && !b"\"\\?".contains(&byte);
    let escaped =
        text.as_ref().iter().map(|&it| if is_plain(it) { char::from(it).into() } else { format!("\\{it:03o}") });
    format!("\"{}\"", escaped.collect::<String>())
}

/// An initializer with a last element that is not used, since C has no empty arrays.
fn array<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    format!("{{{}0}}", items.into_iter().map(|item| format!("{item}, ")).collect::<String>())
}

/// A `LIST(c_type)`.
fn counted<T: Display>(c_type: &str, items: impl IntoIterator<Item = T>) -> String {
    match &items.into_iter().collect::<Vec<_>>()[..] {
        [] => "{0, NULL}".to_owned(),
        items => format!("{{{}, (const {c_type}[]){{{}}}}}", items.len(), list(items)),
    }
}

fn span(span: &Span) -> String {
    format!("{{{}, {}}}", span.start, span.end)
}

fn expression(formula: &Formula) -> String {
    let fold = |function: &str, parts: &[Formula], none: i64| {
        parts.iter().map(expression).reduce(|a, b| format!("{function}({a}, {b})")).unwrap_or_else(|| none.to_string())
    };
    match formula {
        Formula::Constant(i64::MIN) => "NONE".to_owned(),
        Formula::Constant(value) => value.to_string(),
        Formula::Size(index) => format!("known(sizes[{index}])"),
        Formula::Sum(parts) => fold("sum", parts, 0),
        Formula::Product(parts) => fold("product", parts, 1),
        Formula::Min(parts) => fold("least", parts, i64::MAX),
        Formula::FloorDiv(pair) => fold("quotient", &pair[..], 0),
        Formula::FloorMod(pair) => fold("modulo", &pair[..], 0),
    }
}

/// The number of each distinct formula.
#[derive(Default)]
struct Formulas(HashMap<String, usize>);

impl Formulas {
    fn number(&mut self, formula: &Formula) -> usize {
        let next = self.0.len();
        *self.0.entry(expression(formula)).or_insert(next)
    }

    fn port(&mut self, port: &Port) -> String {
        let (code, bits) = port.dtype.dlpack();
        let shape = port.shape.iter().map(|formula| {
            let size = if let Formula::Size(index) = formula { *index as isize } else { -1 };
            format!("{{{}, {size}}}", self.number(formula))
        });
        let (name, declaration) = (literal(&port.name), literal(&port.declaration));
        format!("\n    {{{name}, {declaration}, {{{code}, {bits}, 1}}, {}}}", counted("Dimension", shape))
    }

    fn check(&mut self, check: &Check) -> String {
        format!(
            "\n    {{{}, {}, {}}}",
            self.number(&check.slack),
            literal(&check.message),
            counted("int", &check.sizes)
        )
    }

    fn kernel(&mut self, kernel: &Kernel) -> String {
        let Kernel { symbol, unit, tasks, scratch, threads, sizes, .. } = kernel;
        let (symbol, tasks, scratch) = (literal(symbol), self.number(tasks), self.number(scratch));
        format!("\n    {{{symbol}, {unit}, {tasks}, {scratch}, {{{}}}, {}}}", list(threads), counted("int", sizes))
    }

    fn argument(&mut self, argument: &Argument) -> String {
        let (storage, number) = match argument.storage {
            Storage::Input(number) => ("INPUT", number),
            Storage::Param(number) => ("PARAM", number),
            Storage::Output(number) => ("OUTPUT", number),
            Storage::Bound(number) => ("BOUND", number),
            Storage::Temporary(number) => ("TEMPORARY", number),
        };
        let sized_offset = argument.sized_offset.as_ref().map_or(-1, |bytes| self.number(bytes) as isize);
        format!("{{{storage}, {number}, {}, {sized_offset}}}", argument.offset)
    }

    fn launch(&mut self, launch: &Launch) -> String {
        let arguments = counted("Argument", launch.arguments.iter().map(|argument| self.argument(argument)));
        let assertion = match &launch.assertion {
            None => "0, false, {0, NULL}".to_owned(),
            Some(Assertion::Code { argument, failures }) => {
                format!("{argument}, true, {}", counted("Text", failures.0.iter().map(literal)))
            }
            Some(Assertion::Flag { argument, message }) => {
                format!("{argument}, false, {}", counted("Text", [literal(message)]))
            }
        };
        format!("\n    {{{}, {arguments}, {assertion}}}", launch.kernel)
    }

    fn phase(&mut self, own: &str, phase: &Phase) -> String {
        let slots = counted("int", phase.slots.iter().map(|bytes| self.number(bytes)));
        format!("{{{own}, {slots}, {}}}", counted("Launch", phase.launches.iter().map(|launch| self.launch(launch))))
    }

    fn function(self) -> String {
        let cases: BTreeSet<_> = self.0.into_iter().map(|(text, number)| (number, text)).collect();
        let cases: String = cases.iter().map(|(number, text)| format!("    case {number}: return {text};\n")).collect();
        format!(
            "static int64_t formula(int number, const int64_t *sizes) {{\n    switch (number) {{\n{cases}    }}\n    return NONE;\n}}"
        )
    }
}

/// `values` is the part of the package that holds them.
pub(super) fn print(package: &Package<'_>, values: &Span, target: &Target) -> String {
    let (manifest, plan) = (&package.manifest, &package.manifest.plan);
    let (signature, instructions, mut formulas) = (&plan.signature, target.instructions(), Formulas::default());
    let numbers = [
        ("SIZES", signature.sizes.len()),
        ("INPUTS", signature.inputs.len()),
        ("PARAMS", signature.params.len()),
        ("CONSTANTS", manifest.constants.len()),
        ("OUTPUTS", signature.outputs.len()),
        ("UNITS", plan.units.len()),
        ("KERNELS", plan.kernels.len()),
        ("BOUND_SLOTS", plan.bind.slots.len()),
        ("TEMPORARY_SLOTS", plan.call.slots.len()),
        ("IS_BOUND", manifest.bound.is_some().into()),
        ("ALIGNMENT", if target.is_gpu() { GPU_ARRAY_ALIGNMENT } else { 1 }),
        ("MAX_GPU_PARAMETERS", MAX_GPU_PARAMETERS),
        ("NEEDS_AVX2", instructions.has(CpuFeature::Avx2).into()),
        ("NEEDS_AVX512", instructions.has(CpuFeature::Avx512F).into()),
        ("NEEDS_NEON", instructions.has(CpuFeature::Neon).into()),
    ];
    let mut lines: Vec<String> = numbers.iter().map(|(name, number)| format!("#define {name} {number}")).collect();
    lines.push(format!("#define TARGET {}", literal(&plan.target)));
    let mut table = |declaration: &str, value: String| lines.push(format!("static const {declaration} = {value};"));

    table("char *const size_names[]", array(signature.sizes.iter().map(literal)));
    for (role, ports) in [("input", &signature.inputs), ("param", &signature.params), ("output", &signature.outputs)] {
        let ports = counted("Port", ports.iter().map(|port| formulas.port(port)));
        table(&format!("Ports {role}s"), format!("{{\"{role}\", {ports}}}"));
    }
    table("LIST(int) derived_sizes", counted("int", signature.derived.iter().map(|size| formulas.number(size))));
    table("LIST(Check) checks", counted("Check", signature.checks.iter().map(|check| formulas.check(check))));
    table("Kernel kernels[]", array(plan.kernels.iter().map(|kernel| formulas.kernel(kernel))));
    table("Phase bind_phase", formulas.phase("BOUND", &plan.bind));
    table("Phase call_phase", formulas.phase("TEMPORARY", &plan.call));
    let kept = plan.call.storages().filter_map(|it| if let Storage::Param(number) = it { Some(number) } else { None });
    table(
        "LIST(int) kept_params",
        counted("int", kept.filter(|&it| it < signature.params.len()).collect::<BTreeSet<_>>()),
    );

    let read: HashSet<Storage> = plan.call.storages().collect();
    table("bool is_slot_kept[]", array((0..plan.bind.slots.len()).map(|slot| read.contains(&Storage::Bound(slot)))));

    let offset = |stored: &StoredArray| stored.span.start - values.start;
    let offsets = |stored: &[Option<StoredArray>]| array(stored.iter().map(|it| it.as_ref().map_or(0, offset)));
    let (binding, unknown) = (manifest.bound.as_ref(), vec![-1; signature.sizes.len()]);
    table("Span value_span", span(values));
    table("size_t constant_offsets[]", array(manifest.constants.iter().map(offset)));
    table("size_t param_offsets[]", offsets(binding.map_or(&[], |it| &it.params)));
    table("size_t slot_offsets[]", offsets(binding.map_or(&[], |it| &it.slots)));
    table("int64_t exported_sizes[]", array(binding.map_or(&unknown, |it| &it.sizes)));
    if target.is_gpu() {
        let nvrtc = compiler_of(package).unwrap_or(CudaVersion::OLDEST);
        table("struct { int major, minor; } nvrtc", format!("{{{}, {}}}", nvrtc.major, nvrtc.minor));
        table("char needed_driver[]", literal(nvrtc.needed_for(Image::Cubin).driver()));
        table(
            "Span images[][2]",
            array(manifest.images.iter().map(|own| format!("{{{}}}", list(own.iter().map(span))))),
        );
    } else {
        let (symbols, name) = (|| plan.kernels.iter().map(|kernel| &kernel.symbol), package.table_symbol());
        lines.extend(symbols().map(|symbol| format!("Function {symbol};")));
        lines.push(format!("static Function *const functions[] = {};", array(symbols())));
        lines.push(format!(
            "extern __typeof__(functions) {name} __attribute__((alias(\"functions\"), visibility(\"default\")));"
        ));
    }
    lines.push(formulas.function());
    lines.join("\n")
}
