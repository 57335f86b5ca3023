"""Import what a user names as `file.py:name`, so that processes which the user's code starts can import it too.

`spawn`, `forkserver` and joblib send a function to a child by its module's name. A file's stem cannot be that name: it
may be another file's, an installed module's, or no identifier. So each file becomes a submodule of this module, under
a name that spells out its path, and any process that imports this module can find the file from the name alone.
"""

import asyncio
import importlib.util
import io
import logging
import os
import pickle
import re
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from megarlhf.errors import UserError, about, first_line

# What counts as an error of the user's code. The rest, such as KeyboardInterrupt, is meant for the rank.
_EXITS = (SystemExit, GeneratorExit, asyncio.CancelledError)
USER_CODE_ERRORS = (Exception, BaseExceptionGroup, *_EXITS)

__path__: list[str] = []  # lets this module have submodules

# A user's `logging.getLogger(__name__)` is to reach the user's own handlers, as it would in any other module.
logging.getLogger("megarlhf")  # made first, since making it would take the next one back as its child
logging.getLogger(__name__).parent = logging.root


class _UserFileFinder:
    """The import hook that finds a user's file from the name that `_module_name` gave it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of a user's file, or None if `name` is that of any other module."""
        package, _, own_name = name.rpartition(".")
        if package != __name__:
            return None
        _checksum, _, quoted_path = own_name.partition("_")
        return importlib.util.spec_from_file_location(name, os.fsdecode(unquote_to_bytes(quoted_path)))


sys.meta_path.append(_UserFileFinder())


def load(key: str, name: str) -> Any:
    """Return the function or class that the setting `key` names as `file.py:name`."""
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"{key}={name} is not valid. Write it as file.py:name.")
    with about(key):
        module = import_file(file)
        found = getattr(module, attribute, None)
        if not callable(found):
            defined = ", ".join(_defined_names(module)) or "none"
            raise UserError(f"{file} has no function or class {attribute!r}. It has: {defined}.")
    return found


def import_file(file: str) -> ModuleType:
    """Import the Python file that a setting names."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{file} does not exist. Paths start from the folder that the run starts in.")
    return _import_path(path)


def without_module_names(text: str) -> str:
    """Remove the names of the user's modules, which spell out their paths, from a text such as a class's `repr`."""
    return re.sub(rf"{re.escape(__name__)}\.[0-9a-f]{{8}}_[\w%~-]+\.?", "", text)


def unpickle(pickled: bytes) -> Any:
    """Return an object of the user's classes. Their files may have been edited or moved since it was pickled."""
    return _Unpickler(io.BytesIO(pickled)).load()


class _Unpickler(pickle.Unpickler):
    """Looks for a class of a user's file in the imported file of the same name."""

    def find_class(self, module_name: str, name: str) -> Any:
        if module_name.startswith(f"{__name__}.") and module_name not in sys.modules:
            file_name = module_name.rpartition("%2F")[2]
            users_modules = [other for other in sys.modules if other.startswith(f"{__name__}.")]
            module_name = next((other for other in users_modules if other.endswith(f"%2F{file_name}")), module_name)
        return super().find_class(module_name, name)


@contextmanager
def exits_as_errors(who: str) -> Iterator[None]:
    """Turn `sys.exit()` or a cancellation in the user's code into an error. Else a rank would just leave the job."""
    try:
        yield
    except _EXITS as error:
        raise UserError(f"{who} raised {type(error).__name__}:\n{traceback.format_exc().rstrip()}") from None


def _defined_names(module: ModuleType) -> list[str]:
    """Return the names of the functions and classes that a module defines, without those that it imports."""
    return [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]


def _module_name(path: Path) -> str:
    """Name a user's file by its content and path. An edited file is thus imported anew."""
    quoted_path = quote(bytes(path), safe="").replace(".", "%2E")
    return f"{__name__}.{zlib.crc32(path.read_bytes()):08x}_{quoted_path}"


def _import_path(path: Path) -> ModuleType:
    """Import a user's file. One that several settings name runs once in a process, since it may load a model."""
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    # Not by `import_module`: its lock would hang a file that uses a process pool while it is imported.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    module.__package__ = ""  # it imports the files beside it as a script does, not relatively
    sys.path.append(str(path.parent))  # last, so that none of those files hides an installed module
    try:
        spec.loader.exec_module(module)
    except USER_CODE_ERRORS as error:
        del sys.modules[name]
        raise UserError(
            f"importing {path.name} raised {type(error).__name__}: {first_line(error)}{line_of(error, path)}. "
            f"Run `python {path}` to see where."
        ) from None
    return module


def line_of(error: BaseException, path: Path) -> str:
    """Name the last line of a file that an error passed through. A syntax error passed none, and names its own."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f" (line {lines[-1]})" if lines else ""
