"""Compiling the simulated device against the installed PyTorch, and the environment that switches it on."""

import hashlib
import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import subprocess
from pathlib import Path

from tests.simulated_gpu import COUNT_VARIABLE, LIBRARY_VARIABLE, MEMORY_VARIABLE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def simulated_environment(gpus=8, gib=80):
    """Return the variables under which a new Python process has simulated GPUs."""
    search_path = [str(HERE / "startup"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        LIBRARY_VARIABLE: str(build_library()),
        COUNT_VARIABLE: str(gpus),
        MEMORY_VARIABLE: str(gib),
        "PYTHONPATH": os.pathsep.join(search_path),
    }


def build_library():
    """Return the compiled device. It is built once for each version of its sources and of PyTorch."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    if runpy.run_path(torch_folder / "version.py")["cuda"]:
        raise SystemExit("Simulated GPUs need PyTorch's CPU build. docs/development.md says how to install it.")
    sources = b"".join(path.read_bytes() for path in sorted((HERE / "native").iterdir()))
    digest = hashlib.sha256(sources + f"{torch_folder} {importlib.metadata.version('torch')}".encode()).hexdigest()
    library = ROOT / f"build/simulated_gpu/device-{digest[:16]}.so"
    if library.exists():
        return library
    if not shutil.which("g++"):
        raise SystemExit("Simulated GPUs need g++. Install it, or run `make test`, which goes without them.")
    library.parent.mkdir(parents=True, exist_ok=True)
    partial = library.with_suffix(f".{os.getpid()}.partial")
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", HERE / "native/device.cpp", "-o", partial]
    command += ["-isystem", torch_folder / "include", f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib"]
    subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
    return partial.replace(library)
