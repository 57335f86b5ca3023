"""Roles: a model on its own layout, with packing, an optimizer and offload."""
