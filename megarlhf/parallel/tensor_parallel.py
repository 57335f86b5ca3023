"""Megatron's `tensor_parallel`, imported on first use.

The kinds of layer take their collectives from here. `megarlhf plan` and `check_data` read models through those same
kinds, and so start on a login node without importing Megatron.
"""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # tools that look through all modules ask for these
        raise AttributeError(name)
    globals()[name] = getattr(import_module("megatron.core.tensor_parallel"), name)
    return globals()[name]
