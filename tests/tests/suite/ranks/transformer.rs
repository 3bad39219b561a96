//! Trains the `transformer` example's model with split weights.

use ndarray::{Array2, arr1};
use tenweft::dist::{self, Group};
use tenweft::nn::{Params, Sgd, StepOptions, TrainStep};
use tenweft::prelude::*;

use super::{assert_all_close, on_ranks, reference};
use crate::training::layers::model::{Config, Transformer};

const SPLITS: [(&str, usize); 7] = [
    ("tokens.weight", 0),
    ("blocks.0.attention.in_proj_weight", 0),
    ("blocks.0.attention.out_proj.weight", 1),
    ("blocks.0.expand.weight", 0),
    ("blocks.0.expand.bias", 0),
    ("blocks.0.contract.weight", 1),
    ("head.weight", 0),
];

/// The losses of three steps, which are sharded if there is a group.
fn losses(group: Option<&Group>) -> Result<NdArray> {
    let device = reference();
    let mut params = Params::new(&device, 0);
    let config = Config { vocabulary: 4, context: 3, width: 8, heads: 4, layers: 1, dropout: 0.2 };
    let tokens = te::placeholder("tokens", (2, 3), DType::U8)?;
    let loss = Transformer::new(&mut params, &config)?.loss(&tokens, &tokens)?;
    let mut options = StepOptions::new().clip_norm(1.0);
    if let Some(group) = group {
        let splits = SPLITS.map(|(name, axis)| (params.tensor(name).unwrap(), axis));
        options = options.sharded(&dist::shard([&loss], splits, group)?);
    }
    let mut step = TrainStep::new_with(&mut params, [&tokens], [&loss], Sgd::new(0.3).momentum(0.5), options)?;
    let batch = [device.upload(&Array2::from_shape_fn((2, 3), |(row, column)| (row + column) as u8))?];
    let mut losses = Vec::new();
    for _ in 0..3 {
        losses.push(step.run(&mut params, &batch)?[0].item::<f32>()?);
    }
    device.upload(&arr1(&losses))
}

#[test]
fn split_weights_give_the_losses_of_one_process() {
    on_ranks("transformer::split_weights_give_the_losses_of_one_process", |world| {
        assert_all_close(&[losses(Some(world))?], &[losses(None)?], "the losses");
        Ok(())
    });
}
