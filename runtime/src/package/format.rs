//! The manifest as versions 1 to 3 store it, in JSON. **These types are frozen**: their names and fields are the format.
//!
//! Each type mirrors the one of the same name in `tenweft_abi::plan`, which says what the fields mean. Those types may
//! change freely, as long as `decode.rs` can still make a plan of these.
//!
//! To store something new, raise [`VERSION`], and add a variant or a field with `#[serde(default)]`. Never rename or
//! remove one, since every earlier version must still load. Versions 2 and 3 added what is marked below.

use serde::{Deserialize, Serialize};

/// The version that is written, and the latest that is read.
pub(super) const VERSION: u64 = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub plan: Plan,
    pub constants: Vec<StoredArray>,
    pub binding: Option<BoundParams>,
    pub images: Vec<Vec<Span>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Span {
    pub start: usize,
    pub end: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredArray {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub span: Span,
}

#[derive(Serialize, Deserialize)]
pub(super) struct BoundParams {
    pub sizes: Vec<i64>,
    pub params: Vec<Option<StoredArray>>,
    pub slots: Vec<Option<StoredArray>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub target: String,
    pub signature: Signature,
    pub units: Vec<Unit>,
    pub kernels: Vec<Kernel>,
    pub bind: Phase,
    /// Version 2.
    #[serde(default)]
    pub preparations: Vec<Preparation>,
    pub call: Phase,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Signature {
    pub sizes: Vec<String>,
    /// Version 2.
    #[serde(default)]
    pub derived: Vec<Formula>,
    /// Version 3.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub measured: Vec<usize>,
    pub inputs: Vec<Port>,
    pub params: Vec<Port>,
    pub outputs: Vec<Port>,
    pub checks: Vec<Check>,
    /// Version 3.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub assignments: Vec<Assignment>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub input: usize,
    pub output: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Port {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Formula>,
    pub declaration: String,
    /// Version 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gives_size: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Check {
    pub slack: Formula,
    pub sizes: Vec<usize>,
    pub message: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Unit {
    pub source: String,
    pub flags: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Kernel {
    pub name: String,
    pub symbol: String,
    pub unit: usize,
    pub tasks: Formula,
    pub scratch: Formula,
    pub threads: [usize; 3],
    pub sizes: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Phase {
    pub slots: Vec<Formula>,
    pub launches: Vec<Launch>,
    /// Version 3.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub loops: Vec<Loop>,
    /// Version 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_overwrite: Option<usize>,
    /// Version 3.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub measurements: Vec<Measurement>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Measurement {
    pub launch: usize,
    pub argument: usize,
    pub size: usize,
    pub slots: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Loop {
    pub launches: Span,
    pub steps: Formula,
    pub swaps: Vec<[usize; 2]>,
    pub running: Option<usize>,
    pub has_independent_tasks: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Preparation {
    pub launches: usize,
    pub recipe: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Launch {
    pub kernel: usize,
    pub arguments: Vec<Argument>,
    pub assertion: Option<Assertion>,
    pub operations: Formula,
    pub bytes: Formula,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Assertion {
    /// Version 2.
    Code { argument: usize, failures: Vec<String> },
    /// The argument's position, and the message.
    Flag(usize, String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Argument {
    pub storage: Storage,
    pub offset: i64,
    /// Version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sized_offset: Option<Formula>,
    /// Version 3.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub strides: Vec<Stride>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Stride {
    pub of_loop: usize,
    pub bytes: Formula,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Storage {
    Input(usize),
    Param(usize),
    Output(usize),
    Bound(usize),
    Temporary(usize),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Formula {
    Constant(i64),
    Size(usize),
    Sum(Vec<Formula>),
    Product(Vec<Formula>),
    Min(Vec<Formula>),
    FloorDiv(Box<[Formula; 2]>),
    FloorMod(Box<[Formula; 2]>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum DType {
    Bool,
    U8,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
    /// Version 3.
    U16,
    /// Version 3.
    U32,
    /// Version 3.
    U64,
}
