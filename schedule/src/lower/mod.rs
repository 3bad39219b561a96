//! Lowering: from a schedule to kernels in the loop IR, and the launches that run them.
//!
//! | folder | job |
//! |---|---|
//! | [`ir`] | the loop IR, its text, and its verifier |
//! | [`draft`] | builds the loop nests of one root, with its producers inside them |
//! | [`collect`] | drafts each distinct root, flattens its nests into kernels, and keeps one of each distinct kernel |
//! | [`passes`] | rewrites each distinct kernel, as [`KERNEL_PASSES`] lists |
//! | [`plan`] | sorts launches into `bind` and the call, and gives temporary arrays their memory |
//!
//! `tenweft show --emit ir --after PASS` prints the kernels after any pass. Builds with debug assertions verify them there.

mod collect;

mod draft;
pub mod ir;
mod passes;
mod plan;

use std::fmt;

pub(crate) use draft::lane_count;
use ir::{Kernel, Maturity, Stmt, Teamwork};
use passes::{Pass, Targets, check_matrices, cpu, shared_memory, specialize};
use tenweft_abi::plan::{Formula, Phase, Preparation};
use tenweft_abi::{Error, Result, Target, list};
use tenweft_te::Tensor;
use tenweft_te::ir::Graph;

use crate::Schedule;

/// The pass that builds loop nests. Its buffers have dimensions.
const DRAFT: &str = "draft";
/// The pass that gives buffers flat offsets and places. After it, equal kernels are one.
const FLATTEN: &str = "flatten";

/// What is done to each distinct kernel after `draft` and `flatten`, in order.
#[rustfmt::skip]
const KERNEL_PASSES: [Pass; 8] = [
    // Gives shared buffers their offsets.
    Pass { name: "shared-memory",  on: Targets::Gpus, run: shared_memory::run,   leaves: Maturity::Placed },
    // Makes separate code for full tiles and for tails, unrolls loops, and forms vectors.
    Pass { name: "specialize",     on: Targets::All,  run: specialize::run,      leaves: Maturity::Specialized },
    // Refuses tiles that do not suit their matrix instruction.
    Pass { name: "check-matrices", on: Targets::All,  run: check_matrices::run,  leaves: Maturity::Specialized },
    // Keeps in a variable what the next iteration of a scan loads.
    Pass { name: "carry",          on: Targets::Cpus, run: cpu::carry::run,      leaves: Maturity::Specialized },
    // Marks the tails that seldom run.
    Pass { name: "rare",           on: Targets::Cpus, run: cpu::rare::run,       leaves: Maturity::Specialized },
    // Fetches into the cache what comes next.
    Pass { name: "read-ahead",     on: Targets::Cpus, run: cpu::read_ahead::run, leaves: Maturity::Specialized },
    // Keeps tiles in vector registers.
    Pass { name: "registers",      on: Targets::Cpus, run: cpu::registers::run,  leaves: Maturity::Specialized },
    // Turns strided accesses into transposes in registers.
    Pass { name: "transposes",     on: Targets::Cpus, run: cpu::transposes::run, leaves: Maturity::Specialized },
];

/// A lowered schedule: all that a plan needs but the source.
#[derive(Clone)]
pub struct Program {
    /// What the program takes and gives.
    pub graph: Graph,
    /// The distinct kernels.
    pub kernels: Vec<Kernel>,
    /// For each kernel, a formula that is 1 in the calls that take the kernel's version, and else 0.
    pub is_taken: Vec<Formula>,
    /// What runs once, when params are bound.
    pub bind: Phase,
    /// The independent parts of `bind`.
    pub preparations: Vec<Preparation>,
    /// What runs on each call.
    pub call: Phase,
}

impl Program {
    /// Whether a kernel multiplies narrow numbers in the way of a CPU's instructions.
    pub fn has_dots(&self) -> bool {
        self.kernels
            .iter()
            .flat_map(|kernel| Stmt::blocks(&kernel.body))
            .any(|block| block.code.dot_count() > 0 || matches!(block.teamwork, Teamwork::Tile(_)))
    }
}

/// Makes the loops that `schedule` describes. `inputs` are in the order that calls give them in.
pub fn lower(schedule: &Schedule, inputs: &[Tensor], target: &Target) -> Result<Program> {
    lower_graph(schedule, Graph::new(inputs, schedule.outputs())?, target)
}

/// Like [`lower`], given the `graph` of the schedule's outputs.
pub(crate) fn lower_graph(schedule: &Schedule, graph: Graph, target: &Target) -> Result<Program> {
    draft::check_bindings(schedule, target)?;
    let (kernels, launches) = collect::kernels_and_launches(schedule, &graph, target)?;
    let kernels = passes::run(&KERNEL_PASSES, &kernels, target)?;
    let program = plan::program(graph, kernels, &launches, target);
    plan::check_limits(&program, target)?;
    tracing::debug!(
        kernels = program.kernels.len(),
        bind = program.bind.launches.len(),
        call = program.call.launches.len(),
        "lowered"
    );
    Ok(program)
}

/// The names of lowering's passes, in order.
pub fn pass_names() -> Vec<&'static str> {
    [DRAFT, FLATTEN].into_iter().chain(KERNEL_PASSES.iter().map(|pass| pass.name)).collect()
}

/// Lowers `schedule` up to and including the pass with this `name`, and prints the kernels.
pub fn print_after(name: &str, schedule: &Schedule, inputs: &[Tensor], target: &Target) -> Result<String> {
    let pass_count = match KERNEL_PASSES.iter().position(|pass| pass.name == name) {
        Some(position) => position + 1,
        None if name == DRAFT || name == FLATTEN => 0,
        None => {
            let error = Error::invalid(format!("`{name}` is not a pass"));
            return Err(error.help(format!("the passes are {}", list(pass_names()))));
        }
    };
    let graph = Graph::new(inputs, schedule.outputs())?;
    draft::check_bindings(schedule, target)?;
    if name == DRAFT {
        return Ok(ir::listing(&collect::previews(schedule, target)?));
    }
    let (kernels, _) = collect::kernels_and_launches(schedule, &graph, target)?;
    Ok(ir::listing(&passes::run(&KERNEL_PASSES[..pass_count], &kernels, target)?))
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&ir::listing(&self.kernels))?;
        plan::print_phase(f, "bind", &self.bind)?;
        plan::print_phase(f, "call", &self.call)
    }
}
