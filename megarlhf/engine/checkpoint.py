"""A trained role's state on disk: its fp32 weights and Adam's two moments, each as whole Hugging Face tensors.

They hold no padding and no trace of a layout, so any layout can read them. Each rank writes and reads just the shards
that its optimizer holds, and nothing is gathered. Only a role's own ranks call these functions, in its rank group's
work; `export_role` needs no role and no other rank. Under LoRA, only the adapters and any scalar head are stored.
"""

import math
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megarlhf.engine.base_role import Role
from megarlhf.engine.optim.optimizer import Optimizer, ParamShard
from megarlhf.engine.torch_dist import TensorChunk, read_chunks, write_chunks
from megarlhf.errors import UserError, first_line
from megarlhf.models.adapter_export import describe_adapter, write_adapter
from megarlhf.models.export import (
    ExportedTensor,
    FillTensors,
    list_exported_tensors,
    merging,
    write_config_and_tokenizer,
    write_model,
)
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.world import world
from megarlhf.weights.expert_stacks import StackSlot
from megarlhf.weights.shard_slice import Box, Shape, ShardSlice, volume, whole_box

# A tensor is stored as `<prefix>/<its name in the weight map>`. The prefixes are in the order of `ParamShard.state`.
_WEIGHTS = "weights"
_STATE_PREFIXES = (_WEIGHTS, "exp_avg", "exp_avg_sq")
_HF_FOLDER = "huggingface"  # of the model's config and its tokenizer


@torch.no_grad()
def save_role(role: Role, folder: Path, host_copy: list[TensorChunk] | None = None) -> dict[str, Any]:
    """Write a role's state, and return what a resume and `export_role` need besides the folder.

    With a `host_copy`, the tensors are only added to that list, for `write_chunks`. All ranks raise the same errors.
    """
    with role.training() as optimizer:
        shards = [shard for shard in _param_shards(role, optimizer) if _is_written_here(role, optimizer, shard.name)]
        chunks = [*_chunks(role, shards), *_frozen_chunks(role)]
        if host_copy is None:
            write_chunks(folder, chunks, world().host_group)
        else:
            host_copy += (chunk.copy_to_host() for chunk in chunks)
        keys = list_exported_tensors(role.model)

    def write_hf_files() -> None:
        (folder / _HF_FOLDER).mkdir(parents=True)
        # Few ever score with a run's critic, so how Transformers would pad for it is not worth a warning.
        write_config_and_tokenizer(role.model, keys, folder / _HF_FOLDER, warn_of_padding=role.purpose == "reward")

    _write_on_rank_zero(write_hf_files)
    saved = {**asdict(role.progress), "ranks": role.rank_group.ranks, "export": _to_json(keys)}
    if lora := role.weight_map.lora:
        config, adapter_keys = describe_adapter(role.model)
        base = role.pretrained.base
        saved["lora"] = {
            "scale": lora.scale,
            "config": config,
            "export": _to_json(adapter_keys),
            "base": {"location": base.location, "seed": base.seed},
        }
    return saved


@torch.no_grad()
def load_role(role: Role, folder: Path) -> None:
    """Read this rank's optimizer shards. `finish_loading` must follow, once this has gone well on all ranks."""
    with role.training() as optimizer:
        read_chunks(folder, list(_chunks(role, _param_shards(role, optimizer))))


@torch.no_grad()
def reset_role(role: Role) -> None:
    """Go back to the weights that the role was built from, with zero moments. `finish_loading` must follow."""
    with role.training() as optimizer:
        weights = role.model.weights
        role.model.read_pretrained_weights(weights.keys() - role.model.shareable_names(trainable=True))
        for shard in optimizer.param_shards(num_updates=0):
            master_weights, *moments = shard.state
            master_weights.copy_(weights[shard.name].view(-1)[shard.start : shard.stop])
            for moment in moments:
                moment.zero_()


def finish_loading(role: Role) -> None:
    """Make the model's weights those of the optimizer shards that all ranks have loaded. This is a collective."""
    with role.training() as optimizer:
        optimizer.sync_model_weights(role.progress.updates)


def export_role(folder: Path, saved: dict[str, Any], target: Path, base: Pretrained | None = None) -> None:
    """Write to `target` what `save_pretrained` would have written at the checkpoint's step.

    `saved` is what `save_role` returned. One of the model's files is in memory at a time. A role with LoRA needs its
    `base` model, whose weights the checkpoint does not hold.
    """
    keys = _from_json(saved["export"])
    fill: FillTensors = partial(_fill_from_checkpoint, folder, keys)
    if base:
        trained = {entry.tensor: entry for entry in _from_json(saved["lora"]["export"]).values()}
        fill = partial(_fill_from_checkpoint_and_base, folder, keys | trained, trained, base)
        fill = merging(fill, keys, trained, saved["lora"]["scale"])
    write_model(target, keys, fill, partial(shutil.copytree, folder / _HF_FOLDER, dirs_exist_ok=True))


def export_role_adapter(folder: Path, saved: dict[str, Any], target: Path) -> None:
    """Write to `target` what `save_adapter` would have written at the checkpoint's step."""
    keys = _from_json(saved["lora"]["export"])
    write_adapter(target, saved["lora"]["config"], keys, partial(_fill_from_checkpoint, folder, keys))


