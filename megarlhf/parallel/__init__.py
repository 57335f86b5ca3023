"""Ranks, devices, layouts and their process groups."""
