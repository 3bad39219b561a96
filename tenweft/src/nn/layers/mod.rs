//! Layers, with PyTorch's parameter names, layouts and initial values. Each kind of layer has a file.

mod attention;
mod batch_norm;
mod cells;
mod conv2d;
mod dense;
mod dropout;
mod embedding;
mod layer_norm;
mod prelu;
mod recurrent;

pub use attention::{AttentionMasks, MultiheadAttention, MultiheadAttentionOptions};
pub(super) use batch_norm::Statistics;
pub use batch_norm::{BatchNorm2d, BatchNorm2dOptions};
pub use cells::{GruCell, LltmCell, LstmCell};
pub use conv2d::{Conv2d, Conv2dOptions};
pub use dense::{Dense, DenseOptions};
pub use dropout::Dropout;
pub use embedding::{Embedding, EmbeddingOptions};
pub use layer_norm::{LayerNorm, LayerNormOptions};
pub use prelu::{PRelu, PReluOptions};
pub use recurrent::{Gru, Lltm, Lstm, RecurrentOptions};

/// The name of a layer's parameter. A layer without a name is the whole model, as a bare module is in PyTorch.
fn member(layer: &str, name: &str) -> String {
    if layer.is_empty() { name.to_owned() } else { format!("{layer}.{name}") }
}
