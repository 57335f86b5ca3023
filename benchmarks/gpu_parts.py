"""What `gpu.py` measures: our PPO step, our decoding, and the same step in plain Transformers."""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from limits import generation_limit, step_limit
from plain_ppo import PlainPPO
from random_inputs import input_overrides, write_model, write_prompts

from megarlhf import Group, Layout
from megarlhf.config.load import load_config
from megarlhf.engine.roles import Actor
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.world import world
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.run.inputs import read_inputs
from megarlhf.run.task_runner import TaskRunner
from megarlhf.weights.weight_map import WeightMap

Write = Callable[..., None]  # takes figures by name

_LIMIT_OVER_MEAN = 3  # of a response's tokens


@dataclass(frozen=True)
class Shape:
    """A Qwen2 model's sizes, under their names in its config."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool
    tokenizer_size: int  # the ids that stand for tokens: fewer than `vocab_size`, and no multiple of 8


SHAPES = {
    "Qwen2.5-0.5B": Shape(24, 896, 4864, 14, 2, 151936, True, 151665),
    "Qwen2-7B": Shape(28, 3584, 18944, 28, 4, 152064, False, 151646),
    "small": Shape(2, 64, 128, 4, 2, 512, False, 501),
}


@dataclass(frozen=True)
class Workload:
    folder: Path
    prompts: list[list[int]]
    shape: Shape  # of the whole model; the folder's may have fewer layers
    arguments: argparse.Namespace

    @property
    def token_limit(self) -> int:
        return _LIMIT_OVER_MEAN * self.arguments.tokens

    def groups(self) -> list[Group]:
        """Return the batch with every response at the mean length, for the arithmetic of limits."""
        return [Group(prompt, [[0] * self.arguments.tokens] * self.arguments.responses) for prompt in self.prompts]


def run(model: str, part: str, arguments: argparse.Namespace, write: Write) -> None:
    """Write a model and its prompts, and measure one part on them."""
    shape = SHAPES[model]
    layers = arguments.layers or layers_that_fit(shape, arguments.max_tokens)
    device = torch.cuda.get_device_name() if world().device.type == "cuda" else "CPU"
    write(device=device, torch=torch.__version__, layers=layers, all_layers=shape.num_hidden_layers)
    # A random model draws all tokens about equally often, so with this many that end a response, lengths are geometric.
    ends = list(range(0, shape.tokenizer_size, arguments.tokens))
    config = vars(shape) | {"model_type": "qwen2", "rope_theta": 1e6, "num_hidden_layers": layers, "eos_token_id": ends}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder, config, shape.tokenizer_size)
        prompts = write_prompts(folder, [arguments.prompt_tokens] * arguments.prompts)
        measure = {"step": our_step, "decode": our_decoding, "peer": peer_step}[part]
        measure(Workload(folder, prompts, shape, arguments), write)


def layers_that_fit(shape: Shape, max_tokens: int) -> int:
    """Return an estimate, from 18 bytes a trained weight and 2 a reference's, activations, and the head's work."""
    if world().device.type != "cuda":
        return 1
    hidden, ffn = shape.hidden_size, shape.intermediate_size
    layer = hidden * (3 * ffn + 2 * hidden + 2 * hidden * shape.num_key_value_heads // shape.num_attention_heads)
    fixed = shape.vocab_size * hidden * (20 * (2 - shape.tie_word_embeddings) + 18 + 10) + 5e9
    room = world().total_memory() - fixed
    return max(min(int(room // (38 * layer + max_tokens * (6 * ffn + 16 * hidden))), shape.num_hidden_layers), 1)


def our_step(work: Workload, write: Write) -> None:
    """Take three PPO steps. The last counts: the first compiles, and the second is the reference's first."""
    arguments = work.arguments
    sizes = {
        "data.train_batch_size": len(work.prompts),
        "data.max_prompt_length": arguments.prompt_tokens,
        "data.max_response_length": work.token_limit,
        "rollout.n": arguments.responses,
        "actor.ppo_max_token_len_per_gpu": arguments.max_tokens,
        "trainer.total_steps": 3,
    }
    config = load_config([*input_overrides(work.folder), *(f"{key}={value}" for key, value in sizes.items())])
    inputs = read_inputs(config)
    assert [example.prompt.ids for example in inputs.train] == work.prompts
    runner = TaskRunner(config, inputs)
    for step in (1, 2, 3):
        metrics = runner.step(step).metrics
        write(
            step=step,
            tokens_per_second=metrics["perf/total_num_tokens"] / metrics["timing_s/step"],
            update_mfu=metrics["perf/mfu/actor"],
            peak_gib=metrics["perf/max_memory_allocated_gb"],
            mean_response_tokens=metrics["response_length/mean"],
            share_cut=metrics["response_length/clip_ratio"],
            **{tag: seconds for tag, seconds in metrics.items() if tag.startswith("timing_s/")},
        )
    maps = [role.weight_map for role in runner.trained_roles.values()]
    if maps[0].architecture.num_layers < work.shape.num_hidden_layers:
        write(extrapolated_tokens_per_second=_extrapolate(maps, work, metrics, runner.trained_roles["actor"].dtype))


