//! AMD's GPUs, through HIP's module API and hiprtc. Both are loaded when they are first needed.

mod device;
mod hiprtc;
mod library;

pub(super) use device::{Rocm, open};
pub use hiprtc::Hiprtc;
