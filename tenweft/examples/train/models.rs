//! The three models. `tests/checks/speed/race_training.py` has the same models in PyTorch.

use tenweft::nn::{Adam, Conv2d, Conv2dOptions, Dense, Lstm, Optimizer, Params, RecurrentOptions, Sgd};
use tenweft::prelude::*;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Model {
    /// 784-128-10, with a ReLU
    Mlp,
    /// Two convolutions with pooling, then three dense layers
    Lenet,
    /// 128 hidden units, over the 28 rows
    Lstm,
}

impl Model {
    /// Maps `[batch, 28, 28]` to `[batch, 10]`.
    pub fn logits(self, params: &mut Params, images: &Tensor) -> Result<Tensor> {
        match self {
            Self::Mlp => mlp(params, images),
            Self::Lenet => lenet(params, images),
            Self::Lstm => lstm(params, images),
        }
    }

    pub fn optimizer(self) -> Optimizer {
        match self {
            Self::Mlp => Adam::new(1e-3).into(),
            Self::Lenet => Sgd::new(0.03).momentum(0.9).into(),
            Self::Lstm => Adam::new(3e-3).into(),
        }
    }
}

fn mlp(params: &mut Params, images: &Tensor) -> Result<Tensor> {
    let fc1 = Dense::new(params, "fc1", 784, 128)?;
    let fc2 = Dense::new(params, "fc2", 128, 10)?;

    let x = topi::flatten(images)?;
    let x = topi::relu(fc1.forward(x)?)?;
    fc2.forward(x)
}

fn lenet(params: &mut Params, images: &Tensor) -> Result<Tensor> {
    let conv1 = Conv2d::new_with(params, "conv1", 1, 6, 5, Conv2dOptions::new().padding(2))?;
    let conv2 = Conv2d::new(params, "conv2", 6, 16, 5)?;
    let fc1 = Dense::new(params, "fc1", 400, 120)?;
    let fc2 = Dense::new(params, "fc2", 120, 84)?;
    let fc3 = Dense::new(params, "fc3", 84, 10)?;

    // A convolution needs an axis of channels.
    let x = topi::expand_dims(images, 1)?;
    let x = topi::max_pool2d(topi::relu(conv1.forward(x)?)?, 2)?;
    let x = topi::max_pool2d(topi::relu(conv2.forward(x)?)?, 2)?;
    let x = topi::flatten(x)?;
    let x = topi::relu(fc1.forward(x)?)?;
    let x = topi::relu(fc2.forward(x)?)?;
    fc3.forward(x)
}

fn lstm(params: &mut Params, images: &Tensor) -> Result<Tensor> {
    let lstm = Lstm::new_with(params, "lstm", 28, 128, RecurrentOptions::new().batch_first(true))?;
    let fc = Dense::new(params, "fc", 128, 10)?;

    let (_, [h, _]) = lstm.forward(images)?;
    fc.forward(topi::squeeze(h, 0)?)
}
