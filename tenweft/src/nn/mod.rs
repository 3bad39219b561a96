//! Training: parameters, layers, optimizers, and a step that compiles them into one module.
//!
//! A layer only names its parameters and calls [`topi`](crate::topi). Gradients come from
//! [`grad`](crate::te::grad), so a layer has no backward pass.

mod checkpoint;
mod init;
mod layers;
mod optimizer;
mod parallel;
mod params;
mod step;
mod updates;

pub(crate) use init::Generator;
pub use init::Init;
pub use layers::{
    BatchNorm2d, BatchNorm2dOptions, Conv2d, Conv2dOptions, Dense, DenseOptions, LltmCell, LstmCell, PRelu,
    PReluOptions,
};
pub use optimizer::{Adam, Optimizer, Sgd};
pub use params::Params;
pub use step::TrainStep;
