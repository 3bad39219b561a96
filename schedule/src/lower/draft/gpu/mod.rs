//! The parts of drafting that only GPUs need. A task is a block of threads, which share memory and meet at barriers.

pub(super) mod barriers;
mod bindings;
pub(super) mod combine_threads;
pub(super) mod fragments;
mod prefetch;
pub(super) mod teams;
pub(super) mod teamwork;
mod threads;

pub(crate) use bindings::check_bindings;
pub(super) use prefetch::Prefetch;
pub(super) use threads::Threads;