def _fill_from_checkpoint(
    folder: Path, keys: dict[str, ExportedTensor], tensors: dict[str, torch.Tensor], keys_by_rank: object = None
) -> None:
    whole_tensors = [
        TensorChunk(f"{_WEIGHTS}/{keys[name].tensor}", keys[name].shape, (0,) * tensor.dim(), tensor)
        for name, tensor in tensors.items()
    ]
    try:
        read_chunks(folder, whole_tensors)
    except OSError as error:
        raise UserError(f"{folder} cannot be read ({error}). Export another checkpoint.") from None


def _fill_from_checkpoint_and_base(
    folder: Path,
    keys: dict[str, ExportedTensor],
    trained: Collection[str],
    base: Pretrained,
    tensors: dict[str, torch.Tensor],
    keys_by_rank: object,
) -> None:
    """Fill the tensors whose names are among the `trained` from the checkpoint, and the others from the base model."""
    _fill_from_checkpoint(folder, keys, {key: tensor for key, tensor in tensors.items() if keys[key].tensor in trained})
    for key, tensor in tensors.items():
        name, shape, *_ = keys[key]
        if name not in trained:
            tensor.copy_(base.read(name, shape, whole_box(shape)))


def _to_json(keys: dict[str, ExportedTensor]) -> dict[str, Any]:
    """Return for each key its tensor's name, shape and dtype, and then the fields of its slot if it has one."""
    return {
        key: [entry.tensor, entry.shape, str(entry.dtype).removeprefix("torch."), *(entry.slot or ())]
        for key, entry in keys.items()
    }


def _from_json(stored: dict[str, Any]) -> dict[str, ExportedTensor]:
    return {
        key: ExportedTensor(tensor, tuple(shape), getattr(torch, dtype), StackSlot(*slot) if slot else None)
        for key, (tensor, shape, dtype, *slot) in stored.items()
    }


def _write_on_rank_zero(write: Callable[[], None]) -> None:
    """Call `write` on rank 0. If that fails, all ranks raise its `OSError`."""

    def try_to_write() -> str | None:
        try:
            write()
        except OSError as error:
            return error.strerror or first_line(error)
        return None

    if problem := world().on_rank_zero(try_to_write):
        raise OSError(problem)


def _param_shards(role: Role, optimizer: Optimizer) -> list[ParamShard]:
    """Return the optimizer's shards, and the MoE routers' biases, which each rank has whole and with no moments."""
    router_biases = [
        ParamShard(name, 0, len(weight), (weight,))
        for name, weight in role.model.weights.items()
        if role.model.param_specs[name].is_router_bias and not role.weight_map.lora
    ]
    return optimizer.param_shards(role.progress.updates) + router_biases


def _is_written_here(role: Role, optimizer: Optimizer, name: str) -> bool:
    """Return whether this rank writes its shard of a parameter. Of ranks that hold the same values, only one does."""
    if role.model.param_specs[name].is_router_bias and role.mesh.coords.dp_cp_rank > 0:
        return False
    return optimizer.holds_first_copy(name)


def _chunks(role: Role, shards: list[ParamShard]) -> Iterator[TensorChunk]:
    """Yield views of the shards' state, as chunks of the Hugging Face tensors.

    A shard is a flat range of a parameter, and a parameter may hold slices of several tensors, with padding. So each
    shard is cut into boxes, and each box into its overlaps with those slices.
    """
    weights = role.model.weights
    tensor_shapes = role.model.weight_map.tensors
    slices_by_param: dict[str, list[ShardSlice]] = {name: [] for name in weights}
    for shard_slice in role.model.shard_slices:
        slices_by_param[shard_slice.parameter].append(shard_slice)

    for shard in shards:
        box_start = 0  # in the shard
        for box in _flat_range_to_boxes(weights[shard.name].shape, shard.start, shard.stop):
            overlaps = list(filter(None, (shard_slice.within(box) for shard_slice in slices_by_param[shard.name])))
            for prefix, flat in zip(_STATE_PREFIXES, shard.state, strict=False):  # a router's bias has only weights
                values = flat[box_start : box_start + volume(box)].view(*map(len, box))
                for overlap in overlaps:
                    offsets = tuple(side.start for side in overlap.box)
                    key = f"{prefix}/{overlap.tensor}"
                    yield TensorChunk(key, tensor_shapes[overlap.tensor], offsets, overlap.view(values))
            box_start += volume(box)


def _frozen_chunks(role: Role) -> Iterator[TensorChunk]:
    """Yield this rank's share of the tensors outside the weight map. A resume does not need them; an export does."""
    if role.weight_map.lora:  # its export reads the base model anyway
        return
    for name, shape in list(role.pretrained.frozen_tensors.items())[world().rank :: world().size]:
        yield TensorChunk(f"{_WEIGHTS}/{name}", shape, (0,) * len(shape), role.pretrained.read_whole(name))


def _flat_range_to_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cut a flat range of a tensor into boxes. Of a matrix, those are a partial row, whole rows and a partial row."""
    row_size = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, row_size)
        if not offset and (num_whole_rows := (stop - start) // row_size):
            yield (range(row, row + num_whole_rows), *whole_box(shape[1:]))
            start += num_whole_rows * row_size
        else:
            row_stop = min(row_size, offset + stop - start)
            yield from ((range(row, row + 1), *box) for box in _flat_range_to_boxes(shape[1:], offset, row_stop))
            start += row_stop - offset
