import random

import pytest
import torch

from megarlhf import Group, Layout, UserError
from megarlhf.data.branching import EncodedTurn, fit_turns
from megarlhf.engine.packing import Packer
from megarlhf.models.layers.flash_attention import VarlenAttention
from megarlhf.models.layers.segments import Segment
from megarlhf.models.layers.tiled_attention import TiledAttention
from tests.support.attention import FEATURES, SEGMENTS, assert_equals_formula, heads, kept_for_backward


def random_groups(draw, count, start=()):
    def tokens(most):
        return [draw.randrange(1000) for _ in range(draw.randint(1, most))]

    return [
        Group([*start, *tokens(20)][: draw.randint(1, 20)], [tokens(20) for _ in range(draw.randint(1, 6))])
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_every_response_token_is_predicted_once_from_its_own_context(seed):
    draw = random.Random(seed)
    groups = random_groups(draw, draw.randint(1, 12), start=range(draw.choice([0, 3, 9])))
    replicas, budget = draw.randint(1, 4), draw.randint(43, 200)
    packer = Packer(Layout(draw.randint(1, 4), draw.randint(1, 3)), replicas, budget)
    rows = [packer.micro_batches(groups, replica) for replica in range(replicas)]
    assert len({len(some) for some in rows}) == 1

    seen = []
    for row in (row for some in rows for row in some):
        assert 0 < len(row.tokens) <= budget and len(row.tokens) % packer.layout.tp == 0
        contexts = []
        for segment in row.segments:
            start, prefix = len(contexts), [row.tokens[at] for at in (*range(segment.shared_length), *segment.prefix)]
            contexts += [prefix + row.tokens[start : start + end + 1] for end in range(segment.length)]
        assert row.positions.tolist() == [len(context) - 1 for context in contexts]
        seen += zip(
            row.output_indices.tolist(),
            [contexts[at] for at in row.logit_indices.tolist()],
            row.targets.tolist(),
            strict=True,
        )
    expected = [(g.prompt + r[:at], r[at]) for g in groups for r in g.responses for at in range(len(r))]
    assert sorted(seen) == [(index, *pair) for index, pair in enumerate(expected)]


@pytest.mark.parametrize("seed", range(40))
def test_each_turn_of_a_branching_response_is_predicted_from_its_own_context(seed):
    """A turn's context is a random start of the last context and its turn, and then new tokens."""
    draw, prompt, turns = random.Random(seed), [1, 2, 3], []

    def tokens(least, most):
        return [draw.randrange(4) for _ in range(draw.randint(least, most))]  # few, so that some agree by chance

    for _ in range(draw.randint(1, 6)):
        before = turns[-1].context + turns[-1].tokens if turns else prompt
        kept = draw.choice([len(before), draw.randint(len(prompt), len(before))])
        turns.append(EncodedTurn(before[:kept] + tokens(0, 4), tokens(1, 5)))
    limit = draw.choice([1000, draw.randint(5, 30)])
    response, num_turns, truncated = fit_turns(turns, len(prompt), limit)
    assert len(response) <= limit

    (row,) = Packer(Layout(), 1, 1000).micro_batches([Group(prompt, [response]), Group([1, 2, 9], [[5]])], 0)
    contexts = []
    for segment in row.segments:
        seen = [row.tokens[at] for at in (*range(segment.shared_length), *segment.prefix, *segment.trunk)]
        contexts += [seen + row.tokens[len(contexts) : len(contexts) + end + 1] for end in range(segment.length)]
    assert row.positions.tolist() == [len(context) - 1 for context in contexts]
    found = sorted(zip([contexts[at] for at in row.logit_indices.tolist()], row.targets.tolist(), strict=True))
    in_order = [(turn.context + turn.tokens[:at], token) for turn in turns for at, token in enumerate(turn.tokens)]
    assert found == sorted([*in_order[: response.num_trained], ([1, 2, 9], 5)])
    assert truncated == (response.num_trained < len(in_order)) and (truncated or num_turns == len(turns))


def test_a_prompt_is_computed_once():
    (row,) = Packer(Layout(), 1, 99).micro_batches([Group([1, 5, 9], [[4, 2], [7, 8, 2]])], 0)
    assert (row.tokens, row.positions.tolist()) == ([1, 5, 9, 4, 7, 8], [0, 1, 2, 3, 3, 4])


def test_the_start_that_prompts_share_is_computed_once():
    (row,) = Packer(Layout(), 1, 99).micro_batches([Group([1, 5, 9], [[4, 2]]), Group([1, 5, 9, 6], [[7, 2]])], 0)
    assert (row.tokens, row.positions.tolist()) == ([1, 5, 9, 4, 9, 6, 7], [0, 1, 2, 3, 2, 3, 4])
    (call,) = VarlenAttention(row.segments, torch.device("cpu")).prefix_calls
    assert (call.query_index.tolist(), call.key_index.tolist()) == ([2, 3, 4, 5, 6], [0, 1])


def test_replicas_get_nearly_equal_work():
    groups, packer = random_groups(random.Random(0), 200), Packer(Layout(), 4, 500)
    loads = [sum(len(row.tokens) for row in packer.micro_batches(groups, replica)) for replica in range(4)]
    assert max(loads) < 1.02 * min(loads)


def test_a_system_prompt_takes_room_once_in_a_row():
    groups = [Group([*range(90), 100 + number], [[1, 2]]) for number in range(10)]
    assert [len(row.tokens) for row in Packer(Layout(), 1, 100).micro_batches(groups, 0)] == [100, 100]


def test_a_sequence_over_the_budget_is_refused():
    with pytest.raises(UserError, match="Group 1 has a sequence of 12 tokens"):
        Packer(Layout(), 1, 10).micro_batches([Group([1], [[2]]), Group([1] * 6, [[2] * 6])], 0)


@pytest.mark.parametrize("features", FEATURES, ids=str)
def test_tiled_attention_equals_the_formula_across_tiles(features):
    assert_equals_formula(TiledAttention, "cpu", torch.float64, 1e-10, **features)


def test_a_window_bounds_the_keys_that_a_tile_reads():
    tiles = TiledAttention([Segment(2000), Segment(500, range(2000))], torch.device("cpu"), window=10).tiles
    assert max(len(tile.gather(torch.arange(2500))) for tile in tiles) == 128 + 9


def test_tiled_attention_keeps_no_mask_and_no_copy_of_keys_for_backward():
    kept, inputs_and_output = kept_for_backward(TiledAttention, "cpu", torch.float32)
    assert kept <= inputs_and_output


def test_flash_attention_reads_a_prompts_keys_once_for_all_its_later_responses():
    segments = [Segment(3), Segment(2, range(3)), Segment(1, range(3)), Segment(4, range(3)), Segment(2)]
    calls = VarlenAttention(segments, torch.device("cpu"))
    assert calls.causal.cu_seqlens_q.tolist() == calls.causal.cu_seqlens_k.tolist() == [0, 5, 6, 10, 12]
    assert (calls.causal.max_seqlen_q, calls.causal.max_seqlen_k) == (5, 5)
    (call,) = calls.prefix_calls
    assert (call.query_index.tolist(), call.key_index.tolist()) == ([5, 6, 7, 8, 9], [0, 1, 2])
    assert (call.sequences.cu_seqlens_q.tolist(), call.sequences.cu_seqlens_k.tolist()) == ([0, 5], [0, 3])


@pytest.mark.parametrize("window", [None, 5])
def test_pytorchs_varlen_operator_accepts_our_call_forward_and_backward(window):
    """On the meta device: this checks arguments and shapes, and runs no kernel."""
    inputs = heads("meta", torch.bfloat16)
    mixed = VarlenAttention(SEGMENTS, torch.device("meta"), window)(0, *inputs)
    assert [grad.shape for grad in torch.autograd.grad(mixed.sum(), inputs)] == [tensor.shape for tensor in inputs]
