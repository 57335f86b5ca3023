"""All that one rank of a large job does on the host in a step, with no model and no other rank.

python benchmarks/host_work.py --data gsm8k/train.jsonl --ranks 512 actor.parallel.tp=2

The step is the product's own, from dealing out the prompts to the lines for the log. Decoding, the model's passes,
the losses and the optimizer are left out. The process group is PyTorch's fake one, in which every other rank has sent
what this one has.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from harness import GSM8K, MODEL, gsm8k_rows, measured  # isort: skip
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoTokenizer, LlamaConfig

from megarlhf.commands.console import imports_hidden_from_gc
from megarlhf.config.load import load_config
from megarlhf.engine import base_role
from megarlhf.engine.optim.optimizer import Optimizer
from megarlhf.models.layers.flash_attention import VarlenAttention
from megarlhf.models.layers.lm_head import Vocabulary
from megarlhf.models.transformer import Transformer
from megarlhf.parallel import world
from megarlhf.rollout import engine
from megarlhf.rollout.reshard import Resharder
from megarlhf.run.inputs import read_inputs
from megarlhf.run.rollout_records import best_and_worst_records
from megarlhf.run.task_runner import TaskRunner
from megarlhf.tasks.parts.critic import ValueLoss
from megarlhf.tasks.parts.ppo_loss import PPOLoss
from megarlhf.tasks.share import Share


def write_inputs(folder: Path, rows: list[dict[str, Any]]) -> list[int]:
    """Write a model that is next to nothing but has a real vocabulary, and the prompts. Return some text's tokens."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 8, "num_hidden_layers": 16}
    LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=2**16).save_pretrained(folder)
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tokenizer.backend_tokenizer.encode("\n".join(row["answer"] for row in rows)).ids


def leave_out_the_model(text: list[int]) -> None:
    """Replace what a GPU would compute."""
    draw = random.Random(0)

    def decode(hybrid: Any, model: Any, sequences: list[Any], longest: int, sampling: Any, *_: Any, **__: Any) -> Any:
        for sequence in sequences:
            start = draw.randrange(len(text) - sampling.max_tokens)
            sequence.tokens = text[start : start + sampling.max_tokens]
            sequence.log_probs = [-1.0] * sampling.max_tokens
        return engine._Counts()

    def forward_backward(model: Any, micro_batches: list[Any], forward_step: Callable[..., Any], _: bool) -> list[Any]:
        metrics = []
        for micro_batch in micro_batches:
            VarlenAttention(micro_batch.segments, torch.device("cpu"))  # the host plans its calls
            hidden, loss_func = forward_step(micro_batch, 0)
            metrics.append(loss_func(hidden)[2])
        return metrics

    engine.HybridEngine._run_to_completion = decode
    Resharder.resharded = lambda resharder: nullcontext(resharder.model)
    base_role.forward_backward = forward_backward
    for objective in (PPOLoss, ValueLoss):
        objective.for_mini_batch = lambda *_: lambda outputs, index: (outputs[:1].sum(), {})
    Share.own_indices = lambda share, indices: indices
    Optimizer.reduce_gradients = lambda optimizer: 1.0
    Optimizer.step = lambda *_: None
    Transformer.forward = lambda model, logit_indices, **_: torch.zeros(len(logit_indices), 1)
    Transformer.scalar_head_output = lambda model, hidden: hidden
    Vocabulary.log_probs = lambda vocabulary, hidden, *_: hidden.expand(-1, 2) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="the layout, or another algorithm than PPO with a critic")
    parser.add_argument("--data", default=GSM8K, help="GSM8K")
    for name, size in {"ranks": 512, "prompts": 1024, "responses": 16, "tokens": 8000}.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with imports_hidden_from_gc():  # as in `megarlhf train`
        import_module("megarlhf.run.loop")
    with tempfile.TemporaryDirectory() as folder:
        leave_out_the_model(write_inputs(Path(folder), gsm8k_rows(arguments.data, arguments.prompts)))
        settings = [f"model.path={folder}", "model.random_weights=true", f"data.train_files={folder}/prompts.jsonl"]
        settings += [f"data.train_batch_size={arguments.prompts}", f"rollout.n={arguments.responses}"]
        settings += [f"data.max_response_length={arguments.tokens}", "trainer.total_steps=2", "reward.workers=0"]
        of_algorithm = [override for override in arguments.overrides if "parallel" not in override]
        inputs = read_inputs(load_config([*settings, *of_algorithm]))  # as a job of one rank

        config = load_config([*settings, *arguments.overrides])
        dist.destroy_process_group()
        world._join.cache_clear()
        rank = arguments.ranks - config.actor.parallel.tp  # it is on the last stage, and reports its outputs
        dist.init_process_group("fake", rank=rank, world_size=arguments.ranks, store=FakeStore())
        runner = TaskRunner(config, inputs)
        runner.step(1)  # to warm up; it has no reference pass either
        with measured(f"A step of {arguments.prompts * arguments.responses * arguments.tokens:,} tokens"):
            batch = runner.step(2)
            list(best_and_worst_records(batch.examples, batch.scores))
    print({tag.removeprefix("timing_s/"): round(x, 2) for tag, x in batch.metrics.items() if "timing_s/" in tag})


if __name__ == "__main__":
    main()
