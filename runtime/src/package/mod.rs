//! The package: what an exported library holds beside its code. That is the plan, a GPU's images, and values.
//!
//! - `container.rs` lays out the bytes, and checks them.
//! - `manifest.rs` lists what the package holds, in today's types.
//! - `format.rs` has the frozen types that the manifest is stored as. `encode.rs` and `decode.rs` convert between the two.

mod container;
mod decode;
mod encode;
mod format;
mod manifest;

pub use container::{ALIGNMENT, Package, Writer};
pub use manifest::{BoundParams, Manifest, Span, StoredArray};

pub use crate::os::mapping::Mapping;
