"""Telling a user what a model's path holds when that is not a Hugging Face model, and how to get one from it.

These checks run only once a file that a model needs has been found missing or unreadable.
"""

import json
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megarlhf.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")

_LFS_POINTER = b"version https://git-lfs"
_VERL_SHARDS = "model_world_size_*_rank_*.pt"
_LISTED_FOLDERS = 3
_PICKLED = (
    "its weights are in pytorch_model.bin, and only safetensors can be read in shards. Load the model with "
    "Transformers' from_pretrained, write it and its tokenizer with save_pretrained(FOLDER), and give FOLDER."
)
_GGUF_ADVICE = "Give the Hugging Face model that it was converted from, with config.json and safetensors."


def refuse_file(file: Path) -> None:
    """Refuse a model's path that is a file."""
    if file.suffix.lower() == ".gguf":
        raise UserError(f"it is a GGUF file, llama.cpp's format. {_GGUF_ADVICE}")
    if _is_model(file.parent):
        raise UserError(f"it is a file, and a model is a whole folder. Give {file.parent}.")
    refuse_known_folder(file.parent)
    raise UserError("it is a file. Give a Hugging Face folder, with config.json, safetensors and the tokenizer.")


def refuse_known_folder(folder: Path) -> None:
    """Refuse a folder that lacks a model's config or weights, if it is recognised as something else."""
    if folder.name in ("", ".."):  # some folders are recognised by their name
        folder = folder.resolve()
    for describe in _DESCRIBERS:
        if description := describe(folder):
            raise UserError(description)


def refuse_pickled_weights() -> None:
    """Refuse a hub model that is known to have only `PICKLED_WEIGHTS`, which were not downloaded."""
    raise UserError(_PICKLED)


def refuse_lfs_pointer(file: Path) -> None:
    """Refuse the few lines that a clone without Git LFS has in place of a large file."""
    with suppress(OSError), file.open("rb") as content:
        if content.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(
                f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder, or give "
                "the model's hub name."
            )


def _describe_run_folder(folder: Path) -> str | None:
    """Describe the output folder of a megarlhf run."""
    has_steps = any(map(_is_megarlhf_checkpoint, folder.glob("checkpoints/step_*")))
    if not (has_steps or ((folder / "run.json").is_file() and (folder / "config.yaml").is_file())):
        return None
    if _is_model(folder / "model"):
        return f"it is the output folder of a megarlhf run. Give the model that the run wrote, {folder / 'model'}."
    if has_steps:
        return f"it is the output folder of a megarlhf run that has written no model/ yet. {_export_advice(folder)}"
    return "it is the output folder of a megarlhf run that has saved nothing yet. Finish that run, and give its model/."


def _describe_megarlhf_checkpoint(folder: Path) -> str | None:
    """Describe a megarlhf checkpoint, a folder of them, or one role's part of one."""
    if any(map(_is_megarlhf_checkpoint, folder.glob("step_*"))):
        newest = max(filter(_is_megarlhf_checkpoint, folder.glob("step_*")), key=_step_number)
        return f"it holds the checkpoints of a megarlhf run. {_export_advice(newest)}"
    if _is_megarlhf_checkpoint(folder):
        return f"it is a checkpoint of a megarlhf run. {_export_advice(folder)}"
    role = folder.parent if folder.name == "huggingface" else folder
    if (role / "huggingface").is_dir() and _is_megarlhf_checkpoint(role.parent):
        part = "the sharded state" if role == folder else "only the config and the tokenizer"
        return f"it holds {part} of the {role.name} in a megarlhf checkpoint. {_export_advice(role.parent, role.name)}"
    return None


def _describe_verl_checkpoint(folder: Path) -> str | None:
    """Describe a verl checkpoint, a folder of them, or a part of one."""
    steps = sorted(folder.glob("global_step_*"), key=_step_number)
    role_folders = [folder.parent if folder.name in ("huggingface", "dist_ckpt") else folder, folder / "actor"]
    if steps:
        role_folders += [steps[-1] / "actor", steps[-1]]
    for role in role_folders:
        is_megatron = (role / "dist_ckpt").is_dir()
        if not (is_megatron or any(role.glob(_VERL_SHARDS))):
            continue
        if _is_model(role / "huggingface"):
            return f"it is a checkpoint of verl's. Give the Hugging Face model in it, {role / 'huggingface'}."
        backend = "megatron" if is_megatron else "fsdp"
        return (
            "it is a sharded checkpoint of verl's, or part of one. Merge it with `python -m verl.model_merger merge "
            f"--backend {backend} --local_dir {shlex.quote(str(role))} --target_dir FOLDER`, and give FOLDER."
        )
    if folder.name.startswith("global_step_") or folder.parent.name.startswith("global_step_") or steps:
        return _describe_parent_of_models(folder) or (
            "it looks like a checkpoint of verl's. Merge its actor with `python -m verl.model_merger merge`, and give "
            "the merged folder."
        )
    return None


def _describe_megatron_checkpoint(folder: Path) -> str | None:
    """Describe a Megatron checkpoint, or a folder of them."""
    signs = ("latest_checkpointed_iteration.txt", "iter_[0-9]*", "mp_rank_[0-9]*", "model_optim_rng.pt", "*.distcp")
    if not (re.fullmatch(r"iter_\d+", folder.name) or any(any(folder.glob(sign)) for sign in signs)):
        return None
    return (
        "it is a distributed checkpoint, as Megatron writes them. Convert it to a Hugging Face folder with the tool "
        "that wrote it, such as Megatron Bridge, and give that folder."
    )


def _describe_mistral_format(folder: Path) -> str | None:
    """Describe a model whose only weights are under Mistral's own names."""
    if not any(folder.glob("consolidated*.safetensors")) or any(folder.glob("model*.safetensors*")):
        return None
    return (
        "its weights are in Mistral's own format, consolidated.safetensors. Give the model's Transformers release, "
        "with config.json and model.safetensors or its shards."
    )


def _describe_peft_adapter(folder: Path) -> str | None:
    """Describe a PEFT adapter, such as a LoRA."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    base = "its base model"
    with suppress(OSError, ValueError, RecursionError, LookupError, TypeError):  # the name is only a hint
        base += f" ({json.loads((folder / ADAPTER_CONFIG).read_bytes())['base_model_name_or_path'][:200]!r})"
    return (
        f"it is a PEFT adapter, which holds only the changes to {base}. Merge the two with "
        "`AutoPeftModel.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(FOLDER)`, save the tokenizer there "
        "too, and give FOLDER. The actor or the critic can instead take the base, with this as its lora.adapter_path."
    )


def _describe_hub_cache_entry(folder: Path) -> str | None:
    """Describe a repository's folder in the hub's cache, above its snapshots."""
    repository = folder.parent if folder.name == "snapshots" else folder
    if not repository.name.startswith("models--"):
        return None
    name = repository.name.removeprefix("models--").replace("--", "/")
    return (
        f"it is a model's entry in the hub's cache. Give its name, {name}, or one of the folders in "
        f"{repository / 'snapshots'}."
    )


def _describe_pickled_weights(folder: Path) -> str | None:
    """Describe a model whose weights are pickled."""
    if not ((folder / "config.json").is_file() and any((folder / name).is_file() for name in PICKLED_WEIGHTS)):
        return None
    return _PICKLED


def _describe_gguf_folder(folder: Path) -> str | None:
    """Describe a folder with GGUF weights."""
    return f"its weights are in GGUF, llama.cpp's format. {_GGUF_ADVICE}" if any(folder.glob("*.gguf")) else None


def _describe_parent_of_models(folder: Path) -> str | None:
    """Describe a folder that has models in its subfolders, as a Trainer's output has."""
    models = sorted(config.parent for config in folder.glob("*/config.json") if _is_model(config.parent))
    if not models:
        return None
    return f"it is not a model itself. Give one of the models in it: {', '.join(map(str, models[:_LISTED_FOLDERS]))}."


def _is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def _is_megarlhf_checkpoint(folder: Path) -> bool:
    return (folder / "state.json").is_file() and any(folder.glob("*/huggingface"))


def _step_number(folder: Path) -> int:
    """Return the number that ends a name such as `step_12`, or -1."""
    digits = folder.name.rpartition("_")[2]
    return int(digits) if digits.isdecimal() else -1


def _export_advice(source: Path, role: str = "actor") -> str:
    """Return the command that turns a megarlhf run or checkpoint into a model, as advice."""
    command = ["megarlhf", "export", str(source), "FOLDER"]
    if role != "actor":
        command += ["--role", role]
    return f"Run `{shlex.join(command)}`, and give FOLDER. To resume that run, name its folder as trainer.output_dir."


# Each returns what a folder is and what to do, or None if it is not of that kind. A megarlhf checkpoint is also a
# Megatron one, so it comes first.
_DESCRIBERS: tuple[Callable[[Path], str | None], ...] = (
    _describe_run_folder,
    _describe_megarlhf_checkpoint,
    _describe_peft_adapter,
    _describe_mistral_format,
    _describe_verl_checkpoint,
    _describe_megatron_checkpoint,
    _describe_hub_cache_entry,
    _describe_pickled_weights,
    _describe_gguf_folder,
    _describe_parent_of_models,
)
