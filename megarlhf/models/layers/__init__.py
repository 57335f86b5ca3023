"""What the kinds of layer are built from: attention and recurrence over a micro-batch, linear layers, RoPE, the head.

`decoder_layer` puts the kinds' modules together. `segments` explains the packed micro-batch that they run over.
"""