def _extrapolate(maps: list[WeightMap], work: Workload, metrics: dict[str, Any], dtype: torch.dtype) -> float:
    """Return the step's tokens a second at all layers, if each phase keeps its share of its limit."""
    whole = [
        WeightMap(
            replace(one.architecture, layers=one.architecture.layers[:1] * work.shape.num_hidden_layers),
            one.scalar_head,
        )
        for one in maps
    ]
    times = metrics["timing_s/gen"], metrics["timing_s/step"] - metrics["timing_s/gen"]
    limits = step_limit(*whole, work.groups(), dtype), step_limit(*maps, work.groups(), dtype)
    seconds = sum(taken * large / small for taken, large, small in zip(times, *limits, strict=True))
    return metrics["perf/total_num_tokens"] / seconds


def our_decoding(work: Workload, write: Write) -> None:
    """Generate with the actor alone: with uneven lengths, and then with equal ones, for which the limit is known."""
    arguments, source = work.arguments, Pretrained(work.folder, seed=0)
    actor = Actor(source, Layout(), world().dtype("auto"), arguments.max_tokens)
    engine = HybridEngine(actor, 1, 0.6, len(work.prompts) * arguments.responses, arguments.max_tokens)

    def generate(limit: int) -> tuple[float, list[int]]:
        start = time.perf_counter()
        groups = engine.generate(work.prompts, SamplingParams(arguments.responses, limit)).groups
        return time.perf_counter() - start, [len(response) for group in groups for response in group.responses]

    generate(work.token_limit)  # compiles
    seconds, lengths = generate(work.token_limit)
    write(uneven_tokens_per_second=sum(lengths) / seconds, shortest=min(lengths), longest=max(lengths))

    source.eos_ids = frozenset()
    (seconds, lengths), (prefill_seconds, _) = generate(arguments.tokens), generate(1)
    decoding, limit = seconds - prefill_seconds, generation_limit(actor.weight_map, work.groups(), actor.dtype)[1]
    write(even_tokens_per_second=sum(lengths) / decoding, share_of_limit=limit / decoding)


def peer_step(work: Workload, write: Write) -> None:
    """Take a PPO step in plain Transformers, in the largest micro-batches that fit."""
    ids = torch.tensor(work.prompts, device=world().device).repeat_interleave(work.arguments.responses, 0)
    for micro_batch in (32, 16, 8, 4, 2, 1):
        try:
            ppo = PlainPPO(work.folder, world().device, world().dtype("auto"), micro_batch)
            for _ in range(2):  # at the longest; the second has the optimizers' state beside it
                ppo.update(ids[:micro_batch], ids.new_ones(len(ids[:micro_batch]), work.token_limit))
            ppo.generate(ids, 2)
            start = time.perf_counter()
            response_tokens = ppo.update(ids, ppo.generate(ids, work.token_limit))
            world().synchronize()
            seconds = time.perf_counter() - start
        except torch.OutOfMemoryError:
            ppo = None
        else:
            tokens_per_second = (ids.numel() + response_tokens) / seconds
            return write(micro_batch=micro_batch, seconds=seconds, tokens_per_second=tokens_per_second)
    raise MemoryError("Transformers does not fit. Lower --layers.")
