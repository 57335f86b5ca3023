"""Turning a freshly imported CPU build of PyTorch into one with simulated GPUs."""

from tests.simulated_gpu import compiler, cuda_api, kernels, nccl


def install():
    compiler.install()  # first: Dynamo is imported while there is no GPU, of which it would ask more than is here
    cuda_api.install()
    kernels.install()
    nccl.install()
