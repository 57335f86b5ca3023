"""Tensor maths, free of models and ranks."""
