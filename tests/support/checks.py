"""Judgements that the CPU and the GPU tests share."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support import cases, oracle


@cache
def learned_by_transformers(path, groups, steps=3):
    """`cases.learn`, with Transformers and PyTorch's AdamW."""
    groups, scalar = oracle.GROUPS[:groups] if isinstance(groups, int) else groups, path.name.endswith("reward")
    model = oracle.load(path, AutoModelForSequenceClassification) if scalar else oracle.load(path)
    parameters = dict(model.named_parameters())
    decays = [{"params": [p], "weight_decay": cases.DECAY * (p.dim() > 1)} for p in parameters.values()]
    optimizer, result = torch.optim.AdamW(decays, lr=cases.LR, eps=1e-4), {"updates": []}
    for step in range(steps):
        if scalar:
            first = second = oracle.values(model, groups)
        else:
            first, second = oracle.log_probs_and_entropy(model, groups, cases.TEMPERATURE, oracle.vocab_of(path))
        loss = cases.objective(first, second, torch.arange(len(first)))
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            result |= {
                "outputs": first.detach(),
                "gradients": oracle.as_stored({k: p.grad for k, p in parameters.items()}),
            }
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), cases.CLIP if step else 1e9)
        result["updates"].append({"loss": loss.item(), "grad_norm": norm.item()})
        optimizer.step()
    return result | {
        "weights": oracle.as_stored(parameters | {k: b for k, b in model.named_buffers() if k.endswith("bias")})
    }


def assert_slices_match(by_rank, expected, atol):
    """The ranks' slices equal the tensors, cover all of them, agree where they overlap, and their padding is zero."""
    seen = {key: torch.full_like(tensor, torch.nan) for key, tensor in expected.items()}
    for found, padding in by_rank:
        assert padding == 0
        for key, where, values in found:
            part = seen[key][where]
            assert part.isnan().all() or torch.equal(part, values), f"copies of {key} differ"
            part.copy_(values)
    torch.testing.assert_close(seen, expected, atol=atol, rtol=0)


def assert_learned_alike(by_rank, expected):
    for result in by_rank:
        torch.testing.assert_close(result["outputs"], expected["outputs"], atol=2e-5, rtol=0)
        updates = [{key: update[key] for key in ("loss", "grad_norm")} for update in result["updates"]]
        assert updates == [pytest.approx(update, rel=1e-4, abs=1e-6) for update in expected["updates"]]
    if "gradients" in by_rank[0]:
        assert_slices_match([result["gradients"] for result in by_rank], expected["gradients"], atol=5e-6)
    assert_slices_match([result["weights"] for result in by_rank], expected["weights"], atol=1e-4)


def assert_same_run(run, expected, scored_by_a_model=False):
    """The same tokens, and all the same metrics but those of speed, traffic and rounding."""
    (metrics, rollouts), (expected_metrics, expected_rollouts) = run, expected
    if scored_by_a_model:  # its scores are rounded like any other output
        near = [
            [line | {"score": pytest.approx(line["score"], abs=1e-5)} for line in step] for step in expected_rollouts
        ]
    assert rollouts == (near if scored_by_a_model else expected_rollouts)
    assert [line.keys() for line in metrics] == [line.keys() for line in expected_metrics]
    for line, expected_line in zip(metrics, expected_metrics, strict=True):
        for tag, value in line.items():
            if tag.startswith("training/rollout_probs_diff"):
                assert value < 1e-5
            elif not tag.startswith(("timing_s/", "perf/", "reshard/")):
                assert value == pytest.approx(expected_line[tag], rel=1e-4, abs=1e-6), (line["step"], tag)


def assert_identical_folders(folder, expected):
    """Bit for bit: the model, the rollouts, and all metrics but those of speed."""

    def results(folder):
        metrics, rollouts = cases.read_run(folder)
        lines = [{tag: x for tag, x in line.items() if not tag.startswith(("timing_s/", "perf/"))} for line in metrics]
        return lines, rollouts

    assert results(folder) == results(expected)
    trained, expected_weights = oracle.stored_tensors(folder / "model"), oracle.stored_tensors(expected / "model")
    torch.testing.assert_close(trained, expected_weights, atol=0, rtol=0)


def assert_learned_roughly_alike(result, expected):
    """For bf16, which keeps two or three digits."""
    torch.testing.assert_close(result["outputs"], expected["outputs"], atol=0.15, rtol=0)
    assert result["updates"][0]["grad_norm"] == pytest.approx(expected["updates"][0]["grad_norm"], rel=0.03)
    assert [u["loss"] for u in result["updates"]] == pytest.approx([u["loss"] for u in expected["updates"]], abs=0.05)
