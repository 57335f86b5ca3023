"""Partial rollouts beside whole ones, on responses whose longest has ten times the median's tokens.

python benchmarks/partial_rollouts.py                # measured here. The method is in docs/performance.md
python benchmarks/partial_rollouts.py --plan +experiment=qwen7b data.max_response_length=8192   # an estimate
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from harness import measure  # isort: skip
import numpy as np
from random_inputs import input_overrides, write_model, write_prompts

from megarlhf.config.load import load_config
from megarlhf.planning import speed
from megarlhf.planning.machine import GIB, Machine
from megarlhf.planning.plan import Plan
from megarlhf.planning.report import open_models
from megarlhf.run.inputs import read_inputs

TAIL = 10  # the length limit, over the median length
MODEL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def train(settings: list[str], num_warm_up: int) -> dict[str, Any]:
    from megarlhf.run.task_runner import TaskRunner

    config = load_config(settings)
    runner = TaskRunner(config, read_inputs(config))
    batches = [runner.step(step) for step in range(1, config.trainer.total_steps + 1)][num_warm_up:]
    return {
        "seconds": [batch.metrics["timing_s/step"] for batch in batches],
        "decoding_steps": sum(batch.metrics["perf/decoding_steps"] for batch in batches),
        "lengths": [length for batch in batches for length in batch.ragged.lengths.tolist()],
    }


def measure_here(arguments: argparse.Namespace) -> None:
    """A random model ends a response with the same chance at every token, which gives geometric lengths."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vocab_size = round(arguments.median / math.log(2))
        config = {"model_type": "llama", "vocab_size": vocab_size, "eos_token_id": 0, "initializer_range": 0.002}
        write_model(folder, config | MODEL, vocab_size)
        write_prompts(folder, [arguments.median // 4] * 1000)
        settings = [*input_overrides(folder), f"data.max_response_length={TAIL * arguments.median}", "rollout.n=4"]
        settings += ["algorithm.adv_estimator=grpo", "data.train_batch_size=32", *arguments.overrides]
        steps_per_update = 3  # about; both sides then train on equally many tokens
        whole = measure("Whole", train, [*settings, f"trainer.total_steps={1 + arguments.steps}"], 1)
        settings += [f"rollout.tokens_per_step={arguments.median}"]
        settings += [f"trainer.total_steps={steps_per_update * (2 + arguments.steps)}"]
        partial = measure("Partial", train, settings, 2 * steps_per_update)
    print(f"Lengths: median {median(whole.lengths):.0f}, longest {max(whole.lengths)}")
    rates = [[sum(run.lengths) / run.decoding_steps, sum(run.lengths) / sum(run.seconds)] for run in (whole, partial)]
    for unit, without, with_limit in zip(("decoding step", "second"), *rates, strict=True):
        print(f"Tokens trained in a {unit}: {without:.1f} and {with_limit:.1f}, {with_limit / without:.2f} x")


def estimated_tokens_per_second(plan: Plan, tokens_per_step: int, num_steps: int = 60) -> float:
    """Play a DP rank's steps out on log-normal lengths, at the planner's guesses of each phase's time."""
    rollout, config = plan.rollout, plan.config
    assert rollout
    longest, n = config.data.max_response_length, config.rollout.n
    draw = np.random.default_rng(0)

    def new_lengths(num_groups: int) -> np.ndarray:
        return draw.lognormal(math.log(longest / TAIL), 0.75, (num_groups, n)).clip(1, longest).astype(int)

    lengths = new_lengths(rollout.num_seqs // n)
    done = np.zeros_like(lengths)
    seconds = tokens = 0.0
    for _ in range(num_steps):
        left = lengths - done
        prompt_tokens = len(lengths) * plan.lengths.prompt
        seconds += speed.start_seconds(rollout, prompt_tokens + done[left > 0].sum())
        for at in range(0, min(tokens_per_step, left.max()), 16):
            seconds += 16 * speed.decoding_seconds(rollout, (left > at).sum(), done[left > at].mean() + at)
        done = np.minimum(done + tokens_per_step, lengths)
        is_whole = (done == lengths).all(1)
        if is_whole.any():
            trained = plan.lengths._replace(response=round(lengths[is_whole].mean()))
            seconds += speed.training_seconds(plan) * is_whole.mean() * trained.group_tokens / plan.lengths.group_tokens
            tokens += lengths[is_whole].sum()
        lengths[is_whole], done[is_whole] = new_lengths(is_whole.sum()), 0
    return tokens / seconds


def estimate(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.overrides, needs_data=False)
    plan = Plan.of(config, open_models(config), Machine(arguments.gpus, 8, 80 * GIB), 2)
    longest = config.data.max_response_length
    whole = estimated_tokens_per_second(plan, longest)
    gains = {
        limit: round(estimated_tokens_per_second(plan, limit) / whole, 2) for limit in (longest // 8, longest // 4)
    }
    print(f"An estimate of the speed-up, by rollout.tokens_per_step: {json.dumps(gains)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--median", type=int, default=100, help="of the lengths, and rollout.tokens_per_step")
    parser.add_argument("--steps", type=int, default=6, help="of whole rollouts, after one to warm up")
    parser.add_argument("--plan", action="store_true", help="estimate for H100s, by the planner")
    parser.add_argument("--gpus", type=int, default=8)
    arguments = parser.parse_args()
    (estimate if arguments.plan else measure_here)(arguments)


if __name__ == "__main__":
    main()
