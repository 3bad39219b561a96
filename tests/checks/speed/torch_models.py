"""The models that `race_torch.py` times. Each maker gives a module and its inputs, and the module gives a tensor."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Made = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Lltm(nn.Module):
    """The long long-term memory cell of PyTorch's tutorial on extensions, in a Python loop."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.gates = nn.Linear(features + width, 3 * width)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        hidden = steps.new_zeros(steps.shape[1], self.width)
        cell = torch.zeros_like(hidden)
        for step in steps.unbind(0):
            input_gate, output_gate, candidate = self.gates(torch.cat([hidden, step], dim=1)).chunk(3, dim=1)
            cell = cell + F.elu(candidate) * torch.sigmoid(input_gate)
            hidden = torch.tanh(cell) * torch.sigmoid(output_gate)
        return hidden


class Logits(nn.Module):
    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        self.language_model = language_model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.language_model(tokens, use_cache=False).logits


def lltm() -> Made:
    return Lltm(32, 128), (torch.randn(32, 16, 32),)


def mlp() -> Made:
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    return nn.Sequential(*layers), (torch.randn(64, 784),)


def cnn() -> Made:
    first = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(64 * 8 * 8, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*first, *second, *head), (torch.randn(32, 3, 32, 32),)


def encoder() -> Made:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 2), (torch.randn(8, 64, 256),)


def distilgpt2() -> Made:
    from transformers import AutoModelForCausalLM

    return Logits(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")), (torch.randint(50257, (1, 128)),)


MODELS: dict[str, Callable[[], Made]] = {make.__name__: make for make in (lltm, mlp, cnn, encoder, distilgpt2)}


class Formula(nn.Module):
    """A function of one tensor, with a trained factor so that there is a gradient to compute."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor], width: int) -> None:
        super().__init__()
        self.function = function
        self.factor = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x * self.factor)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Loop(nn.Module):
    def __init__(self, cell: nn.LSTMCell) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        state = None
        for step in steps:
            state = self.cell(step, state)
        return state[0]


class DecoderBlock(nn.Module):
    """A block as in Llama, without the rotation of positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width)])
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.unflatten(-1, (-1, 32)).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def _attention(x: torch.Tensor) -> torch.Tensor:
    """Attention as many models write it out."""
    q, k, v = x.unflatten(-1, (3, 6, 32)).permute(2, 0, 3, 1, 4)
    return ((q @ k.transpose(-2, -1) / 32**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)


def _formula(function: Callable[[torch.Tensor], torch.Tensor], *shape: int) -> Callable[[], Made]:
    return lambda: (Formula(function, shape[-1]), (torch.randn(shape),))


def _conv(channels: int, filters: int, kernel: int, activation: Callable[[], nn.Module], **options: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, filters, kernel, padding=kernel // 2, bias=False, **options), nn.BatchNorm2d(filters), activation()]


# Single operators, fused chains and small networks.
OTHERS: dict[str, Callable[[], Made]] = {
    "linear": lambda: (nn.Linear(1000, 700), (torch.randn(300, 1000),)),
    "conv": lambda: (nn.Conv2d(48, 96, 3, stride=2, padding=1), (torch.randn(8, 48, 40, 40),)),
    "layer-norm": lambda: (nn.LayerNorm(768), (torch.randn(1024, 768),)),
    "embedding": lambda: (nn.Embedding(5000, 128), (torch.randint(5000, (64, 100)),)),
    "softmax": _formula(lambda x: x.softmax(-1), 1024, 1000),
    "gelu-chain": _formula(lambda x: F.gelu(x) * torch.sigmoid(x + 1) - x.abs().clamp(max=2), 1024, 1024),
    "loss": _formula(lambda x: F.cross_entropy(x, torch.arange(len(x))), 512, 2000),
    "distances": _formula(lambda x: (x[:, None] - x[None]).square().sum(-1).neg().exp(), 256, 32),
    "attention": _formula(_attention, 4, 197, 576),
    "residual-block": lambda: (Residual(*_conv(64, 64, 3, nn.ReLU), *_conv(64, 64, 3, nn.Identity)), (torch.randn(8, 64, 28, 28),)),
    "mobile-block": lambda: (
        Residual(*_conv(32, 192, 1, nn.ReLU6), *_conv(192, 192, 3, nn.ReLU6, groups=192), *_conv(192, 32, 1, nn.Identity)),
        (torch.randn(8, 32, 28, 28),),
    ),
    "decoder-image": lambda: (
        nn.Sequential(
            nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.GroupNorm(8, 32), nn.SiLU(), nn.Upsample(scale_factor=2), nn.Conv2d(32, 3, 3, 1, 1)
        ),
        (torch.randn(8, 64, 16, 16),),
    ),
    "lstm-cell": lambda: (Loop(nn.LSTMCell(64, 128)), (torch.randn(12, 32, 64),)),
    "decoder-block": lambda: (DecoderBlock(192), (torch.randn(4, 128, 192),)),
}
