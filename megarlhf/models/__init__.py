"""Megatron models, and the map between their weights and Hugging Face's."""
