"""Dropout with the masks that eager mode draws for the same seed. PyTorch draws a mask, and a kernel applies it."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

aten: Any = torch.ops.aten


def dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """The decomposition of `native_dropout`. The mask does not wait for `x`, so that it splits no region."""
    if x.device.type != "cpu" or train is False:
        return NotImplemented
    if p == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    mask = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * (mask.to(x.dtype) * (1 / (1 - p))), mask


def draw_as_eager_mode(module: fx.GraphModule) -> None:
    """Eager mode draws a mask in place. A traced graph cannot, and its operator takes a transposed tensor in another order."""
    for node in module.graph.nodes:
        if node.target is aten.bernoulli.p and _is_empty(node.all_input_nodes[0]):
            node.target = _draw_in_place
    module.recompile()


def _draw_in_place(like: torch.Tensor, p: float) -> torch.Tensor:
    return torch.empty_like(like).bernoulli_(p).contiguous()


def _is_empty(node: fx.Node) -> bool:
    """Whether the node is a tensor without values, or a view of one. A user's own draw has the shape of a real tensor."""
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return str(node.target).startswith("aten.empty")
