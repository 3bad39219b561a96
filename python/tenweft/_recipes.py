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


@functools.lru_cache(_REMEMBERED)
def encode(recipe: Recipe) -> str:
    flags = [True] if recipe.skips_zero_seeds else []
    return json.dumps([*recipe.source, recipe.steps, *flags])


@functools.lru_cache(_REMEMBERED)
def decode(recipe: str) -> Recipe:
    text, names, steps, *flags = json.loads(recipe)
    steps = tuple(Step(tuple(wanted), tuple(seeded)) for wanted, seeded in steps)
    return Recipe(Source(text, tuple(names)), steps, *flags)


def recipe_of(text: str, names: Sequence[str]) -> str:
    return encode(Recipe(Source(text, tuple(names))))


def differentiated(recipe: str, step: Step, skips_zero_seeds: bool = False) -> str:
    source, steps, _ = decode(recipe)
    return encode(Recipe(source, (*steps, step), skips_zero_seeds))
