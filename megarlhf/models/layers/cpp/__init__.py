"""The C++ of `kernels.compile` on a CPU: products and attention, for which PyTorch has no fast bf16 kernel."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from megarlhf.models.kernels import cpp_compiler

HEAD_DIM_MULTIPLE = 16  # the attention kernels read a head in whole vectors of up to so many floats


@cache
def cpp_function(file: str, name: str, num_arguments: int, **constants: int) -> Callable[..., None]:
    """Return a function of one of this folder's files. Each of its arguments is an address or a 64-bit integer."""
    function = getattr(_compile(file, **constants), name)
    function.argtypes = [ctypes.c_int64] * num_arguments
    return function


@cache
def _compile(file: str, **constants: int) -> ctypes.CDLL:
    """Compile a file for this very processor, which takes a second or two, and load it."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        options = ["-std=gnu++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-Wno-psabi"]
        options += [f"-D{name}={value}" for name, value in constants.items()]
        subprocess.run([cpp_compiler(), *options, Path(__file__).with_name(file), "-o", library], check=True)
        return ctypes.CDLL(str(library))
