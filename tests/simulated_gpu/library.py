"""The compiled device, loaded. This must be imported before torch is."""

import ctypes
import os

from tests.simulated_gpu import COUNT_VARIABLE, LIBRARY_VARIABLE, MEMORY_VARIABLE

DEVICE_COUNT = int(os.environ[COUNT_VARIABLE])
CAPACITY = int(float(os.environ[MEMORY_VARIABLE]) * 2**30)


class Usage(ctypes.Structure):
    """Bytes, as native/memory.h counts them."""

    _fields_ = (("held", ctypes.c_int64), ("peak", ctypes.c_int64))


native = ctypes.PyDLL(os.environ[LIBRARY_VARIABLE])
native.device_usage.restype = native.pinned_usage.restype = ctypes.POINTER(Usage)
native.begin_capture.restype = ctypes.c_void_p
native.end_capture.argtypes = native.graph_size.argtypes = native.delete_graph.argtypes = [ctypes.c_void_p]
native.configure(DEVICE_COUNT, ctypes.c_int64(CAPACITY))

device_memory = native.device_usage().contents
pinned_memory = native.pinned_usage().contents
