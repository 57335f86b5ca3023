"""Python runs this at start-up when its folder is on PYTHONPATH. It adds the simulated GPUs to `import torch`."""

import importlib
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from tests import simulated_gpu
from tests.simulated_gpu.transformer_engine.loading import TransformerEngineFinder


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        importlib.import_module("tests.simulated_gpu.library")  # PyTorch asks only once whether it has CUDA
        super().exec_module(module)
        importlib.import_module("tests.simulated_gpu.install").install()


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or not simulated_gpu.is_active():
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder)
sys.meta_path.insert(0, TransformerEngineFinder)
