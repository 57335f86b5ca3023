"""Writing a sharded model as a Hugging Face folder.

The tensors are split into safetensors files, and the ranks take one file each, as many times over as is needed. A rank
receives its file's whole tensors in host memory, by a weight transfer, and writes them. So no rank holds more than one
file at a time. Under LoRA it also receives those tensors' adapters, and merges them in. Where the source stacks its
experts, each expert's tensors are received straight into their places in the stack.
"""

import math
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from megarlhf.errors import UserError
from megarlhf.models.export_config import dump_json, write_config
from megarlhf.models.transformer import Transformer
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.weights.expert_stacks import StackSlot
from megarlhf.weights.lora import A_SUFFIX, B_SUFFIX, module_of
from megarlhf.weights.model_files import CONFIG, INDEX, SINGLE_FILE
from megarlhf.weights.model_folder import replacing_model, write_together
from megarlhf.weights.reshard_plan import SlicesByTensor, by_tensor
from megarlhf.weights.shard_slice import Shape, ShardSlice
from megarlhf.weights.transfer import Transfer
from megarlhf.weights.weight_map import EMBEDDING, LM_HEAD

FILE_BYTES = 2**31  # the most in one safetensors file, unless a single tensor is larger


class ExportedTensor(NamedTuple):
    """What an export stores under one key of its files, or else in one `slot` of a stack of experts."""

    tensor: str  # its internal name
    shape: Shape
    dtype: torch.dtype
    slot: StackSlot | None = None

    def allocate(self) -> Tensor:
        """Return an empty tensor for it, or for its whole stack, in host memory."""
        shape = self.slot.stack_shape(self.shape) if self.slot else self.shape
        return torch.empty(shape, dtype=self.dtype, device="cpu")


# All ranks call it together. It gets the empty tensors of this rank's file, by key, and the keys of the file that each
# rank is writing now. Ranks beyond the end of that list have no file, and no tensors.
FillTensors = Callable[[dict[str, Tensor], list[list[str]]], None]


def export(model: Transformer, folder: Path, file_bytes: int = FILE_BYTES) -> None:
    """Write a model's current weights, config and tokenizer to a folder. Every rank calls this."""
    exported = list_exported_tensors(model)
    fill: FillTensors = partial(fill_from_model, model, exported)
    if lora := model.weight_map.lora:
        adapters = list_adapter_tensors(model)
        fill = merging(partial(fill_from_model, model, exported | adapters), exported, adapters, lora.scale)
    write_model(folder, exported, fill, partial(write_config_and_tokenizer, model, exported), file_bytes)


def list_exported_tensors(model: Transformer) -> dict[str, ExportedTensor]:
    """Return what an export of this model stores under each checkpoint key. Every rank calls this."""
    source = model.pretrained
    headers = source.stored.headers
    dtypes = _export_dtypes(model)
    shapes = model.weight_map.without_adapters.tensors
    by_name = {name: ExportedTensor(name, shape, dtypes[name], source.slot_of(name)) for name, shape in shapes.items()}
    if model.share_embeddings_and_output_weights and LM_HEAD in headers:  # the source stored its tied head, too
        by_name[LM_HEAD] = by_name[EMBEDDING]
    for name, shape in source.frozen_tensors.items():  # these are written as they were read
        by_name[name] = ExportedTensor(name, shape, headers[name].dtype if name in headers else model.dtype)
    return {source.key_of(name): entry for name, entry in by_name.items()}


def list_adapter_tensors(model: Transformer) -> dict[str, ExportedTensor]:
    """Return the A and B of each of a model's adapters, by their internal names."""
    return {
        name: ExportedTensor(name, shape, model.dtype)
        for name, shape in model.weight_map.tensors.items()
        if name.endswith((A_SUFFIX, B_SUFFIX))
    }


def merging(
    fill: FillTensors,
    exported: dict[str, ExportedTensor],
    adapters: dict[str, ExportedTensor],
    scale: float,
) -> FillTensors:
    """Return a function that fills the `exported` tensors with their adapters merged in.

    `fill` gives the base weights under the keys of `exported`, and the adapters under those of `adapters`.
    """

    def adapter_keys(key: str) -> list[str]:
        module = module_of(exported[key].tensor)
        return [module + A_SUFFIX, module + B_SUFFIX] if module + A_SUFFIX in adapters else []

    def with_adapter_keys(keys: Iterable[str]) -> list[str]:
        return [wanted for key in keys for wanted in (key, *adapter_keys(key))]

    def fill_merged(tensors: dict[str, Tensor], keys_by_rank: list[list[str]]) -> None:
        factors = {name: adapters[name].allocate() for key in tensors for name in adapter_keys(key)}
        fill(tensors | factors, [with_adapter_keys(keys) for keys in keys_by_rank])
        for key, weight in tensors.items():
            if names := adapter_keys(key):
                a, b = (factors[name].float() for name in names)
                weight.copy_(torch.addmm(weight.float(), b, a, alpha=scale))
                activity.heartbeat()

    return fill_merged


def write_config_and_tokenizer(
    model: Transformer, exported: dict[str, ExportedTensor], folder: Path, warn_of_padding: bool = True
) -> None:
    """Write the config and the tokenizer of a model whose weights are stored as `exported` says."""
    write_config(model, exported[model.pretrained.key_of(EMBEDDING)].dtype, folder, warn_of_padding)


