"""A packed row, and its attention by the plain formula."""

import torch

from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.models.layers.segments import Segment

SEGMENTS = [
    *(Segment(300), Segment(5, range(300)), Segment(270, range(300)), Segment(1, range(300))),
    *(Segment(7), Segment(40, range(576, 583)), Segment(2)),
    *(Segment(150, shared_length=9), Segment(4, range(625, 775), 9)),
    # A response, and two branches that leave it at different tokens.
    *(Segment(120, range(625, 775), 9), Segment(30, range(625, 775), 9, range(779, 780))),
    Segment(6, range(625, 775), 9, range(779, 889)),
]


def heads(device, dtype):
    generator, tokens = torch.Generator().manual_seed(0), sum(segment.length for segment in SEGMENTS)
    tensors = [torch.randn(tokens, count, 16, generator=generator) for count in (6, 2, 2)]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


# Windows that end within a response's own tokens, its trunk, its prompt and the shared start, and at a tile's size.
FEATURES = [
    {},
    {"window": 1},
    {"window": 128},
    {"window": 155},
    {"sinks": True},
    {"window": 5, "sinks": True},
    {"softcap": 0.7},
    {"window": 5, "sinks": True, "softcap": 0.7},
]


def plain_softmax(scores, visible, softcap=None, sinks=None):
    """`scores` are `[heads, ..., keys]`. A sink is one more column, which is dropped afterwards."""
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible, -torch.inf)
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.double().view(-1, *[1] * (scores.dim() - 1)).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def plain_attention(query, key, value, options):
    visible, start = torch.zeros(len(query), len(query), dtype=torch.bool), 0
    for segment in SEGMENTS:
        for at in range(start, start + segment.length):
            sequence = [*range(segment.shared_length), *segment.prefix, *segment.trunk, *range(start, at + 1)]
            visible[at, sequence[-options.window :] if options.window else sequence] = True
        start += segment.length
    key, value = key.double().repeat_interleave(3, 1), value.double().repeat_interleave(3, 1)
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) / 4
    probs = plain_softmax(scores, visible.to(query.device), options.softcap, options.sinks)
    return torch.einsum("hqk,khd->qhd", probs, value)


def assert_equals_formula(attention, device, dtype, tolerance, window=None, softcap=None, sinks=False):
    """Compare the output and the gradients."""
    inputs = heads(device, dtype)
    sinks = torch.linspace(-2, 4, 6).to(device, dtype).requires_grad_() if sinks else None
    options = AttentionOptions(window, softcap, sinks)
    mixed = attention(SEGMENTS, torch.device(device), window)(0, *inputs, options).double()
    expected = plain_attention(*inputs, options)
    torch.testing.assert_close(mixed, expected, atol=tolerance, rtol=0)
    leaves = inputs if sinks is None else [*inputs, sinks]
    gradients = [torch.autograd.grad(output.sin().sum(), leaves) for output in (mixed, expected)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


def kept_for_backward(attention, device, dtype, window=None):
    """Return the bytes that a call saves for backward, and those of its queries, keys, values and output."""
    inputs, storages = heads(device, dtype), {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = attention(SEGMENTS, torch.device(device), window)(0, *inputs)
    return sum(storages.values()), sum(tensor.nbytes for tensor in (*inputs, output))
