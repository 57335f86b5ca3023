"""An import hook that gives Transformer Engine extension.py in place of its shared libraries."""

import importlib
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_LIBRARY_LOADER = "transformer_engine.common"  # the module that opens them


def _load_framework_extension(framework):
    extension = importlib.import_module("tests.simulated_gpu.transformer_engine.extension")
    sys.modules[f"transformer_engine_{framework}"] = extension


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        os.environ["NVTE_PROJECT_BUILDING"] = "1"  # its own switch for an import before its core library exists
        super().exec_module(module)
        module.load_framework_extension = _load_framework_extension


class TransformerEngineFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != _LIBRARY_LOADER:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec
