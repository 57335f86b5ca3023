"""A verl recipe, as a YAML file and Hydra overrides, read into dotted keys."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megarlhf.config.load import split_override
from megarlhf.config.schema import DEFAULTS
from megarlhf.config.verl.table import MAPPINGS
from megarlhf.errors import UserError, about, first_line

_MOST_BYTES = 2**20
_VERLS_OWN = ("ppo_trainer", "ppo_megatron_trainer")
_WHOLE = (*MAPPINGS, *(key for key in DEFAULTS if key.endswith("_kwargs")))


class Unresolved(str):
    """A `${…}` that names nothing which was given, or `???`. That matters only if its key is needed."""


def read_recipe(file: str | None, overrides: Sequence[str]) -> dict[str, Any]:
    """The overrides win over the file, and `${…}` is resolved among them all."""
    given = dict(_flatten(_read_file(file))) if file else {}
    for override in overrides:
        if override.startswith(("--config-path=", "--config-name=")):
            name = override.partition("--config-name=")[2]
            if name and name.removesuffix(".yaml") not in _VERLS_OWN:
                raise UserError(f"{override} is none of verl's own files. Name it as --from-verl FILE instead.")
        elif override.startswith("~"):
            gone = override[1:].partition("=")[0]
            given = {key: value for key, value in given.items() if not f"{key}.".startswith(f"{gone}.")}
        else:
            key, text = split_override(override)
            given |= _flatten({key: _parse(text)})
    tree = OmegaConf.create()
    for key, value in given.items():
        try:
            OmegaConf.update(tree, key, value, force_add=True)
        except (OmegaConfBaseException, ValueError) as error:
            raise UserError(f"{key} is not valid: {first_line(error)}.") from None
    wholes = (next((whole for whole in _WHOLE if key.startswith(f"{whole}.")), key) for key in given)
    return {key: _resolve(tree, key, given.get(key)) for key in wholes}


def _read_file(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    with about(f"--from-verl {name}"):
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise UserError("a recipe may have up to 1 MiB. Name the YAML file.")
            with path.open("rb") as stream:
                loaded = OmegaConf.load(stream)
        except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise UserError(f"it cannot be read as YAML ({' '.join(str(error).split())[:300]}).") from None
        tree: Any = OmegaConf.to_container(loaded)
        if not isinstance(tree, dict) or not any(tree.values()):
            raise UserError("it holds no YAML keys with values. Of a shell script, pass the overrides themselves.")
        for base in tree.pop("defaults", None) or []:  # a mapping there picks one of verl's own config groups
            if isinstance(base, str) and base.rpartition("/")[2].removesuffix(".yaml") not in (*_VERLS_OWN, "_self_"):
                raise UserError(f"its defaults name {base}, which is none of verl's own. Copy that file's keys in.")
    return tree


def _parse(text: str) -> Any:
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:  # as in our own overrides, a path needs no quotes
        return [item.strip() for item in text[1:-1].split(",")] if text[:1] + text[-1:] == "[]" else text
    return text if parsed.is_sweep_override() else parsed.value()


def _flatten(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _resolve(tree: DictConfig, key: str, written: Any) -> Any:
    try:
        value = OmegaConf.select(tree, key, throw_on_missing=True)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException:
        return Unresolved(written)
