"""PyTorch modules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from .arrays import integers, normal

Inputs = Callable[[int], dict[str, np.ndarray]]


@dataclass
class Sample:
    make: Callable[[], nn.Module]
    inputs: Inputs


class Calling(nn.Module):
    """Calls `function` with the `layers` and then the inputs."""

    def __init__(self, function: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*self.layers, *inputs)


def family(kind: str, inputs: Inputs, **options: Any) -> Sample:
    def call(model: nn.Module, *arrays: torch.Tensor) -> torch.Tensor:
        return model(**dict(zip(inputs(0), arrays)))[0]

    def make() -> nn.Module:
        return Calling(call, transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options)))

    return Sample(make, inputs)


def layers(function: Callable[..., Any], make: Callable[[], list[nn.Module]], *shapes: tuple[int, ...]) -> Sample:
    return Sample(lambda: Calling(function, *make()), lambda n: {"x": normal(*shapes[n])})


def tokens(n: int) -> dict[str, np.ndarray]:
    batch, length = [(2, 13), (3, 21)][n]
    mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
    return {"input_ids": integers(90, batch, length) + 3, "attention_mask": mask.astype(np.int64)}


def tokens_of_both(n: int) -> dict[str, np.ndarray]:
    return tokens(n) | {"decoder_input_ids": integers(90, 2 + n, 5 + n) + 3}


def images(n: int) -> dict[str, np.ndarray]:
    return {"pixel_values": normal(2 + n, 3, 64, 64)}


def images_of_any_size(n: int) -> dict[str, np.ndarray]:
    return {"pixel_values": normal(2 + n, 3, 64 + 32 * n, 96 + 32 * n)}


def sounds(n: int) -> dict[str, np.ndarray]:
    return {"input_values": normal(2 + n, 1600 + 333 * n)}


def u_net(down: nn.Module, norm: nn.Module, up: nn.Module, x: torch.Tensor) -> torch.Tensor:
    low = F.max_pool2d(F.silu(norm(down(x))), 2)
    smooth = F.interpolate(low, size=x.shape[2:], mode="bilinear")
    return torch.cat([up(low), smooth, F.interpolate(low, scale_factor=2.0), F.pixel_shuffle(low, 2)], 1)


def detections(head: nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    scores = head(x).sigmoid().flatten(2).transpose(1, 2)
    best, classes = scores.max(-1)
    kept = best > 0.6
    return scores[kept], classes[kept], best.topk(5).values, kept.nonzero()


def masked_writes(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y = x.clone()
    y[:, 1:3] = x[:, :2] * 2
    y[x < -1] = 0
    return y.roll(2, 1).flip(2).cumsum(1), F.pad(x, (2, 1), mode="reflect").tril(), x.repeat_interleave(2, 1)[:, 1::3].argmin(1)


def experts(router: nn.Module, first: nn.Module, second: nn.Module, x: torch.Tensor) -> torch.Tensor:
    choice = router(x).argmax(-1)
    y = torch.zeros_like(x)
    for number, expert in enumerate([first, second]):
        (rows,) = torch.where(choice == number)
        y[rows] = expert(x[rows])
    return y


SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DECODER = SMALL | {"num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
VISION = SMALL | {"image_size": 64, "patch_size": 16}
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}

SAMPLES = {
    "bert": family("bert", tokens, **SMALL),
    "roberta": family("roberta", tokens, **SMALL),
    "mpnet": family("mpnet", tokens, **SMALL),
    "deberta": family("deberta-v2", tokens, **SMALL, relative_attention=True, position_buckets=8, pos_att_type=["c2p", "p2c"]),
    "modernbert": family("modernbert", tokens, **SMALL, pad_token_id=0, local_attention=8),
    "llama": family("llama", tokens, **DECODER),
    "gemma2": family("gemma2", tokens, **DECODER, head_dim=8, sliding_window=6),
    "gptj": family("gptj", tokens, vocab_size=99, n_embd=32, n_layer=2, n_head=4, rotary_dim=4, use_cache=False),
    "bloom": family("bloom", tokens, vocab_size=99, hidden_size=32, n_layer=2, n_head=4, use_cache=False),
    "t5": family("t5", tokens_of_both, vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, use_cache=False),
    "bart": family("bart", tokens_of_both, vocab_size=99, d_model=32, encoder_ffn_dim=48, decoder_ffn_dim=48, use_cache=False, **BART),
    "vit": family("vit", images, **VISION),
    "dinov2": family("dinov2", images_of_any_size, **VISION),
    "swin": family("swin", images, image_size=64, embed_dim=16, depths=[2, 2], num_heads=[2, 2], window_size=4),
    "convnext": family("convnext", images_of_any_size, num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
    "segformer": family("segformer", images_of_any_size, depths=[1, 1, 1, 1], hidden_sizes=[8, 16, 20, 32]),
    "wav2vec2": family("wav2vec2", sounds, **SMALL, conv_dim=[16, 16], conv_stride=[5, 2], conv_kernel=[10, 3], num_conv_pos_embeddings=16),
    "u-net": layers(
        u_net, lambda: [nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 4, 2, 1)], (2, 3, 16, 24), (3, 3, 20, 12)
    ),
    "detections": layers(detections, lambda: [nn.Conv2d(3, 4, 3, 2)], (2, 3, 16, 24), (3, 3, 20, 12)),
    "masked-writes": layers(masked_writes, list, (2, 5, 6), (3, 7, 9)),
    "experts": layers(experts, lambda: [nn.Linear(8, 2), nn.Linear(8, 8), nn.Linear(8, 8)], (9, 8), (14, 8)),
    "encoder": layers(lambda layer, x: layer(x), lambda: [nn.TransformerEncoderLayer(16, 4, 24, batch_first=True)], (2, 7, 16), (3, 7, 16)),
    "gru": layers(lambda layer, x: layer(x), lambda: [nn.GRU(6, 8, 2, batch_first=True, bidirectional=True)], (2, 7, 6), (3, 7, 6)),
}
