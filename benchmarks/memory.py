"""Memory on CPU ranks: a pass's beside the planner's estimate, and a rank's under each way to spread a run.

python benchmarks/memory.py
"""

import argparse
import ctypes
import json
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import harness
import torch

from megarlhf import Group, Layout
from megarlhf.config.load import load_config
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.engine.roles import Actor
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.world import world
from megarlhf.planning.activations import Workload, peak_activation_bytes
from megarlhf.planning.machine import Machine
from megarlhf.planning.plan import Plan
from megarlhf.run.inputs import read_inputs
from megarlhf.run.task_runner import TaskRunner

COMMON = {"hidden_size": 512, "num_hidden_layers": 8, "vocab_size": 8192, "moe_intermediate_size": 192}
MODELS = {  # in the proportions of Qwen2-7B, Qwen3-30B-A3B, DeepSeek-V3, Qwen3.5-27B, gpt-oss and Gemma 3 27B
    "qwen2": {"intermediate_size": 2688, "num_attention_heads": 8, "num_key_value_heads": 1},
    "qwen3_moe": {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128, "num_experts": 16},
    "deepseek_v3": {"intermediate_size": 1280, "num_attention_heads": 8, "num_key_value_heads": 8}
    | {"first_k_dense_replace": 1, "n_routed_experts": 32, "q_lora_rank": 112, "kv_lora_rank": 40},
    "qwen3_5_text": {"intermediate_size": 1728, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 160}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    "gpt_oss": {"intermediate_size": 512, "num_attention_heads": 12, "num_key_value_heads": 2, "num_local_experts": 16},
    "gemma3_text": {"intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 96}
    | {"sliding_window": 128},
}
RUNS = {  # ranks, overrides
    "One process": (1, ""),
    "Distributed optimizer, 4 ranks": (4, ""),
    "FSDP2, 4 ranks": (4, "actor.strategy=fsdp2 critic.strategy=fsdp2 ref.strategy=fsdp2"),
    "Actor on 2 ranks, critic and reference on one each": (4, "actor.ranks=0-1 critic.ranks=2 ref.ranks=3"),
}
MIB = 2**20


def activations(family: str, recompute: bool) -> str:
    """One update on a row of 2 prompts x (256 + 4 x 192) tokens, after one that made the optimizer's state."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": family} | COMMON | MODELS[family]))
        actor = Actor(
            Pretrained(folder, seed=0), Layout(), torch.float32, 2048, training=TrainedConfig(recompute=recompute)
        )
    draw = torch.Generator().manual_seed(0)
    groups = [Group(*(torch.randint(8192, size, generator=draw).tolist() for size in ([256], [4, 193]))) for _ in "ab"]
    with actor.training():
        for _ in range(2):
            with torch.profiler.profile(profile_memory=True) as profile:
                actor.optimizer_step(
                    groups, actor.head(1.0, entropy=True), lambda outputs, index: (outputs.sum(), {}), lr=0
                )
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    measured = max(accumulate(size for _, size in changes))
    estimate = peak_activation_bytes(
        actor.weight_map, Layout(), 0, Workload(2048, 2 * 4 * 193, 1, 4, "cpu", True, recompute)
    )
    return f"estimate {estimate / MIB:.0f} MiB, measured {measured / MIB:.0f} MiB ({estimate / measured:.2f})"


def resident(field: str) -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return harness.resident(field)


def one_rank(overrides: list[str]) -> None:
    """Two PPO steps on a few short sequences, so that the models' state is nearly all that there is."""
    sizes = "data.train_batch_size=4 data.max_response_length=4 rollout.n=1 trainer.total_steps=2"
    config = load_config(
        ["+experiment=tiny", f"model.path={harness.MODEL}", "model.random_weights=true", *sizes.split(), *overrides]
    )
    inputs, before = read_inputs(config), resident("RssAnon")
    runner = TaskRunner(config, inputs)
    for step in (1, 2):
        runner.step(step)
    maps = {name: model.weight_map("value" if name == "critic" else "policy") for name, model in inputs.models.items()}
    plan = Plan.of(config, maps, Machine(world().size, world().size, 2**40), 4)
    planned = sum(role.idle_bytes(0) for role in plan.roles.values() if world().rank in role.ranks)
    figures = world().all_gather(f"{(resident('RssAnon') - before) / MIB:.0f} ({planned / MIB:.0f})")
    if world().rank == 0:
        print(", ".join(figures))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--as-rank", nargs="*", help=argparse.SUPPRESS)
    if (overrides := parser.parse_args().as_rank) is not None:
        return one_rank(overrides)
    for family in MODELS:
        for recompute in (False, True):
            print(f"{family}{', recomputed' * recompute}: {activations(family, recompute)}", flush=True)
    print("MiB that each rank holds between steps (and the planner's):")
    for name, (ranks, settings) in RUNS.items():
        launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"
        output = subprocess.check_output(
            [sys.executable, *launcher, __file__, "--as-rank", *settings.split()], text=True
        )
        print(f"{name}: {output.strip()}", flush=True)


if __name__ == "__main__":
    main()
