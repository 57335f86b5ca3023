"""The model families, by the `model_type` of their config.json. `docs/families.md` says how to add one.

Each file of this package composes kinds of layer, and lists its families in `FAMILIES`. So does a user's file.
"""

import importlib
import pkgutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megarlhf.errors import UserError, about, first_line
from megarlhf.models.architecture import Architecture
from megarlhf.models.families.family import Family
from megarlhf.user_code.imports import USER_CODE_ERRORS, import_file, line_of

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in pkgutil.iter_modules(__path__, prefix=f"{__name__}.")
    for family in getattr(importlib.import_module(module.name), "FAMILIES", ())
}
_families_of_file: dict[str, Family] = {}  # those of the current run's `model.family`


def register_family(family: Family) -> None:
    """Add a family for the rest of this process, in place of any other with its `model_type`."""
    FAMILIES[family.model_type] = family


def use_family_file(file: str | None, key: str = "model.family") -> None:
    """Put the families that a user's file lists before all others, in place of any earlier file's."""
    _families_of_file.clear()
    if file is None:
        return
    with about(key):
        listed = getattr(import_file(file), "FAMILIES", None)
        if not (isinstance(listed, list | tuple) and listed and all(isinstance(one, Family) for one in listed)):
            raise UserError(
                f"{file} lists no families. End it with FAMILIES = [Family(model_type=..., describe=...)], as "
                "docs/families.md shows."
            )
    for family in listed:
        _families_of_file[family.model_type] = replace(family, describe=partial(_describe_as_user, family, file))


def _describe_as_user(family: Family, file: str, config: Any) -> Architecture:
    """Call a user's `describe`, and turn a fault of that function into a refusal that says where it is."""
    name = f"describe for {family.model_type} in {file}"
    try:
        architecture = family.describe(config)
    except UserError:
        raise
    except USER_CODE_ERRORS as error:
        line = line_of(error, Path(file).expanduser().resolve())
        raise UserError(f"{name} raised {type(error).__name__}: {first_line(error)}{line}. Fix it.") from None
    if not isinstance(architecture, Architecture):
        raise UserError(f"{name} returned {repr(architecture)[:80]}, and not an Architecture. Fix it.")
    return architecture


def find_family(model_type: object) -> Family:
    """Return the family of a `model_type`, or refuse it."""
    known = FAMILIES | _families_of_file
    if not isinstance(model_type, str) or model_type not in known:
        raise UserError(
            f"model_type {model_type!r} is not supported. Supported: {', '.join(sorted(known))}. "
            "docs/families.md says how to add a family from a file of your own, with model.family."
        )
    return known[model_type]