def write_model(
    folder: Path,
    exported: dict[str, ExportedTensor],
    fill: FillTensors,
    add_config: Callable[[Path], object],
    file_bytes: int = FILE_BYTES,
) -> None:
    """Write a model's files, with the values that `fill` gives. `add_config` writes all but the weights, on rank 0.

    `replacing_model` says what becomes of the files that are in `folder` already.
    """
    keys_by_stored_key: dict[str, list[str]] = defaultdict(list)  # several, for a stack
    bytes_by_key: Counter[str] = Counter()
    for key, entry in exported.items():
        stored_key = entry.slot.key if entry.slot else key
        keys_by_stored_key[stored_key].append(key)
        bytes_by_key[stored_key] += math.prod(entry.shape) * entry.dtype.itemsize
    stored_keys_by_file = _split_into_files(bytes_by_key, file_bytes)
    keys_by_file = {
        name: [key for stored_key in stored_keys for key in keys_by_stored_key[stored_key]]
        for name, stored_keys in stored_keys_by_file.items()
    }

    def add_config_and_index(staging: Path) -> Path:
        add_config(staging)
        if len(keys_by_file) > 1:
            file_by_key = {key: name for name, keys in stored_keys_by_file.items() for key in keys}
            index = {"metadata": {"total_size": sum(bytes_by_key.values())}, "weight_map": file_by_key}
            dump_json(staging / INDEX, index)
        return staging / CONFIG

    write_files(folder, exported, keys_by_file, fill, add_config_and_index)


def write_files(
    folder: Path,
    exported: dict[str, ExportedTensor],
    keys_by_file: dict[str, list[str]],
    fill: FillTensors,
    add_config: Callable[[Path], Path],
) -> None:
    """Write safetensors files, each on one rank. On rank 0, `add_config` writes the others, and returns one of them."""
    file_names = list(keys_by_file)
    rank = world().rank

    def finish(staging: Path) -> None:
        config_file = add_config(staging)
        if unseen := [name for name in file_names if not (staging / name).exists()]:
            raise UserError(f"Rank 0 cannot see {staging / unseen[0]}. Export to a folder that all nodes share.")
        for name in file_names:  # safetensors leaves its files readable by their owner alone
            shutil.copymode(config_file, staging / name)

    with replacing_model(folder) as staging:
        for start in range(0, len(file_names), world().size):
            names_by_rank = file_names[start : start + world().size]
            tensors: dict[str, Tensor] = {}
            stored: dict[str, Tensor] = {}
            write = None
            if rank < len(names_by_rank):
                stored, tensors = _allocate_file({key: exported[key] for key in keys_by_file[names_by_rank[rank]]})
                write = partial(save_file, stored, staging / names_by_rank[rank], {"format": "pt"})
            fill(tensors, [keys_by_file[name] for name in names_by_rank])
            write_together(folder, write)
        write_together(folder, partial(finish, staging) if rank == 0 else None)


def _allocate_file(entries: dict[str, ExportedTensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the empty tensors that a file stores, and those to fill: the same, but for views in place of stacks."""
    stored = {}
    to_fill = {}
    for key, entry in entries.items():
        stored_key = entry.slot.key if entry.slot else key
        if stored_key not in stored:
            stored[stored_key] = entry.allocate()
        to_fill[key] = entry.slot.view(stored[stored_key], entry.shape) if entry.slot else stored[stored_key]
    return stored, to_fill


def fill_from_model(
    model: Transformer, exported: dict[str, ExportedTensor], tensors: dict[str, Tensor], keys_by_rank: list[list[str]]
) -> None:
    """Fill this rank's `tensors`: from the ranks that hold them or, for the frozen ones, from the source's files."""
    frozen_tensors = model.pretrained.frozen_tensors

    def wanted_slices(rank: int) -> SlicesByTensor:
        keys = keys_by_rank[rank] if rank < len(keys_by_rank) else []
        return by_tensor(
            ShardSlice.whole(exported[key].tensor, exported[key].shape, key)
            for key in keys
            if exported[key].tensor not in frozen_tensors
        )

    Transfer(model, wanted_slices).run(tensors)
    for key, tensor in tensors.items():
        if exported[key].tensor in frozen_tensors:
            tensor.copy_(model.pretrained.read_whole(exported[key].tensor))


def _export_dtypes(model: Transformer) -> dict[str, torch.dtype]:
    """Return each tensor's dtype: the source's if those hold all weights exactly, and else the ones they compute in."""
    headers = model.pretrained.stored.headers
    weight_map = model.weight_map
    weights = model.weights
    compute_dtypes = {
        name: torch.float32 if name in weight_map.router_biases else model.dtype for name in weight_map.tensors
    }
    source_dtypes = {name: headers[name].dtype if name in headers else dtype for name, dtype in compute_dtypes.items()}

    def is_exact(parameter: str, source_dtype: torch.dtype) -> bool:
        compute_dtype = model.dtype_of(parameter)
        if source_dtype.itemsize >= compute_dtype.itemsize:  # another such dtype was rounded when it was loaded
            return source_dtype == compute_dtype
        if parameter in weight_map.adapters:  # the weight is exported with more than it holds
            return False
        return torch.equal(weights[parameter].to(source_dtype).to(compute_dtype), weights[parameter])

    pairs = {(shard_slice.parameter, source_dtypes[shard_slice.tensor]) for shard_slice in model.shard_slices}
    exact_here = all(is_exact(parameter, dtype) for parameter, dtype in pairs)
    return source_dtypes if all(world().all_gather(exact_here)) else compute_dtypes


def _split_into_files(bytes_by_key: dict[str, int], file_bytes: int) -> dict[str, list[str]]:
    """Return the keys of each file, by its name. Keys keep their order, and a file is full at `file_bytes`."""
    files: list[list[str]] = []
    free_bytes = 0  # in the last file
    for key, size in bytes_by_key.items():
        if not files or size > free_bytes:
            files.append([])
            free_bytes = file_bytes
        files[-1].append(key)
        free_bytes -= size
    if len(files) == 1:
        return {SINGLE_FILE: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": keys for number, keys in enumerate(files, 1)}
