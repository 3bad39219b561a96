//! A Llama-style model, which reads some tokens, keeps their keys and values, and picks the next token.

use tenweft::gguf::File;
use tenweft::ndarray::{Array1, ArrayView1};
use tenweft::prelude::*;
use tenweft::topi::AttentionOptions;

use crate::Outcome;

/// A long prompt is read in parts of this many tokens, which bounds the memory for their scores.
const PROMPT_PART: usize = 128;
/// Reading the cache takes much of each step's time, so it is narrow.
const CACHE_DTYPE: DType = DType::F16;

/// The model's sizes and weights.
struct Llama<'a> {
    file: &'a File,
    layers: usize,
    /// The heads of keys and of values. Each serves a group of heads of queries.
    cache_heads: usize,
    group: usize,
    head_width: usize,
    epsilon: f64,
}

/// What all layers need to know of the tokens that are being read.
struct Positions {
    /// The tokens that are in the cache already.
    past: Size,
    count: Size,
    /// For each new token, and each pair of a head's elements.
    cosines: Tensor,
    sines: Tensor,
}

/// The inputs and the outputs of a module.
#[derive(Default)]
struct Ports {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl<'a> Llama<'a> {
    fn new(file: &'a File) -> Outcome<Self> {
        let architecture = file.text("general.architecture")?;
        if architecture != "llama" || file.size("llama.expert_count").is_ok_and(|experts| experts > 0) {
            return Err(
                format!("the architecture is `{architecture}`, and only `llama` without experts is supported").into()
            );
        }
        let scaling = file.text("llama.rope.scaling.type").ok();
        let has_factor = ["llama.rope.scaling.factor", "llama.rope.scale_linear"]
            .iter()
            .any(|key| file.float(key).is_ok_and(|factor| factor != 0.0 && factor != 1.0));
        if scaling.map_or(has_factor, |scaling| scaling != "none") {
            return Err("the model scales its positions, which is not supported".into());
        }
        let heads = file.size("llama.attention.head_count")?;
        let cache_heads = file.size("llama.attention.head_count_kv").unwrap_or(heads);
        if heads == 0 || !heads.is_multiple_of(cache_heads) {
            return Err(format!("the model's {heads} heads cannot share {cache_heads} heads of keys evenly").into());
        }
        let head_width =
            file.size("llama.attention.key_length").unwrap_or(file.size("llama.embedding_length")? / heads);
        if file.size("llama.rope.dimension_count").is_ok_and(|rotated| rotated != head_width) {
            return Err("the model rotates only a part of each head, which is not supported".into());
        }
        let epsilon = file.float("llama.attention.layer_norm_rms_epsilon")?;
        let layers = file.size("llama.block_count")?;
        Ok(Self { file, layers, cache_heads, group: heads / cache_heads, head_width, epsilon })
    }

    fn cache_shape(&self, capacity: impl Into<Size>) -> [Size; 4] {
        [self.cache_heads.into(), 1.into(), capacity.into(), self.head_width.into()]
    }

    /// A module that reads `count` tokens. Its outputs are the next token, and then the caches.
    fn compile(&self, count: Size, device: &Device) -> Result<Module> {
        let ids = te::placeholder("ids", &count, DType::I64)?;
        let mut ports = Ports { inputs: vec![te::size_placeholder("past"), ids.clone()], outputs: Vec::new() };
        let positions = self.positions(count.clone())?;

        let embedding = self.file.tensor("token_embd.weight")?;
        let mut x = topi::take(&embedding, &ids, 0)?.cast(DType::F32)?;
        for layer in 0..self.layers {
            x = &x + self.attend(&x, layer, &positions, &mut ports)?;
            x = &x + self.feed_forward(&x, layer)?;
        }
        let last = te::compute("last", &x.shape()[1], |[i]| x.at((&count - 1, i)))?;
        let head = if self.has("output.weight") { self.file.tensor("output.weight")? } else { embedding };
        let logits = topi::dense(self.normalize(&last, "output_norm")?, head, None)?;
        ports.outputs.insert(0, topi::argmax(logits, 0, false)?);
        compile(&ports.inputs, &ports.outputs, device)
    }

    fn has(&self, name: &str) -> bool {
        self.file.names().any(|stored| stored == name)
    }

    fn normalize(&self, x: &Tensor, name: &str) -> Result<Tensor> {
        topi::rms_norm(x, self.file.tensor(&format!("{name}.weight"))?, self.epsilon)
    }

    fn linear(&self, x: &Tensor, layer: usize, name: &str) -> Result<Tensor> {
        let weight = self.file.tensor(&format!("blk.{layer}.{name}.weight"))?;
        let bias_name = format!("blk.{layer}.{name}.bias");
        let bias = if self.has(&bias_name) { Some(self.file.tensor(&bias_name)?) } else { None };
        topi::dense(x, weight, bias.as_ref())
    }

    fn feed_forward(&self, x: &Tensor, layer: usize) -> Result<Tensor> {
        let x = self.normalize(x, &format!("blk.{layer}.ffn_norm"))?;
        let hidden = topi::silu(self.linear(&x, layer, "ffn_gate")?)? * self.linear(&x, layer, "ffn_up")?;
        self.linear(&hidden, layer, "ffn_down")
    }

