"""NCCL on the simulated device: gloo, on groups that take only device tensors, with each call noted in `trace`."""

import inspect
import threading
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_gpu.collective_order import Collective, Exchange, Message
from tests.simulated_gpu.cuda_api import CUDAGraph

trace = []  # this rank's calls, on NCCL's groups and on gloo's, for collective_order.py

_COLLECTIVES = ("all", "reduce", "broadcast", "gather", "scatter", "barrier")  # how ProcessGroup's methods begin
_SIZES_MAY_DIFFER = ("alltoall", "all_to_all", "gather", "scatter")
_nccl_groups = set()  # their names
_open_batches = []  # the messages of the `batch_isend_irecv` that is under way


def _init_process_group(backend=None, *args, init=dist.init_process_group, device_id=None, **kwargs):
    init("gloo", *args, **kwargs)
    if backend != "gloo":
        _nccl_groups.add(dist.group.WORLD.group_name)


def _new_group(*args, create=dist.new_group, **kwargs):
    arguments = inspect.signature(create).bind(*args, **kwargs).arguments
    backend = arguments.pop("backend", None)
    group = create(**arguments)
    inherits_nccl = backend is None and dist.group.WORLD.group_name in _nccl_groups
    if isinstance(group, dist.ProcessGroup) and (backend == "nccl" or inherits_nccl):
        _nccl_groups.add(group.group_name)
    return group


def _on_host(group, arguments):
    """Return a call's arguments as gloo needs them, or refuse them as the group's real backend would."""
    is_nccl = group.group_name in _nccl_groups

    def convert(tensor):
        if tensor.is_cuda and not is_nccl:
            raise RuntimeError("A CUDA tensor on a gloo group would be copied through the host")
        if is_nccl and not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")
        if is_nccl and not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        if is_nccl and tensor.dtype == torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError("CUDA error: an illegal memory access in a collective")
        if is_nccl and CUDAGraph.capturing:
            torch.ops.simulated_gpu.track(tensor.detach())
        return torch.ops.simulated_gpu.host_alias(tensor.detach()) if is_nccl else tensor

    return tree_map_only(torch.Tensor, convert, arguments)


def _collective(name, method):
    """Wrap a method of ProcessGroup. It returns only when it is done, as if every call were on one stream."""

    def call(group, *args, **kwargs):
        args, kwargs = _on_host(group, (args, kwargs))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        sizes = () if name.startswith(_SIZES_MAY_DIFFER) else tuple((t.numel(), str(t.dtype)) for t in tensors)
        members = tuple(dist.get_process_group_ranks(group))
        is_nccl = group.group_name in _nccl_groups

        def run():
            if is_nccl or threading.current_thread().name != "save":  # that thread has gloo groups of its own
                trace.append(Collective(name, group.group_name, members, sizes))
            work = method(group, *args, **kwargs)
            if work:
                work.wait()
            return work

        if is_nccl and CUDAGraph.capturing:
            CUDAGraph.capturing.add_collective(run)
        return run()

    return call


def _point_to_point(method, is_send):
    def call(group, tensors, peer, tag):
        if CUDAGraph.capturing:
            raise NotImplementedError("The simulated device cannot capture a send or a receive")
        (tensor,) = _on_host(group, tensors)
        with _batch(group) as messages:
            messages.append(Message(is_send, dist.get_global_rank(group, peer), tensor.numel(), str(tensor.dtype)))
        return method(group, [tensor], peer, tag)

    return call


@contextmanager
def _batch(group, batched=False):
    """Give the list that a send or receive joins: that of the enclosing batch, or one of its own."""
    if _open_batches:
        yield _open_batches[-1]
        return
    _open_batches.append([])
    try:
        yield _open_batches[-1]
    finally:
        members = tuple(dist.get_process_group_ranks(group))
        trace.append(Exchange(group.group_name, members, tuple(_open_batches.pop()), batched))


def _batch_isend_irecv(operations, start=dist.batch_isend_irecv):
    with _batch(operations[0].group or dist.group.WORLD, batched=True):
        return start(operations)


def install():
    for module in (dist, distributed_c10d):
        module.init_process_group = _init_process_group
        module.new_group = _new_group
        module.batch_isend_irecv = _batch_isend_irecv
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(_COLLECTIVES):
            setattr(dist.ProcessGroup, name, _collective(name.lstrip("_"), getattr(dist.ProcessGroup, name)))
    dist.ProcessGroup.send = _point_to_point(dist.ProcessGroup.send, is_send=True)
    dist.ProcessGroup.recv = _point_to_point(dist.ProcessGroup.recv, is_send=False)
