"""Trees of segments, and a delta net's convolution and rule over them by the plain formula, one token at a time."""

import torch
import torch.nn.functional as F

from megarlhf.models.kinds.delta_net import ConvolutionAndRule, GatedDeltaNet
from megarlhf.models.layers.recurrence import PackedScan
from megarlhf.models.layers.segments import Segment, with_spans

# A chunk has 64 tokens, and the convolution sees 4.
TREES = {
    "prompts and responses": [
        *(Segment(65), Segment(1, range(65)), Segment(64, range(65)), Segment(2, range(65))),
        *(Segment(1), Segment(3, range(132, 133)), Segment(130)),
    ],
    "a shared start that ends inside a segment": [
        *(Segment(12), Segment(3, range(12))),
        *(Segment(2, shared_length=5), Segment(4, range(15, 17), 5), Segment(1, range(15, 17), 5)),
    ],
    "branches off a trunk": [
        *(Segment(2), Segment(6, shared_length=2), Segment(70, range(2, 8), 2)),
        *(Segment(5, range(2, 8), 2, range(8, 9)), Segment(3, range(2, 8), 2, range(8, 75))),
        Segment(2, range(2, 8), 2, range(8, 78)),
    ],
}


def make_kind(key_dim=6, value_dim=4, conv_size=4):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "conv_size": conv_size}
    return GatedDeltaNet(num_key_heads=2, num_value_heads=6, norm_eps=1e-6, **sizes)


def random_tensors(kind, segments, dtype, device="cpu", a_log=(-5, 0)):
    """Return a recurrence's inputs and weights. The value heads' `A_log` are spread over the given range."""
    generator = torch.Generator().manual_seed(0)
    num_tokens = sum(segment.length for segment in segments)
    heads, group, channels = kind.num_key_heads, kind.group_size, sum(kind.qkv_sizes)
    shapes = [(num_tokens, heads, channels), (num_tokens, heads, 2 * group), (heads, channels, kind.conv_size)]
    qkv, rates, conv_weight, dt_bias = (torch.randn(shape, generator=generator) for shape in [*shapes, (heads, group)])
    tensors = qkv, rates, conv_weight / 2, torch.linspace(*a_log, heads * group).view(heads, group), dt_bias
    tensors = tuple(tensor.to(device, dtype).requires_grad_() for tensor in tensors)
    return tensors[:2], tensors[2:]


def scan(kind, segments, inputs, weights):
    return PackedScan(segments)(0, ConvolutionAndRule(kind), inputs, weights)


def decode(kind, inputs, weights, num_prefilled):
    """Prefill the start of two sequences of equal length, and decode the rest. Return the decoded tokens' outputs."""
    recurrence = ConvolutionAndRule(kind)
    inputs = [tensor.unflatten(0, (2, -1)) for tensor in inputs]
    starts = tuple(tensor[:, :num_prefilled].flatten(0, 1) for tensor in inputs)
    outputs = []
    with torch.no_grad():
        _, (state,) = PackedScan([Segment(num_prefilled)] * 2).run(recurrence, starts, weights)
        for at in range(num_prefilled, inputs[0].shape[1]):
            output, state = recurrence.step(tuple(tensor[:, at] for tensor in inputs), weights, state)
            outputs.append(output)
    return torch.stack(outputs, 1)


def by_formula(kind, segments, inputs, weights):
    """Unpack each segment's whole sequence, and compute that from nothing, in fp64 on the CPU."""
    qkv, rates, *weights = (tensor.cpu().double() for tensor in (*inputs, *weights))
    outputs = []
    for segment, span in with_spans(segments):
        tokens = [*range(segment.shared_length), *segment.prefix, *segment.trunk, *span]
        outputs.append(_one_sequence(kind, qkv[tokens], rates[tokens], *weights)[-segment.length :])
    return torch.cat(outputs)


def _one_sequence(kind, qkv, rates, conv_weight, a_log, dt_bias):
    by_channel = F.pad(qkv.flatten(1).T, (kind.conv_size - 1, 0))
    convolved = F.conv1d(by_channel, conv_weight.flatten(0, 1)[:, None], groups=len(by_channel)).T.view(qkv.shape)
    queries, keys, values = F.silu(convolved).split([kind.key_dim, kind.key_dim, kind.group_size * kind.value_dim], 2)
    queries, keys = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (queries, keys))
    values = values.unflatten(2, (kind.group_size, -1))
    betas = rates[..., : kind.group_size].sigmoid()
    decays = (-a_log.exp() * F.softplus(rates[..., kind.group_size :] + dt_bias)).exp()

    matrices = qkv.new_zeros(kind.num_key_heads, kind.group_size, kind.key_dim, kind.value_dim)
    outputs = []
    for query, key, value, beta, decay in zip(queries, keys, values, betas, decays, strict=True):
        matrices = decay[..., None, None] * matrices
        error = value - (key[:, None, :, None] * matrices).sum(2)
        matrices = matrices + key[:, None, :, None] * (beta[..., None] * error)[:, :, None]
        outputs.append((query[:, None, :, None] * matrices).sum(2).flatten(1))
    return torch.stack(outputs) / kind.key_dim**0.5


def assert_scan_equals_formula(kind, segments, inputs, weights, tolerance):
    """Compare the outputs and all gradients. The tolerance is a share of each tensor's largest entry."""
    results = []
    for function in (scan, by_formula):
        output = function(kind, segments, inputs, weights).cpu().double()
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        results.append((output, *torch.autograd.grad(output, (*inputs, *weights), direction)))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, tolerance)


def assert_decoding_equals_formula(kind, dtype, device, tolerance):
    """The prefill is shorter than the convolution."""
    segments = [Segment(9)] * 2
    inputs, weights = random_tensors(kind, segments, dtype, device)
    expected = by_formula(kind, segments, inputs, weights).unflatten(0, (2, -1))
    assert_near(decode(kind, inputs, weights, num_prefilled=2), expected[:, 2:], tolerance)


def assert_near(found, expected, tolerance):
    found, expected = (tensor.detach().cpu().double() for tensor in (found, expected))
    torch.testing.assert_close(found, expected, atol=tolerance * float(expected.abs().max()), rtol=0)
