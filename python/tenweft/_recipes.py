"""Recipes, which say what the operator `tenweft::run` computes. A recipe is JSON, so that a traced graph can hold it."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

# Recipes are small, and one is read at each call.
_REMEMBERED = 1024


class Source(NamedTuple):
    """A program, and the names of its inputs in the order of a call."""

    text: str
    names: tuple[str, ...]


class Step(NamedTuple):
    """One differentiation. Its result takes the inputs, and then a seed for each `seeded` output.

    It gives the gradient of each `wanted` input. Both hold positions.
    """

    wanted: tuple[int, ...]
    seeded: tuple[int, ...]


class Recipe(NamedTuple):
    """A program, and each time that it was differentiated."""

    source: Source
    steps: tuple[Step, ...] = ()
    # Whether a seed of the last step that holds only zeros stands for an output that was not used.
    skips_zero_seeds: bool = False
    # What PyTorch's profiler calls the program. The recipes of earlier releases end before this, or before the flag.
    name: str = "run"


@functools.lru_cache(_REMEMBERED)
def encode(recipe: Recipe) -> str:
    return json.dumps([*recipe.source, recipe.steps, recipe.skips_zero_seeds, recipe.name])


@functools.lru_cache(_REMEMBERED)
def decode(recipe: str) -> Recipe:
    text, names, steps, *rest = json.loads(recipe)
    steps = tuple(Step(tuple(wanted), tuple(seeded)) for wanted, seeded in steps)
    return Recipe(Source(text, tuple(names)), steps, *rest)


def recipe_of(text: str, names: Sequence[str]) -> str:
    return encode(Recipe(Source(text, tuple(names))))


@functools.lru_cache(_REMEMBERED)
def differentiated(recipe: str, step: Step, skips_zero_seeds: bool = False) -> str:
    source, steps, _, name = decode(recipe)
    return encode(Recipe(source, (*steps, step), skips_zero_seeds, name))
