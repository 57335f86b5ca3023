"""What a sequence caches at a fixed size: a recurrent layer's state, and the last tokens of a sliding window."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from megarlhf import UserError, build_actor
from megarlhf.models.kinds.cache_spec import CacheSize
from megarlhf.parallel.world import world
from megarlhf.rollout import sampling
from megarlhf.rollout.cache_budget import CacheCapacity, fit_cache
from megarlhf.rollout.decoder import BURST
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.kv_cache import KVCache
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.scheduler import Request, Scheduler, Sequence
from tests.support import oracle, specimens, turns

STATEFUL = ("qwen3_5_text", "gpt_oss", "mistral")  # recurrent and full; windows with sinks, and full; windows alone
each_model = pytest.mark.parametrize("name", STATEFUL)


@pytest.fixture(scope="module")
def actors(tmp_path_factory):
    root = tmp_path_factory.mktemp("states")
    chosen = (one for one in specimens.TEXT_SPECIMENS if one.model_type in STATEFUL)
    return {one.model_type: build_actor(one.save(root / one.model_type)) for one in chosen}


def generate(actor, params, capacity=None, max_num_seqs=9, responder=None):
    """Return a rollout whose log-probs are the trainer's, from a cache with the memory for some `capacity`."""
    size = actor.pretrained.architecture.cache_size(1, 99, 4)
    memory = 2**30 if capacity is None else capacity.bytes(size) + 8
    with patch.object(type(world()), "free_memory", lambda self: 2 * memory):
        engine = HybridEngine(actor, 1, 0.5, max_num_seqs, 30)
        rollout = engine.generate(turns.PROMPTS, params, responder=responder)
    trainers = actor.forward(rollout.groups, actor.head(1.0))
    torch.testing.assert_close(rollout.log_probs, trainers, atol=1e-4, rtol=0)
    return rollout


@each_model
def test_a_prompt_is_prefilled_once_even_if_its_responses_start_one_by_one(actors, name):
    params = SamplingParams(3, 8)
    together = generate(actors[name], params)
    one_by_one = generate(actors[name], params, max_num_seqs=1)
    assert one_by_one.groups == together.groups
    assert one_by_one.prefill_tokens == together.prefill_tokens == sum(len(prompt) - 1 for prompt in turns.PROMPTS)
    expected, _ = oracle.log_probs_and_entropy(oracle.load(actors[name].pretrained.folder), together.groups)
    torch.testing.assert_close(together.log_probs, expected.detach(), atol=1e-4, rtol=0)


@each_model
def test_episodes_are_the_same_in_a_cache_with_room_for_few(actors, name):
    params = replace(turns.SAMPLING, n=2, max_tokens=40)
    roomy = generate(actors[name], params, responder=turns.Echo(max_delay=0))
    tight = generate(actors[name], params, CacheCapacity(7, 3), responder=turns.Echo(max_delay=0))
    assert tight.groups == roomy.groups


@each_model
def test_a_state_that_a_burst_fed_past_a_stop_string_is_computed_again_and_past_a_stop_id_is_not(actors, name):
    by_id = replace(turns.SAMPLING, n=2, max_tokens=30)
    by_string = replace(by_id, stop_token_ids=(), stop=tuple(f"w{token}" for token in by_id.stop_token_ids))
    with patch.dict(BURST, cpu=4):
        rollouts = [generate(actors[name], params, responder=turns.Echo(max_delay=0)) for params in (by_id, by_string)]
    assert rollouts[0].groups == rollouts[1].groups
    assert rollouts[0].preemptions == 0 < rollouts[1].preemptions


@each_model
def test_a_token_that_top_p_samples_again_finds_the_state_as_it_was(actors, name):
    params = SamplingParams(2, 8, top_p=0.3)
    expected = generate(actors[name], params)
    with patch.dict(BURST, cpu=4), patch.object(sampling, "_top_p_rounds", lambda top_p: 1):
        rollout = generate(actors[name], params)
    assert rollout.groups == expected.groups and rollout.preemptions > 0


def test_a_window_bounds_its_layers_cache_unless_no_sequence_outgrows_it(actors):
    def tokens_by_layer(num_blocks, max_length):
        cache = KVCache(actors["gpt_oss"].model, CacheCapacity(num_blocks, 4), max_length)
        return [kv.shape[2] * kv.shape[3] for kv in cache.kv.values()]

    rings = (4 + 2) * specimens.WINDOW  # with the spare and the null slot
    assert tokens_by_layer(9, 36) == [rings, 160, rings] and tokens_by_layer(999, 3996) == [rings, 16_000, rings]
    assert tokens_by_layer(9, specimens.WINDOW) == [160, 160, 160]


def test_a_cache_without_room_for_one_state_is_refused(actors):
    with pytest.raises(UserError, match="The KV cache needs"):
        generate(actors["qwen3_5_text"], SamplingParams(2, 8), CacheCapacity(3, 0))


@pytest.mark.parametrize("seed", range(10))
def test_a_cache_stays_within_its_budget_and_leaves_little_of_it(seed):
    draw = random.Random(seed)
    for size in (CacheSize(draw.randint(1, 99), draw.randint(1, 9999)), CacheSize(0, 77), CacheSize(7, 0)):
        least = CacheCapacity(draw.randint(1, 9), 1)
        most = CacheCapacity(draw.randint(9, 999), draw.randint(1, 99))
        budget = draw.randint(least.bytes(size), most.bytes(size))
        fitted = fit_cache(size, budget, least, most)
        assert all(low <= found <= high for low, found, high in zip(least, fitted, most, strict=True))
        assert fitted.bytes(size) <= budget < CacheCapacity(*(count + 1 for count in fitted)).bytes(size)


@pytest.mark.parametrize("seed", range(20))
def test_every_running_sequence_has_its_own_state_whatever_is_preempted(seed):
    draw = random.Random(seed)
    requests = [Request(index, [0] * draw.randint(1, 40)) for index in range(6)]
    sequences = [Sequence(request, sample_index) for request in requests for sample_index in range(4)]
    scheduler = Scheduler(sequences, draw.randint(6, 30), 40, draw.randint(1, 7), 4, num_states=draw.randint(1, 6))
    contents = {}  # by slot: the request or the sequence whose state it holds
    while scheduler.num_unfinished:
        scheduler.extend_running()
        prefills = True
        while prefills:
            prefills, moves = scheduler.admit(30)
            assert moves.prompt_slots.keys() <= prefills.keys()
            contents |= {slot: request for request, slot in moves.prompt_slots.items()}
            contents |= {sequence.state_slot: sequence for preempted in prefills.values() for sequence in preempted}
            contents |= {target: contents[source] for source, target in moves.copies}
        assert scheduler.running
        for sequence in list(scheduler.running):
            assert contents[sequence.state_slot] is (sequence if sequence.tokens else sequence.request)
            contents[sequence.state_slot] = sequence
            if draw.random() < 0.15:  # even before its first token
                scheduler.preempt(sequence)
                continue
            sequence.tokens += [0] * 4
            if len(sequence.tokens) == 40 or draw.random() < 0.2:
                scheduler.free([sequence])
    assert all(sequence.tokens and sequence.state_slot is None for sequence in sequences)
