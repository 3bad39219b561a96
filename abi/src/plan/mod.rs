//! A compiled program as data: the compiler writes a [`Plan`], and the runtime follows it.
//!
//! A plan has two phases. `bind` runs once, when params get their values, and `call` runs on every call. Each phase is a
//! list of kernel launches. Any number that depends on a run-time size is a [`Formula`], which the runtime evaluates.
//!
//! A plan serializes whole, except for the values of its constants. That form is for disposable files, and may change
//! in any release. Exported modules have a frozen format of their own, in the runtime's `package/format.rs`.

mod argument;
mod assertion;
mod exchange;
mod formula;
mod loops;
mod measurement;
mod param_names;
mod signature;

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use argument::{Argument, Storage};
pub use assertion::{Assertion, Failures};
pub use exchange::{Collective, Exchange, Members, Purpose, Reduce};
pub use formula::{Formula, floor_div, floor_mod};
pub use loops::{Loop, Stride};
pub use measurement::{Measurement, Segment};
pub use param_names::identifier;
pub use signature::{ArrayType, Assignment, Check, Port, Shaped, Signature, Sizes};

use crate::HostArray;

/// Every array on a GPU starts on a multiple of this many bytes. Kernels rely on that.
pub const GPU_ARRAY_ALIGNMENT: usize = 32;

/// The most 64-bit parameters that a kernel is passed directly. Every CUDA driver takes 4 KiB of parameters.
pub const MAX_GPU_PARAMETERS: usize = 512;

/// Everything needed to run a program. The runtime trusts a plan as it would a shared library.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The name of the target that the plan was made for.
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
    /// The independent parts of `bind`, in order. An exported module of version 1 lists none.
    pub preparations: Vec<Preparation>,
    /// What runs on every call.
    pub call: Phase,
}

/// The input of one run of a compiler.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unit {
    /// The text to compile.
    pub source: String,
    /// The flags that the source needs.
    pub flags: Vec<String>,
}

/// A function that computes one task of a launch. How it gets its arguments depends on the device.
///
/// - On a CPU it is `void symbol(void *const *buffers, const int64_t *sizes, int64_t task, char *scratch)`.
/// - On CUDA a task is a block, and the parameters are each buffer and then each of [`Self::sizes`]. If those are more
///   than [`MAX_GPU_PARAMETERS`], the only parameter is the address of an array of them, at 64 bits each.
/// - Other GPUs hand out no addresses. There a kernel is given a table, and then its [`Self::bindings`]. The table has
///   a 64-bit word for the number of tasks, for each argument's byte offset in its binding, and for each size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    /// What the kernel computes, for people to read.
    pub name: String,
    /// The function's name.
    pub symbol: String,
    /// The position of the unit that defines the function.
    pub unit: usize,
    /// Where the function is in its unit's source. It is empty in a module that was loaded from an exported library.
    pub span: Range<usize>,
    /// A hash of what the kernel computes, under which the cache keeps it. Without one it is not looked for.
    pub key: Option<String>,
    /// How many tasks make a launch. They may run in any order, at once.
    pub tasks: Formula,
    /// The bytes of scratch that a task uses. On a GPU that is shared memory.
    pub scratch: Formula,
    /// A task's threads along x, y and z.
    pub threads: [usize; 3],
    /// The positions of the run-time sizes that the kernel uses.
    pub sizes: Vec<usize>,
    /// The buffers that hold the arguments, on a GPU that hands out no addresses.
    pub bindings: Vec<Binding>,
}

/// A buffer that a kernel is given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    /// The positions of the arguments in the buffer. Several arguments are copied into one buffer before each launch.
    pub arguments: Vec<usize>,
    /// Whether the kernel writes to the buffer.
    pub is_written: bool,
}

/// Launches in order, and the memory that they need.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Phase {
    /// The bytes of each slot in the phase's arena. Buffers whose lifetimes do not overlap share a slot.
    pub slots: Vec<Formula>,
    /// The launches.
    pub launches: Vec<Launch>,
    /// The collectives between the launches, in order. A plan that has any cannot be exported.
    pub exchanges: Vec<Exchange>,
    /// The loops, in the order of their first launches. A loop comes before the loops inside it. `bind` has none.
    pub loops: Vec<Loop>,
    /// The position of the first launch that writes to an assigned output. The assertions before it are read first.
    pub first_overwrite: Option<usize>,
    /// The launches that give sizes, in order. `bind` has none, and neither has a phase with exchanges.
    pub measurements: Vec<Measurement>,
}

impl Phase {
    /// Each storage that the launches and exchanges use, with repeats.
    pub fn storages(&self) -> impl Iterator<Item = Storage> {
        let launched = self.launches.iter().flat_map(|launch| &launch.arguments);
        let exchanged = self.exchanges.iter().flat_map(|exchange| &exchange.arguments);
        launched.chain(exchanged).map(|argument| argument.storage)
    }
}

/// All tasks of one kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// An index into [`Plan::kernels`].
    pub kernel: usize,
    /// The kernel's `buffers`.
    pub arguments: Vec<Argument>,
    /// Set if the launch checks indices.
    pub assertion: Option<Assertion>,
    /// The number of arithmetic operations, for a profile.
    pub operations: Formula,
    /// The size of the arrays that the launch reads and writes, for a profile.
    pub bytes: Formula,
}

/// Consecutive launches of [`Plan::bind`] that share no array but params with its other launches, such as the packing
/// of a weight.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preparation {
    /// How many launches there are.
    pub launches: usize,
    /// A hash of what the launches compute. With equal recipes, params and sizes, two modules can share the results.
    pub recipe: String,
}
