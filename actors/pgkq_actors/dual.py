"""Modules whose arithmetic runs in torch or in NumPy.

On arrays as small as ours, a torch call costs more than its arithmetic, and a NumPy call does not.
"""

import copy
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from pgkq_protos.episode import Array

Values: TypeAlias = Any  # a tensor or an array, whichever the module's `xp` makes


class Dual(nn.Module):
    """Its methods on `Values` use only what both libraries have. Its tensors change in place."""

    _is_twin = False

    @property
    def xp(self) -> Any:
        return np if self._is_twin else torch

    def quickest(self) -> Self:
        """Return a NumPy twin that shares this module's memory, or itself if it needs torch."""
        is_dual = all(isinstance(part, Dual) for part in self.modules() if _own_tensors(part))
        is_here = all(tensor.is_cpu for tensor in [*self.parameters(), *self.buffers()])
        return self._twin() if is_dual and is_here else self

    def _twin(self) -> Self:
        twin = copy.copy(self)
        arrays = {name: tensor.detach().numpy() for name, tensor in _own_tensors(self).items()}
        parts = {n: p._twin() if isinstance(p, Dual) else p for n, p in self.named_children()}
        vars(twin).update(arrays | parts, _is_twin=True)
        return twin


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def rows_at(values: Values, places: Array) -> Values:
    """As `values[places]`, but quicker."""
    if isinstance(values, Tensor):
        return values.index_select(0, torch.as_tensor(places))
    return values.take(places, 0)


def as_array(values: Values) -> Array:
    return values.numpy(force=True) if isinstance(values, Tensor) else values
