//! A small decoder in the manner of GPT-2, and the step that trains it. The tests compare both with PyTorch.

use tenweft::nn::{
    Adam, AttentionMasks, Dense, Dropout, Embedding, EmbeddingOptions, Init, LayerNorm, MultiheadAttention,
    MultiheadAttentionOptions, Params, StepOptions, TrainStep,
};
use tenweft::prelude::*;

const WEIGHT_DECAY: f64 = 0.1;
const MAX_GRADIENT_NORM: f64 = 1.0;

pub struct Config {
    /// The number of distinct tokens.
    pub vocabulary: usize,
    /// The length of a sequence.
    pub context: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
    pub dropout: f64,
}

pub struct Transformer {
    tokens: Embedding,
    positions: Embedding,
    dropout: Dropout,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Dense,
}

impl Transformer {
    pub fn new(params: &mut Params, config: &Config) -> Result<Self> {
        let small = EmbeddingOptions::new().init(Init::Normal(0.0, 0.02));
        Ok(Self {
            tokens: Embedding::new_with(params, "tokens", config.vocabulary, config.width, small)?,
            positions: Embedding::new_with(params, "positions", config.context, config.width, small)?,
            dropout: Dropout::new(params, config.dropout)?,
            blocks: (0..config.layers).map(|layer| Block::new(params, layer, config)).collect::<Result<_>>()?,
            norm: LayerNorm::new(params, "norm", config.width)?,
            head: Dense::new(params, "head", config.width, config.vocabulary)?,
        })
    }

    /// Maps `tokens: [batch, context]` to the logits of each one's successor, `[batch, context, vocabulary]`.
    pub fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let mut x = self.dropout.forward(topi::add(self.tokens.forward(tokens)?, self.positions.weight())?)?;
        for block in &self.blocks {
            x = block.forward(&x)?;
        }
        self.head.forward(self.norm.forward(x)?)
    }

    /// The mean cross-entropy of `targets`, which are the successors of the `tokens`.
    pub fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let logits = self.logits(tokens)?;
        let rows = topi::reshape(&logits, (-1, &logits.shape()[2]))?;
        topi::cross_entropy(rows, topi::reshape(targets, -1)?)
    }
}

struct Block {
    attention_norm: LayerNorm,
    attention: MultiheadAttention,
    mlp_norm: LayerNorm,
    expand: Dense,
    contract: Dense,
    dropout: Dropout,
}

impl Block {
    fn new(params: &mut Params, layer: usize, config: &Config) -> Result<Self> {
        let Config { width, heads, dropout, .. } = *config;
        let name = |member: &str| format!("blocks.{layer}.{member}");
        let attention_options = MultiheadAttentionOptions::new().batch_first(true).dropout(dropout);
        Ok(Self {
            attention_norm: LayerNorm::new(params, &name("attention_norm"), width)?,
            attention: MultiheadAttention::new_with(params, &name("attention"), width, heads, attention_options)?,
            mlp_norm: LayerNorm::new(params, &name("mlp_norm"), width)?,
            expand: Dense::new(params, &name("expand"), width, 4 * width)?,
            contract: Dense::new(params, &name("contract"), 4 * width, width)?,
            dropout: Dropout::new(params, dropout)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let normal = self.attention_norm.forward(x)?;
        let attended = self.attention.forward_with(&normal, &normal, &normal, AttentionMasks::new().causal(true))?;
        let x = x + self.dropout.forward(attended)?;
        let hidden = topi::gelu(self.expand.forward(self.mlp_norm.forward(&x)?)?)?;
        Ok(x + self.dropout.forward(self.contract.forward(hidden)?)?)
    }
}

/// A step of AdamW with clipped gradients. The matrices decay, and the biases and the norms' weights do not.
pub fn train_step(params: &mut Params, inputs: [&Tensor; 2], loss: &Tensor, learning_rate: f64) -> Result<TrainStep> {
    let mut vectors = Vec::new();
    for name in params.names() {
        if params.tensor(name)?.rank() == 1 {
            vectors.push(name);
        }
    }
    let adam = Adam::new(learning_rate).betas(0.9, 0.99).decoupled_weight_decay(true);
    let options = StepOptions::new().param_group(vectors, adam).clip_norm(MAX_GRADIENT_NORM);
    TrainStep::new_with(params, inputs, [loss], adam.weight_decay(WEIGHT_DECAY), options)
}
