"""Generation on one rank: sampling, the scheduler, and the engine beside Transformers."""

import math
import random
from dataclasses import replace
from itertools import product

import pytest
import torch

from megarlhf import UserError, build_actor
from megarlhf.parallel.world import world
from megarlhf.rollout.decoder import BURST
from megarlhf.rollout.distribution import deal_sequences, start_sequences
from megarlhf.rollout.drafts import new_drafts
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import SamplingParams, gumbel, noise_keys, sample_tokens
from megarlhf.rollout.scheduler import Request, Scheduler, Sequence, blocks_for
from tests.support import oracle
from tests.support.cases import block_bytes
from tests.support.models import VOCAB, edit_model

PROMPTS = [group.prompt for group in oracle.GROUPS] + [list(range(8, 25))]  # the last prefills exactly one block
DRAWS = 40_000


@pytest.fixture(scope="module")
def actor(zoo):
    return build_actor(zoo / "llama")


def engine(actor, gpu_memory_utilization=0.1, max_num_seqs=1024, max_num_batched_tokens=1000):
    return HybridEngine(actor, 1, gpu_memory_utilization, max_num_seqs, max_num_batched_tokens)


def keys(count):
    return noise_keys(torch.tensor([(1, 1, index // 8, index % 8, 0) for index in range(count)]))


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, [0.4, 0.1, 0.3, 0.2]),
        ({"top_k": 2}, [4 / 7, 0, 3 / 7, 0]),
        ({"top_k": 999}, [0.4, 0.1, 0.3, 0.2]),
        ({"top_p": 0.75}, [4 / 9, 0, 3 / 9, 2 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [4 / 7, 0, 3 / 7, 0]),  # top-p sees what top-k has left, as in Transformers
        ({"top_p": 0.01}, [1, 0, 0, 0]),
        ({"temperature": 0.0}, [1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_restricted_distribution_and_log_probs_the_whole(actor, limits, expected):
    probs = torch.tensor([0.4, 0.1, 0.3, 0.2])
    vocabulary = replace(actor.model.vocabulary, size=4, total=4)
    arguments = probs.log().repeat(DRAWS, 1) + 3, keys(DRAWS), vocabulary, SamplingParams(1, 1, **limits)
    tokens, log_probs, accepted = sample_tokens(*arguments)
    torch.testing.assert_close(sample_tokens(*arguments, exact_top_p=False), (tokens, log_probs, accepted))
    shares = (tokens.bincount(minlength=4) / DRAWS).tolist()
    assert shares == pytest.approx(expected, abs=0.01)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]
    torch.testing.assert_close(log_probs, probs.log()[tokens])


def test_the_noise_is_gumbel_and_independent_along_both_axes():
    noise = gumbel(keys(1000), torch.arange(1000)).double()
    uniform = (-(-noise).exp()).exp()
    assert (uniform.flatten().sort().values - torch.linspace(0, 1, 10**6)).abs().max() < 0.002
    assert abs(noise.var() - math.pi**2 / 6) < 0.02
    for table in (uniform, uniform.T):
        assert abs(((table[1:] - 0.5) * (table[:-1] - 0.5)).mean() * 12) < 0.005


def test_every_counter_changes_the_key():
    assert len(noise_keys(torch.cartesian_prod(*[torch.arange(6)] * 5)).unique()) == 6**5


@pytest.mark.parametrize("name", ["llama", "llama_bias", "qwen2", "qwen3"])
def test_the_samplers_log_probs_are_those_of_transformers(zoo, name):
    rollout = engine(build_actor(zoo / name)).generate(PROMPTS, SamplingParams(3, 20, temperature=0.5, top_k=5))
    expected, _ = oracle.log_probs_and_entropy(
        oracle.load(zoo / name), rollout.groups, 0.5, oracle.vocab_of(zoo / name)
    )
    torch.testing.assert_close(rollout.log_probs, expected, atol=1e-4, rtol=0)
    assert max(len(response) for group in rollout.groups for response in group.responses) == 20  # past one block


def test_greedy_decoding_takes_the_likeliest_token(actor, zoo):
    model = oracle.load(zoo / "llama")
    for prompt, response in oracle.sequences(engine(actor).generate(PROMPTS, SamplingParams(1, 12, 0.0)).groups):
        assert oracle.log_softmax(model, prompt, response).argmax(1).tolist() == response


def test_a_response_ends_at_any_eos_or_is_cut_as_sampled(actor):
    rollout = engine(actor).generate(PROMPTS, SamplingParams(40, 8))
    responses = [response for _, response in oracle.sequences(rollout.groups)]
    assert not any({2, 7} & set(response[:-1]) for response in responses)
    assert {response[-1] for response in responses if len(response) < 8} == {2, 7}
    assert rollout.truncated == [response[-1] not in (2, 7) for response in responses] and any(rollout.truncated)
    assert len({response[0] for response in responses[:40]}) > 2  # the top-k of generation_config.json is not used


def test_a_spare_embedding_row_is_never_sampled(zoo, tmp_path):
    def enlarge(weights):  # one of the two has by far the top logit
        weights["lm_head.weight"][60:62] = torch.tensor([[50.0], [-50.0]])

    actor = build_actor(edit_model(zoo / "llama_bias", tmp_path / "model", enlarge))
    rollout = engine(actor).generate(PROMPTS, SamplingParams(8, 8))
    assert max(max(response) for _, response in oracle.sequences(rollout.groups)) < VOCAB
    expected, _ = oracle.log_probs_and_entropy(oracle.load(zoo / "llama_bias"), rollout.groups)
    torch.testing.assert_close(torch.cat(actor.log_probs(rollout.groups)), expected, atol=1e-5, rtol=0)


def test_samples_differ_by_number_seed_and_step(actor):
    variants = [SamplingParams(8, 6), SamplingParams(8, 6, seed=1), SamplingParams(8, 6, step=1)]
    responses = [r for sampling in variants for r in engine(actor).generate(PROMPTS[:1], sampling).groups[0].responses]
    assert len(set(map(tuple, responses))) > 20


def test_each_prompt_and_the_prefix_that_they_share_are_prefilled_once(actor, zoo):
    prompts = [[1, *range(30, 50), 10 + index, *prompt] for index, prompt in enumerate(PROMPTS)]
    counting = engine(actor)
    fed = []  # the number of tokens in each forward pass
    counting.resharder.model.register_forward_pre_hook(
        lambda module, args, kwargs: fed.append(len(args[0] if args else kwargs["tokens"])), with_kwargs=True
    )
    rollout = counting.generate(prompts, SamplingParams(5, 20))
    assert sum(fed) == 21 + sum(map(len, PROMPTS)) + len(rollout.log_probs) and not rollout.preemptions
    expected, _ = oracle.log_probs_and_entropy(oracle.load(zoo / "llama"), rollout.groups)
    torch.testing.assert_close(rollout.log_probs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("burst", [1, 16])
def test_in_a_small_cache_sequences_are_preempted_and_nothing_changes(zoo, monkeypatch, burst):
    actor = build_actor(zoo / "llama")
    sampling = SamplingParams(3, 60)
    actor.model.pretrained.eos_ids = {2}
    expected = engine(actor).generate([*PROMPTS, [9]], sampling)
    monkeypatch.setitem(BURST, "cpu", burst)
    small = engine(actor, 9.5 * block_bytes(actor.model) / world().free_memory(), max_num_batched_tokens=8)
    rollout = small.generate([*PROMPTS, [9]], sampling)
    assert rollout.groups == expected.groups and rollout.preemptions > 0
    torch.testing.assert_close(rollout.log_probs, expected.log_probs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("num_prompts", "n", "dp_size"), [(1, 8, 4), (3, 4, 2), (50, 3, 7), (2, 1, 3)])
def test_dp_ranks_get_equally_many_sequences(num_prompts, n, dp_size):
    prompts = [[0] * (1 + 7 * index % 30) for index in range(num_prompts)]
    drafts = new_drafts(num_prompts, SamplingParams(n, 1))
    by_rank = [start_sequences(ids, prompts, drafts) for ids in deal_sequences(prompts, drafts, n, dp_size)]
    sequences = [sequence for rank_sequences in by_rank for sequence in rank_sequences]
    assert sorted(sequence.id for sequence in sequences) == list(product(range(num_prompts), range(n)))
    assert max(map(len, by_rank)) - min(map(len, by_rank)) <= 1
    assert len({sequence.request for sequence in sequences}) < num_prompts + dp_size


def test_a_cache_too_small_for_one_response_names_the_setting(actor):
    with pytest.raises(UserError, match=r"rollout\.gpu_memory_utilization"):
        engine(actor, gpu_memory_utilization=1e-12).generate(PROMPTS, SamplingParams(1, 4))


@pytest.mark.parametrize("seed", range(20))
def test_the_scheduler_never_gives_out_a_block_twice_and_refills_the_batch(seed):
    rng = random.Random(seed)
    max_tokens = 70
    requests = [Request(index, [0] * rng.randint(1, 60)) for index in range(12)]
    sequences = [Sequence(request, sample_index) for request in requests for sample_index in range(3)]
    num_blocks = rng.randint(9, 40)
    burst = rng.choice([1, 16])
    scheduler = Scheduler(sequences, num_blocks, max_tokens, rng.randint(2, 9), burst)
    last_writer = {}  # by block
    refilled = False  # whether a sequence has joined others that were running
    while scheduler.num_unfinished:
        scheduler.extend_running()
        running_before = len(scheduler.running)
        while prefill := scheduler.admit(50).prefills:
            for request, preempted in prefill.items():
                for owner in (request, *preempted):
                    last_writer |= dict.fromkeys(owner.blocks, owner)
        assert scheduler.running
        refilled = refilled or 0 < running_before < len(scheduler.running)
        for sequence in scheduler.running:  # all that it reads was last written for it, and it has room to write
            request = sequence.request
            assert len(request.blocks) == blocks_for(len(request.prompt) - 1)
            assert all(last_writer[block] is request for block in request.blocks)
            assert all(last_writer[block] is sequence for block in sequence.blocks[: blocks_for(len(sequence.tokens))])
            sequence.tokens += [0] * min(burst, max_tokens - len(sequence.tokens))
            assert len(sequence.blocks) == blocks_for(len(sequence.tokens)) and max(sequence.blocks) < num_blocks
            last_writer |= dict.fromkeys(sequence.blocks, sequence)
        finished = [seq for seq in scheduler.running if len(seq.tokens) == max_tokens or rng.random() < 0.01 * burst]
        scheduler.free(finished)
    assert all(sequence.tokens for sequence in sequences) and (refilled or num_blocks < 14)
