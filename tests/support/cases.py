"""What the ranks run in the multi-process tests. Each case returns plain results for the test to judge."""

import json
import math
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import pyarrow
import torch

from megarlhf import build_actor, build_reward_model
from megarlhf.config.sections.optim import OptimConfig
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.engine.roles import Actor, Critic
from megarlhf.models.export import export
from megarlhf.models.kernels import kernels, using_kernels
from megarlhf.models.layers import lm_head
from megarlhf.models.pretrained import Pretrained, open_with_tokenizer
from megarlhf.models.transformer import local_shard
from megarlhf.parallel.world import world
from megarlhf.rollout.decoder import BURST
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.reshard import Resharder
from megarlhf.rollout.scheduler import BLOCK_SIZE
from megarlhf.run.datasets import DataFiles, describe_findings
from megarlhf.run.loop import train
from megarlhf.weights.shard_slice import as_slices
from tests.support.settings import config_of

TEMPERATURE = 0.7
LR, CLIP, DECAY = 1e-2, 0.5, 0.1


def objective(first, second, index):
    """A loss that weighs every output differently."""
    return (first * (index + 1.0).sin() + 0.3 * second).sum() / 50


def slices(model, tensors=None):
    """`(tensor, where, values)` for each piece that this rank holds, and the largest value in its padding."""
    tensors = {name: tensor.detach().float().cpu().clone() for name, tensor in (tensors or model.weights).items()}
    found = []
    for piece in model.shard_slices:
        if piece.parameter in tensors:
            view = piece.view(tensors[piece.parameter])
            found.append((piece.tensor, as_slices(piece.box), view.clone()))
            view.zero_()
    return found, max(float(tensor.abs().max()) for tensor in tensors.values() if tensor.numel())


def gradients(role):
    found = {name: getattr(tensor, "main_grad", tensor.grad) for name, tensor in role.model.tensors.items()}
    return {name: local_shard(gradient) for name, gradient in found.items() if gradient is not None}


def learn(path, layout, groups, steps=3, max_tokens=40, dtype=torch.float32, recompute=False, offload=False):
    """A forward pass and some updates, with the first update's gradients."""
    settings = TrainedConfig(optim=OptimConfig(weight_decay=DECAY, eps=1e-4), grad_clip=0, recompute=recompute)
    kind = Critic if path.name.endswith("reward") else Actor
    role = kind(Pretrained(path), layout, dtype, max_tokens, offload, settings)
    head = role.head() if kind is Critic else role.head(TEMPERATURE, entropy=True)
    chunk, lm_head.CHUNK_LOGITS = lm_head.CHUNK_LOGITS, {"cpu": 300, "cuda": 300}  # so that a row has several chunks
    result = {"outputs": role.forward(groups, head), "updates": []}

    def loss(outputs, index):
        value = objective(outputs[:, 0], outputs[:, -1], index)
        return value, {"loss": value}

    for step in range(steps):
        with role.training():
            result["updates"].append(role.optimizer_step(groups, head, loss, LR))
            if step == 0 and (role.mesh.dp_cp_group.size() == 1 or layout.fsdp):
                result["gradients"] = slices(role.model, gradients(role))
        role.optimizer._grad_clip = CLIP
    lm_head.CHUNK_LOGITS = chunk
    held = [*map(local_shard, role.model.parameters()), *role.optimizer.state(), *gradients(role).values()]
    result["resident_bytes"] = sum(tensor.untyped_storage().nbytes() for tensor in held)
    with role.weight_offload.on_device():
        result["weights"] = slices(role.model)
    return result


def as_on_a_gpu(function, *arguments):
    """With those of the GPU's ways that a CPU can follow: overlapped sums, and bursts through the graphs' buffers."""
    with using_kernels(replace(kernels(), overlap_grad_reduce=True, cuda_graphs=True)), patch.dict(BURST, cpu=3):
        return function(*arguments)


def round_trip(path, layout, folder, file_bytes):
    model = (build_reward_model if path.name.endswith("reward") else build_actor)(path, layout, dtype="float32").model
    export(model, folder, file_bytes)


def public_log_probs(path, layout, groups):
    return build_actor(path, layout, dtype="float32").log_probs(groups)


def public_scores(path, layout, groups):
    return build_reward_model(path, layout, dtype="float32").scores(groups)


def reshard(path, layout, tp, bucket_bytes, ep=1):
    """Also what arrived, and the most that the buffers held, counted by PyTorch's profiler and not by us."""
    actor = build_actor(path, layout, dtype="float32")
    resharder = Resharder(actor, tp, bucket_bytes, ep)
    with resharder.resharded() as model:
        held = {weight.data_ptr() for weight in actor.model.weights.values()}
        result = {"after": slices(model), "shared": [w.data_ptr() in held for w in model.weights.values()]}
        with profiled() as profile:
            resharder.transfer.run(model.weights)
    arrivals = [event.input_shapes[0] for event in profile.events() if event.name == "gloo:recv"]
    return result | {
        "arrived": 4 * sum(map(math.prod, arrivals)),
        "unbuffered": any(len(shape) > 1 for shape in arrivals),
        "buffers": peak_bytes(profile),
        "before": slices(actor.model),
        "received": resharder.received_bytes,
        "full": resharder.full_gather_bytes,
        "kept": list(resharder.model.parameters()),
    }


