"""Bounds on working memory, which the planner counts too."""

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}  # by device type, the most logits that the LM head holds at once
BUCKET_BYTES = 2**28  # a rank's send and receive buffers together, in one round of a weight transfer
