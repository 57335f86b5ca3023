"""`torch.compile` on the simulated device. Dynamo and AOTAutograd really run; Inductor generates no code.

The graphs are partitioned as Inductor partitions them, so backward keeps the same tensors. Each then runs operator by
operator, and its temporaries are left out of the peak, since a fused kernel would have none.
"""

import functools

import torch
import torch._dynamo
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tests.simulated_gpu.library import device_memory

compile_with_inductor = torch.compile


def _as_one_kernel(graph, example_inputs):
    def run(inputs):
        peak = device_memory.peak
        outputs = graph(*inputs)
        device_memory.peak = max(peak, device_memory.held)
        inputs.clear()
        return outputs

    run._boxed_call = True
    return run


def install():
    # Dynamo builds these tables on first use, from the functions of `torch.cuda` that cuda_api.py replaces.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    torch._dynamo.trace_rules.get_torch_obj_rule_map.cache_clear = lambda: None
    torch._dynamo.variables.TorchInGraphFunctionVariable._get_handlers()

    backend = aot_autograd(
        fw_compiler=_as_one_kernel,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    torch.compile = functools.partial(compile_with_inductor, backend=backend)
