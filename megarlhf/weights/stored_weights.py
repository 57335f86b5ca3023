"""The tensors in a model's safetensors files, under their internal names: checked from their headers, and then read.

A tensor has a *key* in its file and a *name* in the weight map. From the one to the other, a quantised tensor is joined
with its scales (`quantization`), it is renamed (`checkpoint_format`), and a stack of experts is taken apart
(`expert_stacks`).
"""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarlhf.errors import UserError
from megarlhf.weights.checkpoint_format import CARRIED
from megarlhf.weights.expert_stacks import StackedTensor, unstacked
from megarlhf.weights.headers import Header, StoredTensor
from megarlhf.weights.quantization import dequantized
from megarlhf.weights.shard_slice import Box, Shape
from megarlhf.weights.weight_map import EMBEDDING, LM_HEAD, ScalarHead, WeightMap

log = logging.getLogger(__name__)

_SCALAR_HEADS = ("score", "value_head")  # as Transformers and OpenRLHF name them
_COMPARED_ROWS = 4096  # of the embedding and the LM head, at a time
_LISTED_KEYS = 3  # in one message


class StoredWeights:
    """The tensors in a model's files. `name_of` maps their keys to names, and `label` names the model in messages.

    `mtp_layers` are the layers after the model's last, for multi-token prediction, which are never loaded.
    `config` is the model's `config.json`, which declares any quantisation. `interleaved` is as in `Stacking`.
    """

    def __init__(
        self,
        file_headers: Sequence[Header],
        name_of: Callable[[str], str],
        label: str,
        mtp_layers: range = range(0),
        config: dict[str, Any] | None = None,
        interleaved: bool = False,
    ) -> None:
        self._file_headers = file_headers
        self._name_of = name_of
        self._label = label
        self._config = config or {}
        self._interleaved = interleaved
        self.mtp_tensors = {header.key for header in file_headers if _is_in_layers(name_of(header.key), mtp_layers)}

    @property
    def files(self) -> list[Path]:
        """The safetensors files that hold these tensors, in no fixed order."""
        return list({header.file for header in self._file_headers})

    @cached_property
    def headers(self) -> dict[str, StoredTensor]:
        """The model's tensors by name, without those of `mtp_layers`. A quantised one counts as bfloat16."""
        kept = (header for header in self._file_headers if header.key not in self.mtp_tensors)
        tensors = _by_name((self._name_of(tensor.key), tensor) for tensor in dequantized(kept, self._config))
        carried = {name: tensors.pop(name) for name in sorted(tensors) if name.startswith(CARRIED)}
        if self.mtp_tensors:
            log.warning(
                "%s: %d tensors of multi-token prediction are not loaded or exported.",
                self._label,
                len(self.mtp_tensors),
            )
        if carried:
            keys = _list_keys(tensor.key for tensor in carried.values())
            log.info("%s: these tensors are neither run nor trained, and exports keep them: %s.", self._label, keys)
        return _by_name(unstacked(tensors, self._interleaved)) | carried

    @cached_property
    def carried_tensors(self) -> dict[str, Shape]:
        """The shapes of the tensors that are only copied into exports."""
        return {name: tensor.shape for name, tensor in self.headers.items() if name.startswith(CARRIED)}

    @property
    def scalar_head(self) -> ScalarHead | None:
        """The head with one output that the files hold, if any."""
        for name in _SCALAR_HEADS:
            if f"{name}.weight" in self.headers:
                return ScalarHead(name, bias=f"{name}.bias" in self.headers)
        return None

    def read(self, name: str, box: Box) -> Tensor:
        """Return a box of one tensor, dequantised if it is quantised. The rest of the tensor stays on disk."""
        return self.headers[name].read(box)

    def check_matches(
        self,
        weight_map: WeightMap,
        frozen_tensors: Mapping[str, Shape],
        may_lack: set[str],
        key_of: Callable[[str], str],
    ) -> None:
        """Refuse files that do not hold exactly the tensors of a weight map and the frozen ones, in their shapes.

        They may lack the tensors in `may_lack`, and may have an LM head to spare. Messages name a tensor by `key_of`.
        """
        needed = {**weight_map.tensors, **frozen_tensors}

        def stored_key(name: str) -> str:
            tensor = self.headers.get(name)
            return f"{key_of(name)} (in {tensor.slot.key})" if isinstance(tensor, StackedTensor) else key_of(name)

        problems = []
        if missing := needed.keys() - self.headers.keys() - may_lack:
            problems.append(f"lacks {_list_keys(map(key_of, missing))}")
        if unused := self.headers.keys() - needed.keys() - {LM_HEAD}:
            problems.append(f"has more than it should: the model has no use for {_list_keys(map(stored_key, unused))}")
        if problems:
            kind = "a model with one score" if weight_map.scalar_head else "a language model"
            raise UserError(f"as {kind}, the checkpoint {' and '.join(problems)}. Check that it is of that kind.")

        for name, shape in needed.items():
            if name in self.headers and self.headers[name].shape != shape:
                found = self.headers[name].shape
                raise UserError(f"{stored_key(name)} has shape {found}, and {shape} is needed. Check config.json.")
        if weight_map.tied and LM_HEAD in self.headers:
            self._check_head_equals_embedding()

    def _check_head_equals_embedding(self) -> None:
        """Refuse a config that ties the LM head to the embedding, if the files hold a different head."""
        num_rows, hidden_size = self.headers[EMBEDDING].shape
        for start in range(0, num_rows, _COMPARED_ROWS):
            box = (range(start, min(start + _COMPARED_ROWS, num_rows)), range(hidden_size))
            if not torch.equal(self.read(EMBEDDING, box), self.read(LM_HEAD, box)):
                raise UserError(f"{LM_HEAD} differs from the embedding. Set tie_word_embeddings to false.")


def _by_name(named_tensors: Iterable[tuple[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """Return tensors by their names, and refuse a checkpoint that holds one of them in two forms."""
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in named_tensors:
        if name in tensors:
            first, second = (t.slot.key if isinstance(t, StackedTensor) else t.key for t in (tensors[name], tensor))
            raise UserError(f"{first} and {second} hold the same weights. Save the model again, into an empty folder.")
        tensors[name] = tensor
    return tensors


def _is_in_layers(name: str, layers: range) -> bool:
    """Return whether a tensor belongs to one of these decoder layers."""
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return match is not None and int(match[1]) in layers


def _list_keys(keys: Iterable[str]) -> str:
    """Return the first few of some keys, and how many others there are."""
    ordered = sorted(keys)
    listed = ", ".join(ordered[:_LISTED_KEYS])
    if len(ordered) > _LISTED_KEYS:
        return f"{listed} and {len(ordered) - _LISTED_KEYS} more"
    return listed
