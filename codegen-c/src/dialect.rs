//! What differs between members of the C family, and the source and the plan that any of them makes of a program.

use std::cmp::Reverse;
use std::ops::Range;

use tenweft_abi::plan::{self, Formula, Unit};
use tenweft_abi::{Plan, Target};
use tenweft_schedule::Program;
use tenweft_schedule::ir::{Kernel, Sync};

use crate::interface::Interface;
use crate::kernel;
use crate::support::{Support, Templates};
use crate::syntax::Syntax;

/// Less source than this compiles faster than another compiler starts.
const MIN_UNIT_BYTES: usize = 8 << 10;
/// A long program is cut into more units than there are compilers, which evens out their work and shows their progress.
const PREFERRED_UNIT_BYTES: usize = 128 << 10;

/// A language, as a few overrides of the one printer.
pub struct Dialect {
    /// How the language spells declarations, conversions and accesses.
    pub syntax: &'static dyn Syntax,
    /// The first lines of a file.
    pub directives: &'static str,
    /// The types and routines that kernels may use. Earlier templates win.
    pub templates: &'static [&'static Templates],
    /// How the language calls the functions of C's math library.
    pub math_names: MathNames,
    /// Prints the start of a kernel.
    pub opening: fn(&Interface<'_>) -> Opening,
    /// What the language's compiler must be told.
    pub flags: fn(&Target) -> Vec<String>,
    /// Set for a GPU's dialect. That computes with scalars, so its vectors only move data, and it prefers 32-bit indices.
    pub gpu: Option<Gpu>,
}

/// What goes around a name such as `sin`.
#[derive(Clone, Copy)]
pub struct MathNames {
    /// Goes before every such name.
    pub prefix: &'static str,
    /// Goes after the name of a function for `f32`.
    pub f32_suffix: &'static str,
}

/// The start of a kernel's function.
pub struct Opening {
    /// All that comes before the function's `{`.
    pub signature: String,
    /// The first lines. After them the arguments, the sizes, and any `task` and `shared` must be defined.
    pub lines: Vec<String>,
}

/// What only GPUs' dialects have.
#[derive(Clone, Copy)]
pub struct Gpu {
    /// A thread's position along x, y and z.
    pub thread_index: [&'static str; 3],
    /// The statement that waits in a kernel, if one is needed.
    pub sync: fn(&Gpu, Sync, &Kernel) -> Option<String>,
    /// The statement that waits for all threads of a block.
    pub barrier: &'static str,
    /// A kernel's last statement, if it needs one.
    pub closing: fn(&Target) -> Option<&'static str>,
}

impl MathNames {
    /// For a language whose functions are overloaded.
    pub const OVERLOADED: Self = Self { prefix: "", f32_suffix: "" };
}

impl Gpu {
    /// A GPU whose copies and products are done at once, so that only barriers need a statement.
    pub const fn plain(thread_index: [&'static str; 3], barrier: &'static str) -> Self {
        Self {
            thread_index,
            sync: |gpu, sync, _| (sync == Sync::Barrier).then(|| gpu.barrier.to_owned()),
            barrier,
            closing: |_| None,
        }
    }
}

impl Dialect {
    /// All kernels as one file.
    pub fn source(&self, program: &Program, target: &Target) -> String {
        Support { dialect: self, target }.prepend(&self.functions(program, target).concat())
    }

    /// The plan that runs `program`. Its source is cut into units for up to so many `compilers` at once.
    pub fn plan(&self, program: &Program, target: &Target, compilers: usize) -> Plan {
        let graph = &program.graph;
        let functions = self.functions(program, target);
        let bytes: usize = functions.iter().map(String::len).sum();
        let wanted = bytes.div_ceil(PREFERRED_UNIT_BYTES).next_multiple_of(compilers.max(1));
        let count = wanted.min(functions.len()).min(bytes.div_ceil(MIN_UNIT_BYTES));
        let Units { sources, places } = Units::balanced(&functions, count);

        let support = Support { dialect: self, target };
        let flags = (self.flags)(target);
        let units: Vec<Unit> =
            sources.iter().map(|source| Unit { source: support.prepend(source), flags: flags.clone() }).collect();
        let mut kernels = Vec::new();
        for (number, place) in places.into_iter().enumerate() {
            let start = units[place.unit].source.len() - sources[place.unit].len() + place.start;
            let span = start..start + functions[number].len();
            kernels.push(describe(program, number, place.unit, span, target));
        }
        Plan {
            target: needed_target(program, target).to_string(),
            constants: graph.constant_values().cloned().collect(),
            signature: graph.signature(),
            units,
            kernels,
            bind: program.bind.clone(),
            preparations: program.preparations.clone(),
            call: program.call.clone(),
        }
    }

    /// The text of each kernel.
    fn functions(&self, program: &Program, target: &Target) -> Vec<String> {
        let support = Support { dialect: self, target };
        let numbered = program.kernels.iter().enumerate();
        numbered.map(|(number, kernel)| kernel::print(kernel, number, &program.graph, support)).collect()
    }
}

/// The least target that runs the program's source. So an exported library asks for no instruction that it does not use.
fn needed_target(program: &Program, target: &Target) -> Target {
    let needed = target.instructions().needed();
    target.clone().with_instructions(if program.has_dots() { needed } else { needed.without_dots() })
}

/// What the runtime needs to know to launch a kernel.
fn describe(program: &Program, number: usize, unit: usize, span: Range<usize>, target: &Target) -> plan::Kernel {
    let (kernel, graph) = (&program.kernels[number], &program.graph);
    let if_taken = |amount: Formula| match &program.is_taken[number] {
        Formula::Constant(1) => amount,
        is_taken => Formula::Product(vec![is_taken.clone(), amount]),
    };
    plan::Kernel {
        name: kernel.name.0.clone(),
        symbol: kernel::symbol(kernel, number),
        unit,
        span,
        key: None,
        tasks: if_taken(Formula::Product(kernel.grid.iter().map(|axis| graph.formula(&axis.extent)).collect())),
        scratch: if_taken(graph.formula(&kernel.scratch)),
        threads: kernel.block_shape(),
        sizes: kernel.sizes().iter().map(|size| graph.size_position(size)).collect(),
        bindings: kernel.bindings(target.limits().buffers),
    }
}

/// Kernels' functions, shared out among runs of the compiler.
struct Units {
    sources: Vec<String>,
    /// Where each function went.
    places: Vec<Place>,
}

#[derive(Clone, Default)]
struct Place {
    unit: usize,
    /// The function's first byte in the unit's source.
    start: usize,
}

impl Units {
    /// Makes `count` units of about equal length: each function, longest first, goes to the unit that is shortest so far.
    fn balanced(functions: &[String], count: usize) -> Self {
        let mut units = Self { sources: vec![String::new(); count], places: vec![Place::default(); functions.len()] };
        let mut longest_first: Vec<usize> = (0..functions.len()).collect();
        longest_first.sort_by_key(|&number| Reverse(functions[number].len()));
        for number in longest_first {
            let shortest = (0..count).min_by_key(|&unit| units.sources[unit].len()).unwrap_or(0);
            units.places[number] = Place { unit: shortest, start: units.sources[shortest].len() };
            units.sources[shortest] += &functions[number];
        }
        units
    }
}
