"""Splits a graph into regions, and the operators that PyTorch runs between them.

A view, or arithmetic on sizes, belongs to neither. It is *repeated* wherever it is needed: as a formula in a region, and as
a call in PyTorch. So a view that leaves a region shares the memory of its base, and has the strides that it has in eager mode.
"""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch import fx

from tenweft._backend.layouts import fills_storage
from tenweft._backend.log import log
from tenweft._backend.operators import LOWERINGS
from tenweft._backend.regions import Region, Settings, is_assignment
from tenweft._backend.sizes import SYMBOLIC, Symbols, Unsupported, symbols_of

# These cost as little as a view does, though their schemas do not say so.
_AS_CHEAP_AS_VIEWS = {"aten::_unsafe_view", "aten::empty", "aten::empty_strided", "aten::empty_permuted"}
_READS_OF_METADATA = {"aten::sym_size", "aten::sym_numel", "aten::sym_stride", "aten::sym_storage_offset"}


class Steps(NamedTuple):
    """A graph's work in the order of a call, without the repeated nodes."""

    steps: list[Region | fx.Node]
    symbols: Symbols


def split(module: fx.GraphModule, settings: Settings) -> Steps:
    splitter = _Splitter(settings)
    for node in module.graph.nodes:
        splitter.take(node)
    for name, reason in splitter.fallbacks.items():
        log.warning("%s runs in PyTorch: %s", name, reason)
    return Steps(splitter.steps, splitter.symbols)


def is_read_of_metadata(node: fx.Node) -> bool:
    return _schema_name(node) in _READS_OF_METADATA


def _schema_name(node: fx.Node) -> str:
    return node.target._schema.name if isinstance(node.target, torch._ops.OpOverload) else ""


def _is_fallback(node: fx.Node) -> bool:
    """Whether the node is work that a kernel might have done. Random numbers are PyTorch's to draw, so that seeds hold."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and str(node.target) not in LOWERINGS
    gives_tensors = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    is_ours = _schema_name(node).startswith("tenweft::")
    return gives_tensors and not (is_random or is_ours or is_assignment(node) or node.target is operator.getitem)


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _is_read_by_strides(node: fx.Node) -> bool:
    """Whether `as_strided` or its like sees the node's memory, directly or through views."""
    for user in node.users:
        if _schema_name(user).startswith("aten::as_strided") or (_is_view(user) and _is_read_by_strides(user)):
            return True
    return False


class _Splitter:
    """Keeps one region open, for as long as no node of it would need a result that PyTorch computes from that region."""

    def __init__(self, settings: Settings) -> None:
        self.steps: list[Region | fx.Node] = []
        self.symbols = Symbols()
        self.fallbacks: dict[str, str] = {}
        self._settings = settings
        # The nodes of which PyTorch takes a view. A region would take that view for an array of its own.
        self._aliased: set[fx.Node] = set()
        self._repeated: set[fx.Node] = set()
        # For each repeated node, the other nodes that it is made from.
        self._bases: dict[fx.Node, set[fx.Node]] = {}
        self._region = Region(settings, self.symbols, self._repeated)
        # PyTorch's operators that come after the open region, in order.
        self._waiting: list[fx.Node] = []
        # What only a later region can read: the results of those operators, and whatever has been assigned to.
        self._late: set[fx.Node] = set()

    def take(self, node: fx.Node) -> None:
        if node.op == "output":
            self._close_region()
        elif node.op != "call_function":
            self.symbols.learn_from(node)
        elif is_read_of_metadata(node) and self.symbols.know(node.meta["val"]):
            self._repeat(node, self._sources_of_symbols(node))
        elif not _schema_name(node) and node.target is not operator.getitem and isinstance(node.meta.get("val"), SYMBOLIC):
            self._repeat(node, self._bases_of(node))
        else:
            try:
                self._lower(node)
            except Unsupported as reason:
                self._leave_to_pytorch(node, str(reason))

    def _lower(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            return self._lower_item(node)
        if str(node.target) not in LOWERINGS:
            raise Unsupported("tenweft lacks it")
        bases = self._bases_of(node)
        if _is_view(node) or _schema_name(node) in _AS_CHEAP_AS_VIEWS:
            self._region.lower(node)
            return self._repeat(node, bases)
        example = node.meta["val"]
        if isinstance(example, torch.Tensor) and _is_read_by_strides(node) and not fills_storage(example):
            raise Unsupported("its result has gaps, which `as_strided` could read")
        if is_assignment(node) and not self._can_change_in_place(node.all_input_nodes[0]):
            raise Unsupported("it cannot be done in place")
        if not bases.isdisjoint(self._late):
            self._close_region()
        self._region.lower(node)
        self._region.members.add(node)
        if is_assignment(node):
            self._late |= {node, node.all_input_nodes[0]}

    def _can_change_in_place(self, state: fx.Node) -> bool:
        """An operator that waits for the region may still need the old values."""
        is_plain_input = state.op == "placeholder" and fills_storage(state.meta["val"])
        return is_plain_input and state not in self._aliased and not self._waiting

    def _lower_item(self, node: fx.Node) -> None:
        """An item of a list goes where the list is."""
        whole = node.all_input_nodes[0]
        if whole in self._repeated:
            return self._repeat(node, self._bases[whole])
        regions = [step for step in (self._region, *reversed(self.steps)) if isinstance(step, Region)]
        owner = next((region for region in regions if whole in region.members), None)
        if owner is None:
            raise Unsupported("its list is PyTorch's")
        owner.lower(node)
        owner.members.add(node)

    def _leave_to_pytorch(self, node: fx.Node, reason: str) -> None:
        """PyTorch's operators keep their order, on which random numbers and side effects depend."""
        bases = self._bases_of(node)
        is_mutation = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        if self._late or is_mutation or not bases.isdisjoint(self._region.members):
            self._waiting.append(node)
            self._late.add(node)
        else:
            self.steps.append(node)
        if is_mutation:
            self._late |= bases
        if _is_view(node):
            self._aliased |= bases
        self.symbols.learn_from(node)
        if _is_fallback(node):
            self.fallbacks.setdefault(str(node.target), reason)

    def _close_region(self) -> None:
        self.steps += [self._region, *self._waiting]
        self._region = Region(self._settings, self.symbols, self._repeated)
        self._waiting = []
        self._late = set()

    def _repeat(self, node: fx.Node, bases: set[fx.Node]) -> None:
        self._repeated.add(node)
        self._bases[node] = bases

    def _bases_of(self, node: fx.Node) -> set[fx.Node]:
        """The nodes, none of them repeated, that must have been computed before this node."""
        bases = self._sources_of_symbols(node)
        for operand in node.all_input_nodes:
            bases |= self._bases.get(operand, {operand})
        return bases

    def _sources_of_symbols(self, node: fx.Node) -> set[fx.Node]:
        sources = self.symbols.sources
        return {sources[symbol].node for symbol in symbols_of(node.meta.get("val")) if symbol in sources}
