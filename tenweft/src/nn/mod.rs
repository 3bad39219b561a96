//! Training: parameters, layers, optimizers, and a step that compiles them into one module.
//!
//! A layer only names its parameters and calls [`topi`](crate::topi). Gradients come from
//! [`grad`](crate::te::grad), so a layer has no backward pass.

mod checkpoint;
mod eval;
mod gradients;
mod groups;
mod init;
mod layers;
mod mode;
mod optimizer;
mod options;
mod parallel;
mod params;
mod placement;
mod state;
mod step;
mod updates;

pub use eval::EvalStep;
pub use gradients::Gradient;
pub(crate) use init::Generator;
pub use init::Init;
pub use layers::{
    AttentionMasks, BatchNorm2d, BatchNorm2dOptions, Conv2d, Conv2dOptions, Dense, DenseOptions, Dropout, Embedding,
    EmbeddingOptions, Gru, GruCell, LayerNorm, LayerNormOptions, Lltm, LltmCell, Lstm, LstmCell, MultiheadAttention,
    MultiheadAttentionOptions, PRelu, PReluOptions, RecurrentOptions,
};
pub use optimizer::{Adam, Optimizer, Sgd};
pub use options::StepOptions;
pub use params::Params;
pub use step::TrainStep;