    fn positions(&self, count: Size) -> Result<Positions> {
        let pairs = self.head_width / 2;
        let base = self.file.float("llama.rope.freq_base").unwrap_or(10_000.0);
        let mut speeds =
            te::constant(&Array1::from_shape_fn(pairs, |pair| base.powf(-(pair as f64) / pairs as f64) as f32))?;
        if self.has("rope_freqs.weight") {
            speeds = speeds / self.file.tensor("rope_freqs.weight")?;
        }
        let past = te::var("past");
        let angles =
            te::compute("angles", (&count, pairs), |[token, pair]| (token + &past).cast(DType::F32) * speeds.at(pair))?;
        Ok(Positions { past, count, cosines: topi::cos(&angles)?, sines: topi::sin(&angles)? })
    }

    fn attend(&self, x: &Tensor, layer: usize, positions: &Positions, ports: &mut Ports) -> Result<Tensor> {
        let x = self.normalize(x, &format!("blk.{layer}.attn_norm"))?;
        // The shape of heads is [cache heads, heads in a group, tokens, width].
        let heads = |name: &str, group: usize| {
            let split = topi::reshape(
                self.linear(&x, layer, name)?,
                (&positions.count, self.cache_heads, group, self.head_width),
            )?;
            topi::transpose(split, [1, 2, 0, 3])
        };
        let queries = positions.rotate(&heads("attn_q", self.group)?)?;
        let keys =
            self.remember(&positions.rotate(&heads("attn_k", 1)?)?, &format!("keys_{layer}"), positions, ports)?;
        let values = self.remember(&heads("attn_v", 1)?, &format!("values_{layer}"), positions, ports)?;

        let shape = (&positions.count, &keys.shape()[2]);
        let is_seen = te::compute("is_seen", shape, |[query, key]| key.less_equal(query + &positions.past))?;
        let mixed = topi::attention_with(queries, keys, values, AttentionOptions::new().mask(&is_seen))?;
        let width = self.cache_heads * self.group * self.head_width;
        self.linear(
            &topi::reshape(topi::transpose(mixed, [2, 0, 1, 3])?, (&positions.count, width))?,
            layer,
            "attn_output",
        )
    }

    /// Writes `new` into a cache, in place. Gives all that the cache then holds.
    fn remember(&self, new: &Tensor, name: &str, positions: &Positions, ports: &mut Ports) -> Result<Tensor> {
        let cache = te::placeholder(name, self.cache_shape(te::var("capacity")), CACHE_DTYPE)?;
        let filled = topi::slice_scatter(&cache, new.cast(CACHE_DTYPE)?, 2, &positions.past)?;
        ports.outputs.push(te::assign(&cache, &filled)?);
        ports.inputs.push(cache);
        let shape = (self.cache_heads, 1, &positions.past + &positions.count, self.head_width);
        te::compute("known", shape, |[head, one, token, i]| filled.at((head, one, token, i)))
    }
}

impl Positions {
    /// Turns each pair of neighbours in a head by its token's angle.
    fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        te::compute("rotated", heads.shape(), |[head, member, token, i]| {
            let pair = i.floor_div(2);
            let partner = heads.at((head, member, token, &pair * 2 + 1 - i % 2));
            let sign = (i % 2 * 2 - 1).cast(DType::F32);
            heads.at((head, member, token, i)) * self.cosines.at((token, &pair))
                + sign * partner * self.sines.at((token, &pair))
        })
    }
}

/// A compiled model, with its caches.
pub struct Model {
    device: Device,
    for_prompts: Module,
    for_one_token: Module,
    /// The next token, and then the caches.
    outputs: Vec<NdArray>,
    past: usize,
}

impl Model {
    /// A model that has room for `capacity` tokens.
    pub fn new(file: &File, capacity: usize, device: Device) -> Outcome<Self> {
        let llama = Llama::new(file)?;
        let for_prompts = llama.compile(te::var_with_hint("count", PROMPT_PART), &device)?;
        let for_one_token = llama.compile(1.into(), &device)?;
        // The two modules share one packed copy of the weights, which takes the memory that compiling has freed.
        let (for_prompts, for_one_token) = (for_prompts.bind(file.arrays())?, for_one_token.bind(file.arrays())?);

        let mut outputs = vec![device.zeros((), DType::I64)?];
        for _ in 0..2 * llama.layers {
            outputs.push(device.zeros(llama.cache_shape(capacity), CACHE_DTYPE)?);
        }
        Ok(Self { device, for_prompts, for_one_token, outputs, past: 0 })
    }

    /// Reads at least one token, and gives the likeliest next token.
    pub fn read(&mut self, ids: &[i64]) -> Result<i64> {
        for part in ids.chunks(PROMPT_PART) {
            let module = if part.len() == 1 { &self.for_one_token } else { &self.for_prompts };
            let inputs = [NdArray::size(self.past)?, self.device.upload(&ArrayView1::from(part))?];
            module.run_in_place(inputs, &mut self.outputs)?;
            self.past += part.len();
        }
        self.outputs[0].item()
    }
}
