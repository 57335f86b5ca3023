"""What Transformers' routers do, one unpacked sequence at a time; and checks that CPU and GPU tests share."""

from dataclasses import replace

import torch

from megarlhf import Layout
from megarlhf.config.sections.roles import ActorConfig, ActorMoEConfig
from megarlhf.engine.roles import Actor
from megarlhf.models.kernels import kernels, using_kernels
from megarlhf.models.layers.local_experts import LocalExperts
from megarlhf.models.pretrained import Pretrained
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import SamplingParams
from tests.support import oracle

GROUPS = [replace(group, prompt=[1, 20, 21, *group.prompt]) for group in oracle.GROUPS]  # with a start to share


def routed(model, groups):
    """For each layer with experts: the logits and the chosen experts of every sequence's tokens but its last."""
    routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    seen = {router: [] for router in routers}
    hooks = [
        router.register_forward_hook(lambda router, _, outputs: seen[router].append(outputs)) for router in routers
    ]
    for prompt, response in oracle.sequences(groups):
        model(torch.tensor([prompt + response[:-1]]))
    for hook in hooks:
        hook.remove()
    return {router: [torch.cat([one[at] for one in calls]) for at in (0, 2)] for router, calls in seen.items()}


def balanced_by_transformers(path):
    """The metrics and the weights that `scale.balance` should end with."""
    model, losses, loads = oracle.load(path), [], []
    for router, (logits, chosen) in routed(model, GROUPS).items():
        biased, experts = hasattr(router, "e_score_correction_bias"), logits.shape[1]
        scores = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True) if biased else logits.softmax(1)
        load = chosen.flatten().bincount(minlength=experts).double()
        losses.append(experts * (load / load.sum() * scores.mean(0)).sum())
        loads.append(load / load.mean())
        if biased:
            router.e_score_correction_bias += 0.01 * (load.mean() - load).sign()
    loss, loads = torch.stack(losses).mean(), torch.stack(loads)
    (0.5 * loss).backward()
    metrics = {
        "aux_loss": loss,
        "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9),
        "expert_load/max": loads.max(),
        "expert_load/std": loads.std(1, correction=0).mean(),
        "expert_load/idle": (loads == 0).double().mean(),
    }
    return {name: value.item() for name, value in metrics.items()}, oracle.as_stored(model.state_dict())


def sampled_with_routes(path, dtype, replay=True, n=6):
    """With so little room that samples wait, and prompts are prefilled in several rows."""
    actor = Actor(
        Pretrained(path), Layout(), dtype, 60, training=ActorConfig(moe=ActorMoEConfig(replay_routing=replay))
    )
    prompts = [group.prompt for group in GROUPS] + [[9]]
    return actor, HybridEngine(actor, 1, 0.1, 7, 30).generate(prompts, SamplingParams(n, 20), record_routes=True)


def gap_to_sampler(path, replay):
    """The largest difference in bf16 between the sampler's log-prob of a token and the trainer's."""
    actor, rollout = sampled_with_routes(path, torch.bfloat16, replay, n=16)
    return float((actor.forward(rollout.groups, actor.head(1.0)) - rollout.log_probs).abs().max())


def check_grouped_products(device):
    """Outputs and gradients, with idle experts first, last and between."""
    torch.manual_seed(0)
    experts, counts = (
        LocalExperts(6, 32, 24).to(device, torch.bfloat16),
        torch.tensor([0, 5, 0, 19, 1, 0], device=device),
    )
    rows, weights = torch.randn(25, 32).to(device, torch.bfloat16), torch.rand(25).to(device)
    inputs, results = [rows.requires_grad_(), weights.requires_grad_(), *experts.parameters()], []
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    for grouped in (False, True):
        with using_kernels(replace(kernels(), grouped_experts=grouped)), torch.profiler.profile() as profile:
            outputs = experts(rows, weights, counts)
        assert any("grouped_mm" in event.name for event in profile.events()) == grouped
        results.append([outputs, *torch.autograd.grad(outputs.float().sin().sum(), inputs)])
    torch.testing.assert_close(*results, atol=0.05, rtol=0.05)


def check_replay_of_cut_responses(path):
    """In fp32, the trainer's log-probs under the sampler's routes are the sampler's, up to a response's last token."""
    actor, rollout = sampled_with_routes(path, torch.float32)
    assert 5 < sum(rollout.truncated) < len(rollout.truncated)
    torch.testing.assert_close(actor.forward(rollout.groups, actor.head(1.0)), rollout.log_probs, atol=1e-5, rtol=0)
