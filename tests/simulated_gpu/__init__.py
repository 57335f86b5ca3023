"""A simulated H100 for each rank, on PyTorch's CPU build. docs/development.md says what it can and cannot show.

    python -m tests.simulated_gpu COMMAND...

runs a command in which every Python process that imports torch finds the GPUs. The product knows nothing of this.

native/              the `cuda` device type: memory, CUDA's rules for each operator, and graphs
cuda_api.py          `torch.cuda`
kernels.py           plain PyTorch twins of the kernels that only CUDA has
compiler.py          `torch.compile`, up to the point where Inductor would generate code
cubins.py            the rest of it, for the tests that ask: Inductor and Triton compile for an H100
nccl.py              NCCL, as gloo with NCCL's restrictions
collective_order.py  replays the ranks' collectives under NCCL's blocking, ordered rules
transformer_engine/  twins of Transformer Engine's kernels, for when its Python is on the path
flash_linear_attention.py  a twin of that package, for the tests that ask
"""

import os

LIBRARY_VARIABLE = "SIMULATED_GPU_LIBRARY"  # the path of the compiled device
COUNT_VARIABLE = "SIMULATED_GPU_COUNT"
MEMORY_VARIABLE = "SIMULATED_GPU_GIB"


def is_active():
    """Whether this process's GPUs are simulated. Like real ones, an empty CUDA_VISIBLE_DEVICES hides them."""
    return LIBRARY_VARIABLE in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
