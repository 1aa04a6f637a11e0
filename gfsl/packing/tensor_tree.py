"""Nested containers of tensors: the inputs of a step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

from gfsl.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

TreeT = TypeVar("TreeT")


@dataclass(eq=False)
class TensorGroup:
    """A dataclass whose fields belong to a tree, like the values of a dict, list or tuple.

    Any other object is a constant leaf. A field declared with `compare=False` is host-only: it is
    not traversed, and must not change what a step computes.
    """


def map_tensors(function: Callable[[Tensor], Tensor], tree: TreeT) -> TreeT:
    """Return a copy of `tree` with `function` applied to each tensor, without cached properties."""
    result: Any = tree
    if isinstance(tree, torch.Tensor):
        result = function(tree)
    elif isinstance(tree, TensorGroup):
        result = replace(tree, **map_tensors(function, _get_fields(tree)))
    elif isinstance(tree, dict):
        result = {name: map_tensors(function, value) for name, value in tree.items()}
    elif isinstance(tree, list | tuple):
        result = type(tree)(map_tensors(function, value) for value in tree)
    return result  # type: ignore[no-any-return]


def list_tensors(tree: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    compute_signature(tree, tensors.append)
    return tensors


def compute_signature(tree: object, describe: Callable[[Tensor], Hashable]) -> Hashable:
    """Return a key of the tree's structure and constants, with `describe` of each tensor."""
    if isinstance(tree, torch.Tensor):
        return describe(tree)
    if isinstance(tree, TensorGroup):
        return type(tree).__qualname__, compute_signature(_get_fields(tree), describe)
    if isinstance(tree, dict):
        return tuple((name, compute_signature(value, describe)) for name, value in tree.items())
    if isinstance(tree, list | tuple):
        return tuple(compute_signature(value, describe) for value in tree)
    return tree


def _get_fields(group: TensorGroup) -> dict[str, Any]:
    return {field.name: getattr(group, field.name) for field in fields(group) if field.compare}
