//! What differs between members of the C family, and the plan that any of them makes.

use tenweft_abi::plan::{self, Formula, Unit};
use tenweft_abi::{Plan, Target};
use tenweft_schedule::Program;
use tenweft_schedule::ir::Sync;

use crate::interface::Interface;
use crate::kernel;
use crate::support::{Support, Templates};
use crate::syntax::Syntax;

/// Less source than this compiles faster than another compiler starts.
const UNIT_BYTES: usize = 8 << 10;

/// A few overrides of the one printer.
pub struct Dialect {
    /// Its spellings.
    pub syntax: &'static dyn Syntax,
    /// The first lines of a file.
    pub directives: &'static str,
    /// Its types and routines. Earlier ones win.
    pub templates: &'static [&'static Templates],
    /// What goes before the names of C's math functions, and what goes after those for `f32`.
    pub math_affixes: [&'static str; 2],
    /// A kernel's signature, and its first lines. After them the arguments, the sizes, and any `task` and `shared` must be defined.
    pub opening: fn(&Interface<'_>) -> (String, Vec<String>),
    /// What its compiler must be told.
    pub flags: fn(&Target) -> Vec<String>,
    /// Set for a GPU's. It computes with scalars, so its vectors only move data, and prefers 32-bit indices.
    pub gpu: Option<Gpu>,
}

/// What only GPUs' dialects have.
#[derive(Clone, Copy)]
pub struct Gpu {
    /// A thread's position along x, y and z.
    pub thread_index: [&'static str; 3],
    /// A statement that waits, if one is needed. It is told whether a warpgroup's products read the kernel's shared memory.
    pub sync: fn(&Gpu, Sync, bool) -> Option<String>,
    /// Waits for all threads of a block.
    pub barrier: &'static str,
    /// A kernel's last statement, if it needs one.
    pub closing: fn(&Target) -> Option<&'static str>,
}

impl Gpu {
    /// One without tensor cores, whose copies land at once.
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

    /// The plan that runs `program`, with its source cut into units for up to `compilers` at once, or else one for each kernel.
    pub fn plan(&self, program: &Program, target: &Target, compilers: Option<usize>) -> Plan {
        let (functions, graph) = (self.functions(program, target), &program.graph);
        let worthwhile = functions.iter().map(String::len).sum::<usize>().div_ceil(UNIT_BYTES);
        let count = compilers.map_or(usize::MAX, |compilers| compilers.min(worthwhile)).min(functions.len());
        let (mut sources, mut homes) = (vec![String::new(); count], vec![0; functions.len()]);
        let mut longest_first: Vec<usize> = (0..functions.len()).collect();
        longest_first.sort_by_key(|&number| std::cmp::Reverse(functions[number].len()));
        for number in longest_first {
            homes[number] = (0..count).min_by_key(|&unit| sources[unit].len()).unwrap_or(0);
            sources[homes[number]] += &functions[number];
        }
        let kernels = program.kernels.iter().zip(homes).enumerate().map(|(number, (kernel, unit))| plan::Kernel {
            name: kernel.name.0.clone(),
            symbol: kernel::symbol(kernel, number),
            unit,
            tasks: Formula::Product(kernel.grid.iter().map(|(_, extent)| graph.formula(extent)).collect()),
            scratch: graph.formula(&kernel.scratch),
            threads: kernel.block_shape(),
            sizes: kernel.sizes().iter().map(|size| graph.size_position(size)).collect(),
            bindings: kernel.bindings(target.limits().buffers),
        });
        let unit = |source: &String| Unit {
            source: Support { dialect: self, target }.prepend(source),
            flags: (self.flags)(target),
        };
        Plan {
            target: target.to_string(),
            constants: graph.constant_values().cloned().collect(),
            signature: graph.signature(),
            units: sources.iter().map(unit).collect(),
            kernels: kernels.collect(),
            bind: program.bind.clone(),
            preparations: program.preparations.clone(),
            call: program.call.clone(),
        }
    }

    fn functions(&self, program: &Program, target: &Target) -> Vec<String> {
        let support = Support { dialect: self, target };
        program
            .kernels
            .iter()
            .enumerate()
            .map(|(number, own)| kernel::print(own, number, &program.graph, support))
            .collect()
    }
}
