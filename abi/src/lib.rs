//! What tenweft's compiler and runtime share. Users import the `tenweft` crate instead.

mod array;
mod blocks;
mod dtype;
mod element;
mod error;
mod fingerprint;
mod parallel;
pub mod plan;
mod scalar;
mod source;
mod target;
mod warning;

pub use array::{HostArray, byte_count};
pub use blocks::BlockFormat;
pub use dtype::DType;
pub use element::Element;
pub use error::{Error, ErrorKind, Result, count, list};
pub use fingerprint::fingerprint;
pub use parallel::parallel_map;
pub use plan::Plan;
pub use scalar::Scalar;
pub use source::Source;
pub use target::{Backend, CpuFeature, Dot, DotInstruction, InstructionSet, Limits, Precision, Target};
pub use target::{MatrixExtents, MatrixInstruction, MatrixTemplate, MatrixTile, TileLayout};
pub use warning::warn;