def profiled():
    activities = [torch.profiler.ProfilerActivity.CPU]
    return torch.profiler.profile(activities=activities, record_shapes=True, profile_memory=True)


def peak_bytes(profile):
    """The most that the tensors made within a profile held at once."""
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())), initial=0))


def block_bytes(model):
    """The size of one block of a model's KV cache, if no sequence outgrows a window."""
    return (
        BLOCK_SIZE * model.pretrained.architecture.cache_size(model.mesh.layout.tp, 1, model.dtype.itemsize).per_token
    )


def generate(path, layout, tp, prompts, samplings, dtype="float32", ep=1):
    actor = build_actor(path, layout, dtype=dtype)
    engine = HybridEngine(actor, tp, gpu_memory_utilization=0.1, max_num_seqs=5, max_num_batched_tokens=30, ep=ep)
    rollouts = [engine.generate(prompts, sampling) for sampling in samplings]
    return [
        (rollout, torch.cat(actor.log_probs(rollout.groups, temperature=sampling.temperature or 1.0)))
        for rollout, sampling in zip(rollouts, samplings, strict=True)
    ]


def ppo_settings(zoo, folder):
    return [
        *(f"model.path={zoo / 'llama'}", "model.dtype=float32", f"reward.function={zoo / 'reward.py'}:score"),
        *(f"data.train_files={zoo / 'train.jsonl'}", f"data.val_files={zoo / 'val.jsonl'}"),
        *("data.train_batch_size=10", "data.max_prompt_length=30", "data.max_response_length=10", "rollout.n=3"),
        *("actor.optim.lr=1e-3", "actor.ppo_max_token_len_per_gpu=96", "rollout.temperature=0.9"),
        *(f"trainer.output_dir={folder}", "trainer.total_steps=3", "trainer.save_rollouts=true"),
    ]


def distill_settings(zoo, folder):
    """With no reward. The teacher is of another family, and its embedding has 53 rows where the student's has 64."""
    online = [setting for setting in ppo_settings(zoo, folder) if not setting.startswith("reward.")]
    return [*online, "task=distill", f"teacher.path={zoo / 'qwen3_moe'}", "actor.optim.eps=1e-6"]


def dapo_settings(zoo, folder):
    """GRPO with dynamic sampling, for as many steps as two epochs of 13 rows last."""
    return [
        *ppo_settings(zoo, folder),
        *(f"reward.function={Path(__file__).with_name('sparse_reward.py')}:score", "reward.workers=0"),
        *("algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=acc", "data.gen_batch_size=3"),
        *("algorithm.adv_estimator=grpo", "algorithm.kl_ctrl.kl_coef=0", "data.train_batch_size=4"),
        *("trainer.total_steps=null", "trainer.total_epochs=2", "actor.optim.lr_decay_style=linear"),
        "actor.optim.eps=1e-6",
    ]


def task_settings(task, zoo, folder):
    """For a task on logged rankings. A micro-batch is so small that some groups are spread over several."""
    return [
        *(f"task={task}", f"model.path={zoo / 'llama'}", "model.dtype=float32"),
        *(f"data.train_files={zoo / 'rankings_train.jsonl'}", f"data.val_files={zoo / 'rankings_test.jsonl'}"),
        *("data.train_batch_size=6", "data.max_prompt_length=30", "data.max_response_length=10"),
        *("actor.optim.lr=1e-3", "actor.optim.eps=1e-6", "actor.ppo_max_token_len_per_gpu=40"),
        *(f"trainer.output_dir={folder}", "trainer.total_steps=3", "trainer.save_rollouts=true"),
        *[f"data.cache_dir={folder}-cache"] * (task in ("dpo", "offline_ppo")),
    ]


def read_shares(overrides):
    """A table's examples; how many texts this rank tokenised for it; and the bytes of it that are the rank's own."""
    config = config_of(overrides)
    codec, calls = open_with_tokenizer(config).codec, []
    encode, codec.tokenizer.encode = codec.tokenizer.encode, lambda *a, **k: calls.append(1) or encode(*a, **k)
    before = pyarrow.total_allocated_bytes()
    with DataFiles(config) as files:
        (split,) = files.read(codec, None)
    own = pyarrow.total_allocated_bytes() - before
    return list(split.table), describe_findings(split, config), len(calls), own


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_run(folder):
    """The metrics, and each step's rollouts."""
    rollouts = sorted(folder.glob("rollouts/*"), key=lambda file: int(file.stem[5:]))
    return read_lines(folder / "metrics.jsonl"), [read_lines(file) for file in rollouts]


def run(overrides):
    folder = train(config_of(overrides))
    world().barrier()
    result = read_run(folder)
    world().barrier()
    return result


def one_step(overrides):
    """Start or resume a run whose stop file is already there."""
    folder = Path(config_of(overrides).trainer.output_dir)
    folder.mkdir(exist_ok=True)
    (folder / "STOP").touch()
    return run(overrides)
