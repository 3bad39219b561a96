//! A compiled program as data: the compiler writes it and the runtime follows it.

mod assertion;
mod exchange;
mod formula;
mod signature;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use assertion::{Assertion, Failures};
pub use exchange::{Collective, Exchange, Members, Purpose, Reduce};
pub use formula::{Formula, floor_div, floor_mod};
pub use signature::{ArrayType, Check, Port, Shaped, Signature, Sizes, identifier};

use crate::HostArray;

/// A GPU's kernels rely on each array starting on a multiple of this, as `wmma` needs.
pub const GPU_ARRAY_ALIGNMENT: usize = 32;

/// Every CUDA driver takes 4 KiB of parameters.
pub const MAX_GPU_PARAMETERS: usize = 512;

/// Everything needed to run a program. The runtime trusts it as it would a shared library.
///
/// Exported modules store it, so a change to any type in this folder needs a new version of their format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The name of the target that it was made for.
    pub target: String,
    /// The values of `te::constant`s, which are bound after the params.
    #[serde(skip)]
    pub constants: Vec<Arc<HostArray>>,
    /// What the program takes and gives.
    pub signature: Signature,
    /// Sources that can be compiled side by side.
    pub units: Vec<Unit>,
    /// The distinct kernels.
    pub kernels: Vec<Kernel>,
    /// What runs once, when params are bound.
    pub bind: Phase,
    /// The parts of `bind`, in order. A module of version 1 lists none.
    #[serde(default)]
    pub preparations: Vec<Preparation>,
    /// What runs on every call.
    pub call: Phase,
}

impl Phase {
    /// Each storage that its steps use, with repeats.
    pub fn storages(&self) -> impl Iterator<Item = Storage> {
        let exchanged = self.exchanges.iter().flat_map(|exchange| &exchange.arguments);
        self.launches.iter().flat_map(|launch| &launch.arguments).chain(exchanged).map(|argument| argument.storage)
    }
}

/// Some launches of [`Plan::bind`] that share no array but params with its other launches, such as the packing of a weight.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preparation {
    /// How many launches there are.
    pub launches: usize,
    /// A hash of what they compute. With equal recipes, params and sizes, two modules can share the results.
    pub recipe: String,
}

/// One run of the compiler.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unit {
    /// The text to compile.
    pub source: String,
    /// The flags that the source needs.
    pub flags: Vec<String>,
}

/// On a CPU, a function `void symbol(void *const *buffers, const int64_t *sizes, int64_t task, char *scratch)`.
///
/// On a GPU a task is a block, and the parameters are each buffer and then each of [`Self::sizes`]. If those are more than
/// [`MAX_GPU_PARAMETERS`], the only parameter is the address of an array of them, at 64 bits each.
///
/// GPUs other than CUDA's hand out no addresses. There a kernel is given a table, and then its [`Self::bindings`]. The
/// table has a 64-bit word for the number of tasks, for each argument's byte offset in its binding, and for each size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    /// What it computes, for people to read.
    pub name: String,
    /// The function's name.
    pub symbol: String,
    /// The unit that defines it.
    pub unit: usize,
    /// How many tasks make a launch. They may run in any order, at once.
    pub tasks: Formula,
    /// The bytes of scratch that a task uses: on a GPU, of shared memory.
    pub scratch: Formula,
    /// A task's threads along x, y and z.
    pub threads: [usize; 3],
    /// The positions of the run-time sizes that it uses.
    pub sizes: Vec<usize>,
    /// The buffers that hold its arguments. Only targets that cannot be exported use them.
    #[serde(skip)]
    pub bindings: Vec<Binding>,
}

/// A buffer that a kernel is given.
#[derive(Clone, Debug)]
pub struct Binding {
    /// The positions of the arguments in it. Several are copied into one before each launch.
    pub arguments: Vec<usize>,
    /// Whether the kernel writes to it.
    pub is_written: bool,
}

/// Launches in order, and the memory that they need.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Phase {
    /// The bytes of each slot in the phase's arena. Buffers whose lifetimes do not overlap share a slot.
    pub slots: Vec<Formula>,
    /// The launches.
    pub launches: Vec<Launch>,
    /// The collectives between them, in order. A plan that has any cannot be exported.
    #[serde(skip)]
    pub exchanges: Vec<Exchange>,
}

/// All tasks of one kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// An index into [`Plan::kernels`].
    pub kernel: usize,
    /// The kernel's `buffers`.
    pub arguments: Vec<Argument>,
    /// Set if it checks indices.
    pub assertion: Option<Assertion>,
    /// Its arithmetic operations, for a profile.
    pub operations: Formula,
    /// The size of the arrays that it reads and writes, for a profile.
    pub bytes: Formula,
}

/// A pointer that a kernel is given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Argument {
    /// The memory that it points into.
    pub storage: Storage,
    /// Bytes added to the start. The sum may lie outside the buffer; what the kernel touches does not.
    pub offset: i64,
    /// More bytes that are added, by the call's sizes. With it, one kernel serves each step of a sequence of any batch size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sized_offset: Option<Formula>,
}

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Storage {
    Input(usize),
    /// One of the params, or after them of [`Plan::constants`].
    Param(usize),
    Output(usize),
    /// A slot of [`Plan::bind`]. If calls read it, it lives as long as the module.
    Bound(usize),
    /// A slot of [`Plan::call`].
    Temporary(usize),
}
