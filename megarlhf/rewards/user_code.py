"""Loading what a user names as `file.py:name`, and checking what it returns."""

import importlib.util
import math
import sys
import zlib
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from megarlhf.errors import UserError, about, first_line

# A response's `score`, and any other numbers to log.
Result = dict[str, float]


def load(key: str, name: str) -> Any:
    """The function or class that the setting `key` names."""
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"{key}={name} is not valid. Write it as file.py:name.")
    path = Path(file).expanduser().resolve()
    with about(key):
        if not path.is_file():
            raise UserError(f"{file} does not exist. Paths start from the folder that the run starts in.")
        module = _run(path, path.read_bytes())
        if not callable(found := getattr(module, attribute, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise UserError(f"{file} has no function or class {attribute!r}. It has: {', '.join(own) or 'none'}.")
    return found


@cache
def _run(path: Path, content: bytes) -> ModuleType:
    """A file that several settings name runs once: it may load a model."""
    spec = importlib.util.spec_from_file_location(f"megarlhf_user_{zlib.crc32(bytes(path) + content):08x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(
            f"importing {path.name} raised {type(error).__name__}: {first_line(error)}. "
            f"Run `python {path}` to see where."
        ) from None
    return module


def _is_number(value: Any) -> bool:
    """NumPy's and PyTorch's scalars too."""
    return hasattr(value, "__float__") and not isinstance(value, str | bytes) and not getattr(value, "ndim", 0)


def as_result(returned: Any, who: str, origin: str, response: str) -> Result:
    score: Any = returned.get("score") if isinstance(returned, dict) else returned
    if not (hasattr(score, "__float__") and math.isfinite(float(score))):
        raise UserError(
            f"{who} returned {repr(returned)[:80]} for {origin}, with the response {response[:200]!r}. "
            "It must return a finite number, or a dict with one under 'score'."
        )
    extras = returned if isinstance(returned, dict) else {}
    numbers = {str(key): float(value) for key, value in extras.items() if _is_number(value)}
    return {**numbers, "score": float(score)}
