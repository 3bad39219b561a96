//! Layers, with PyTorch's parameter names, layouts and initial values. Each kind of layer has a file.

mod batch_norm;
mod cells;
mod conv2d;
mod dense;
mod prelu;

pub(super) use batch_norm::Statistics;
pub use batch_norm::{BatchNorm2d, BatchNorm2dOptions};
pub use cells::{LltmCell, LstmCell};
pub use conv2d::{Conv2d, Conv2dOptions};
pub use dense::{Dense, DenseOptions};
pub use prelu::{PRelu, PReluOptions};

/// The name of a layer's parameter. A layer without a name is the whole model, as a bare module is in PyTorch.
fn member(layer: &str, name: &str) -> String {
    if layer.is_empty() { name.to_owned() } else { format!("{layer}.{name}") }
}
