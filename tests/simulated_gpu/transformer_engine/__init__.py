"""Transformer Engine on the simulated device: its own Python, over twins of its CUDA kernels.

PyPI's `transformer-engine` is all of its Python and none of its binaries. `make test-te` puts that on the path.

loading.py    lets that package import without the binaries
extension.py  stands in for the one that its Python calls, `transformer_engine_torch`
kernels.py    the twins
"""
