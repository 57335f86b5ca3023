"""The kinds of layer that models are composed of, one to a file. `kind.py` says what a kind must know of itself.

A kind owns its module, its entries in the weight map, its cache and its estimates for the planner. What several kinds
share, such as the attention kernels and the parallel linear layers, is in `models/layers`.
"""
