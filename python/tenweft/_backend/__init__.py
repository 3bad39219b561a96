"""The backend of `torch.compile(model, backend="tenweft")`.

AOTAutograd traces a forward and a backward graph of ATen operators, with the `decompositions` applied. For each graph:

1. `splitting` lowers the nodes, by the table in `operators`, into as few `regions` as it can. The rest stay with PyTorch.
2. `linking` writes the graph that calls the regions and those other operators.
3. A region compiles at its first call (`running`), and packs the `weights` that do not change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tenweft import _native
from tenweft._backend.decompositions import decompositions
from tenweft._backend.dropout import draw_as_eager_mode
from tenweft._backend.linking import link
from tenweft._backend.log import log
from tenweft._backend.regions import Settings, is_assignment
from tenweft._backend.sizes import Unsupported, fix_filters
from tenweft._backend.splitting import split
from tenweft._backend.weights import can_be_watched
from tenweft._errors import InvalidError

_OPTIONS = {"precision": "exact"}


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The entry point. Each `mode` of `torch.compile` stands for options of Inductor, and so changes nothing here."""
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise InvalidError(f"tenweft has no option `{unknown[0]}`; it takes {', '.join(_OPTIONS)}")
    compiler = _Compiler(examples, {**_OPTIONS, **(options or {})}["precision"])
    trace = aot_autograd(
        inference_compiler=compiler.inference,
        fw_compiler=compiler.forward,
        bw_compiler=compiler.compile,
        decompositions=decompositions(),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    return trace(module, examples)


def _partition(*arguments: Any, **keywords: Any) -> Any:
    """A view costs a kernel nothing, while a saved view costs a call, and a copy if it has gaps."""
    with aot_config.patch(recompute_views=True):
        return min_cut_rematerialization_partition(*arguments, **keywords)


class _Parameter(NamedTuple):
    """What is kept of a model's parameter. The parameter itself must be free to go with its model."""

    can_be_watched: bool
    is_trained: bool

    @classmethod
    def of(cls, example: object) -> _Parameter | None:
        if type(example) is not torch.nn.Parameter or example.layout != torch.strided:
            return None
        return cls(can_be_watched(example.untyped_storage()), example.requires_grad)


class _Compiler:
    """Compiles the graphs that AOTAutograd makes of one graph of Dynamo."""

    def __init__(self, examples: Sequence[Any], precision: str) -> None:
        _native.check_precision(precision)
        self._parameters = [_Parameter.of(example) for example in examples]
        self._settings = Settings(precision)

    def inference(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        for name, parameter in self._named_parameters(module):
            self._settings.weights[name] = parameter.can_be_watched
        return self.compile(module, examples)

    def forward(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        """The backward graph has the same names for the weights that it is given."""
        for name, parameter in self._named_parameters(module):
            self._settings.weights[name] = parameter.can_be_watched and not parameter.is_trained
        return self.compile(module, examples)

    def _named_parameters(self, module: fx.GraphModule) -> list[tuple[str, _Parameter]]:
        """Those that the graph itself changes are left out."""
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        # The inputs differ from Dynamo's if some alias each other, or wrap other tensors.
        if len(inputs) != len(self._parameters):
            return []
        changed = {node.args[0] for node in module.graph.nodes if is_assignment(node)}
        return [(node.name, parameter) for node, parameter in zip(inputs, self._parameters) if parameter and node not in changed]

    def compile(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        fix_filters(module.graph)
        linked = link(module, split(module, self._settings))
        draw_as_eager_mode(linked)
        return _Call(module, linked)


class _Call:
    """Runs a linked graph. What tenweft refuses only now is left to the graph as PyTorch traced it."""

    def __init__(self, traced: fx.GraphModule, linked: fx.GraphModule) -> None:
        # AOTAutograd then passes the arguments as one list.
        self._boxed_call = True
        self._traced = traced
        self._run = linked.forward

    def __call__(self, arguments: list[Any]) -> Any:
        try:
            return self._run(*arguments)
        except Unsupported as reason:
            log.warning("the whole graph runs in PyTorch: %s", reason)
            self._run = self._traced
        except InvalidError as error:
            # For a bad index, say, PyTorch's own operators raise the exception that the caller expects.
            log.warning("the whole graph runs in PyTorch for this call: %s", error)
        return self._traced(*arguments)
