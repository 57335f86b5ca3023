"""One GRPO step with KL in the loss, beside that of TRL 1.20. The method is in docs/performance.md."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from harness import GSM8K, MODEL, TRL_ON_CPU, gsm8k_rows, measure, our_steps, processor, trl_steps, use_peer  # isort: skip
from limits import generation_limit

from megarlhf import Group
from megarlhf.config.load import load_config
from megarlhf.config.schema import Config
from megarlhf.monitoring.speed import forward_flops, peak_flops
from megarlhf.run.inputs import read_inputs

KL_COEF = 0.04
WARM_UP_STEPS = 2  # the first has no reference pass, and what is compiled learns in the second which sizes vary


def ours(config: Config) -> dict[str, Any]:
    from megarlhf.run.task_runner import TaskRunner

    inputs = read_inputs(config)
    inputs.models["actor"].eos_ids = frozenset()  # both sides write all their tokens
    runner = TaskRunner(config, inputs)
    result = our_steps(runner, WARM_UP_STEPS)
    tokens, actor = config.data.max_response_length, runner.trained_roles["actor"]
    assert all(step["response_length/mean"] == tokens and step["actor/kl_loss"] for step in result["steps"])
    groups = [Group(example.prompt.ids, [[0] * tokens] * config.rollout.n) for example in inputs.train]
    passes = 4 * forward_flops(actor.weight_map, groups) / peak_flops(actor.dtype)  # the reference's, and the update's
    return result | {"limit": sum(generation_limit(actor.weight_map, groups, actor.dtype)) + passes}


def trl(config: Config, micro_batch: int, precision: str) -> dict[str, Any]:
    """`precision` is `fp32`, `autocast` (bf16 products of fp32 weights), or `bf16` (with no fp32 weights at all)."""
    use_peer("trl")
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    prompts = [example.prompt.content for example in read_inputs(config).train]
    batch, tokens = len(prompts) * config.rollout.n, config.data.max_response_length
    settings = GRPOConfig(
        output_dir=config.trainer.output_dir,
        model_init_kwargs={"dtype": "bfloat16" if precision == "bf16" else "float32"},
        max_steps=config.trainer.total_steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch // micro_batch,
        num_generations=config.rollout.n,
        max_completion_length=tokens,
        generation_kwargs={"min_new_tokens": tokens},
        learning_rate=config.actor.optim.lr,
        beta=KL_COEF,
        **TRL_ON_CPU | {"bf16": precision != "fp32"},
    )

    def score(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert list(map(len, completion_ids)) == [tokens] * batch
        return [len(messages[0]["content"]) / 100 for messages in completions]

    data = Dataset.from_dict({"prompt": prompts})
    return trl_steps(partial(GRPOTrainer, MODEL, score, settings, data), WARM_UP_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="more settings for our side")
    parser.add_argument("--data", default=GSM8K, help="GSM8K")
    for name, size in {"prompts": 4, "responses": 4, "tokens": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument(
        "--trl", nargs="*", default=["8:bf16", "16:bf16", "8:autocast", "8:fp32"], help="micro-batch:precision"
    )
    arguments = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        data, reward = Path(folder, "prompts.jsonl"), Path(folder, "reward.py")
        data.write_text("".join(json.dumps(row) + "\n" for row in gsm8k_rows(arguments.data, arguments.prompts)))
        # The scores must differ. Under equal ones the actor would not move, and we would skip the reference's pass.
        reward.write_text("def score(solution_str, **rest):\n    return len(solution_str) / 100\n")
        settings = [f"model.path={MODEL}", "model.dtype=bfloat16", f"data.train_files={data}"]
        settings += [f"reward.function={reward}:score", f"trainer.output_dir={folder}", "algorithm.adv_estimator=grpo"]
        settings += ["algorithm.kl_ctrl.kl_coef=0", f"actor.kl_loss_coef={KL_COEF}", "actor.optim.lr=1e-5"]
        settings += [f"data.train_batch_size={arguments.prompts}", f"rollout.n={arguments.responses}"]
        settings += [f"data.max_response_length={arguments.tokens}"]
        config = load_config(
            [*settings, f"trainer.total_steps={WARM_UP_STEPS + arguments.steps}", *arguments.overrides]
        )
        our = measure("megarlhf", ours, config)
        print(f"  By phase: {our.phases}\n  Limit: {our.limit:.1f} s")
        peers = (setting.split(":") for setting in arguments.trl)
        seconds = [measure(f"TRL, {size} at a time, {how}", trl, config, int(size), how).mean for size, how in peers]
        if seconds:
            print(f"Ours runs at {min(seconds) / our.mean:.2f} x TRL's best speed")


if __name__ == "__main__":
    main()
