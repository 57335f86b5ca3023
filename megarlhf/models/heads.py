"""The language-model head: log-probs and entropy over a sharded vocabulary, a chunk of tokens at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megarlhf.models.linear import project
from megarlhf.parallel.mesh import Mesh

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}  # the most that exist at once


@dataclass(frozen=True)
class Vocabulary:
    """The real tokens among a TP rank's rows of the head. There may be none."""

    mesh: Mesh
    start: int
    size: int
    total: int  # on all ranks

    def logits(self, hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
        """This rank's tempered logits, in fp32. Every log-prob in the library starts here."""
        logits = project(hidden, weight[: self.size]).float()
        return logits if temperature == 1 else logits.div_(temperature)

    def log_probs(self, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        """`[tokens, 2]`: each target's log-prob, and the entropy there (zero unless asked for)."""
        return _LogProbs.apply(hidden, weight, targets, self, temperature, entropy)

    def chunks(self, hidden: Tensor) -> Iterator[slice]:
        if self.size:
            step = max(CHUNK_LOGITS[hidden.device.type] // self.size, 1)
            yield from (slice(start, start + step) for start in range(0, len(hidden), step))


class _LogProbs(torch.autograd.Function):
    """Keeps a few numbers a token, and computes each chunk's logits again in backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, vocab: Vocabulary, temperature: float, entropy: bool
    ) -> Tensor:
        local = targets - vocab.start
        mine = ((local >= 0) & (local < vocab.size)).float()
        local = local.clamp(0, max(vocab.size - 1, 0))[:, None]
        # Of this rank's logits: the largest; the sum of exp(logit - largest); that sum weighted by (logit - largest).
        stats = torch.zeros(4, len(hidden), device=hidden.device)
        top, mass, weighted, chosen = stats
        top.fill_(torch.finfo(torch.float32).min)
        for rows in vocab.chunks(hidden):
            logits = vocab.logits(hidden[rows], weight, temperature)
            chosen[rows] = logits.gather(1, local[rows])[:, 0] * mine[rows]
            top[rows] = logits.amax(1)
            logits.sub_(top[rows, None])
            shares = logits.exp() if entropy else logits.exp_()
            mass[rows] = shares.sum(1)
            if entropy:
                weighted[rows] = shares.mul_(logits).sum(1)

        top, mass, weighted, chosen = vocab.mesh.gather_shards(stats).unbind(1)
        peak = top.amax(0)
        drop = top - peak
        total = (mass * drop.exp()).sum(0)
        entropies = total.log() - ((weighted + mass * drop) * drop.exp()).sum(0) / total
        ctx.save_for_backward(hidden, weight, local, mine, peak + total.log(), entropies)
        ctx.settings = vocab, temperature, entropy
        return torch.stack([chosen.sum(0) - peak - total.log(), entropies * entropy], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, weight, local, mine, log_total, entropies = ctx.saved_tensors
        vocab, temperature, entropy = ctx.settings
        by_log_prob, by_entropy = (grad / temperature).T[:, :, None]
        grad_hidden, grad_weight = torch.zeros_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows in vocab.chunks(hidden):
            log_probs = vocab.logits(hidden[rows], weight, temperature).sub_(log_total[rows, None])
            if entropy:  # the entropy's derivative by a logit is -p (log p + entropy)
                probs = log_probs.exp()
                by_logit = log_probs.add_(entropies[rows, None]).mul_(-by_entropy[rows]).sub_(by_log_prob[rows])
                by_logit.mul_(probs)
            else:
                by_logit = log_probs.exp_().mul_(-by_log_prob[rows])
            by_logit = by_logit.scatter_add_(1, local[rows], by_log_prob[rows] * mine[rows, None]).to(hidden.dtype)
            grad_hidden[rows] = by_logit @ weight[: vocab.size]
            if hidden.dtype == torch.float32:
                grad_weight[: vocab.size].addmm_(by_logit.T, hidden[rows])
            else:
                grad_weight[: vocab.size] += by_logit.T @ hidden[rows]
        return grad_hidden, grad_weight.to(weight.dtype), None, None, None, None
