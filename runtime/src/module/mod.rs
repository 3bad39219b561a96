//! A module: a plan with its kernels loaded and its params bound.
//!
//! `api.rs` has what users call. `bind.rs` runs the plan's bind phase and `call.rs` its call phase, both through the
//! walker. `sharing.rs` and `scratch.rs` let modules share their weights and their temporary memory.

mod api;
mod bind;
mod call;
mod exported;
mod port;
mod profile;
mod scratch;
mod sharing;

pub use api::{Module, with_references};
pub use port::Port;
pub use profile::Profile;
