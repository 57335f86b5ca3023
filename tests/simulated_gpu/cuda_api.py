"""`torch.cuda`, on the simulated device."""

import itertools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.simulated_gpu.library import CAPACITY, DEVICE_COUNT, device_memory, native, pinned_memory

PROPERTIES = SimpleNamespace(
    name="Simulated H100",
    gcnArchName="Simulated H100",
    major=9,
    minor=0,
    total_memory=CAPACITY,
    L2_cache_size=50 * 2**20,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=227 * 1024,
    warp_size=32,
)
_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_pool_ids = itertools.count(1)


def do_nothing(*args, **kwargs):
    pass


def synchronize(*args):
    torch.ops.simulated_gpu.synchronize("synchronize")


class Event:
    """All work is done when its call returns, so there is nothing to wait for, and no race can show."""

    __init__ = record = wait = do_nothing
    synchronize = synchronize

    def query(self):
        return True


class Stream:
    cuda_stream = stream_id = 0
    __init__ = __enter__ = __exit__ = wait_stream = wait_event = do_nothing
    synchronize = synchronize

    @property
    def device(self):
        return torch.device("cuda", native.get_device())

    def query(self):
        return True

    def record_event(self, event=None):
        return event or Event()


class CUDAGraph:
    """The kernel calls of native/graph.h, with the collectives that were captured between them."""

    capturing = None

    def __init__(self):
        self._address = None
        self._collectives = []  # each after so many kernel calls

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._address = native.begin_capture(pool or next(_pool_ids))
        CUDAGraph.capturing = self

    def capture_end(self):
        CUDAGraph.capturing = None
        native.end_capture(self._address)

    def add_collective(self, run):
        self._collectives.append((native.graph_size(self._address), run))

    def replay(self):
        torch.ops.simulated_gpu.check_pointers(self._address)
        done = 0
        for position, run_collective in [*self._collectives, (native.graph_size(self._address), do_nothing)]:
            torch.ops.simulated_gpu.replay(self._address, done, position)
            run_collective()
            done = position

    def __del__(self, delete=native.delete_graph):
        delete(self._address)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    cuda_graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        cuda_graph.capture_end()


def exchange_device(index):
    before = native.get_device()
    if index >= 0:
        native.set_device(index)
    return before


def set_device(device):
    index = torch.device(device).index
    if index >= DEVICE_COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    native.set_device(index)


def reset_peak_memory_stats(device=None):
    device_memory.peak = device_memory.held


def host_memory_stats():
    return {"allocated_bytes.current": pinned_memory.held, "allocated_bytes.peak": pinned_memory.peak}


def _resize_storage(storage, size, resize_on_host=torch.UntypedStorage.resize_):
    if not storage.is_cuda:
        return resize_on_host(storage, size)
    torch.ops.simulated_gpu.resize(storage, size)
    return storage


def install():
    api = {
        "_initialized": True,
        "_lazy_init": do_nothing,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_count": lambda: DEVICE_COUNT,
        "current_device": lambda: native.get_device(),
        "set_device": set_device,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "get_device_properties": lambda device=None: PROPERTIES,
        "default_generators": tuple(torch.Generator() for _ in range(DEVICE_COUNT)),
        # Streams and graphs
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "default_stream": Stream,
        "set_stream": do_nothing,
        "stream": nullcontext,
        "synchronize": synchronize,
        "set_sync_debug_mode": lambda mode: native.set_sync_debug_mode(_SYNC_DEBUG_MODES.get(mode, mode)),
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "graph_pool_handle": lambda: next(_pool_ids),
        "is_current_stream_capturing": lambda: CUDAGraph.capturing is not None,
        # Memory
        "empty_cache": do_nothing,
        "mem_get_info": lambda device=None: (CAPACITY - device_memory.held, CAPACITY),
        "memory_allocated": lambda device=None: device_memory.held,
        "max_memory_allocated": lambda device=None: device_memory.peak,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "host_memory_stats": host_memory_stats,
    }
    vars(torch.cuda).update(api)
    vars(torch.cuda.random).update({name: value for name, value in api.items() if hasattr(torch.cuda.random, name)})
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = do_nothing
    torch._C._host_emptyCache = native.empty_pinned_cache
    torch.UntypedStorage.resize_ = _resize_storage
