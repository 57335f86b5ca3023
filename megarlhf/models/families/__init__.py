"""The model families, by the `model_type` of their config.json. `docs/families.md` says how to add one.

Each file of this package composes kinds of layer, and lists its families in `FAMILIES`.
"""

import importlib
import pkgutil

from megarlhf.errors import UserError
from megarlhf.models.families.family import Family

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in pkgutil.iter_modules(__path__, prefix=f"{__name__}.")
    for family in getattr(importlib.import_module(module.name), "FAMILIES", ())
}


def find_family(model_type: object) -> Family:
    """Return the family of a `model_type`, or refuse it."""
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(
            f"model_type {model_type!r} is not supported. Supported: {', '.join(sorted(FAMILIES))}. "
            "docs/families.md says how to add a family from a file of your own."
        )
    return FAMILIES[model_type]
