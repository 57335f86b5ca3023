"""A PPO step with a critic in plain Transformers, as a careful user would write it. `gpu.py` has it as its peer."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM


class PlainPPO:
    """Mixed precision with fused AdamW. It skips the same passes that we do."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype, micro_batch: int) -> None:
        config, self._micro_batch = AutoConfig.from_pretrained(folder), micro_batch
        self._autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        with device:
            self._actor, self._critic = AutoModelForCausalLM.from_config(config), AutoModel.from_config(config)
            self._frozen = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
            self._critic.score = nn.Linear(config.hidden_size, 1)
        self._ends = torch.tensor(config.eos_token_id, device=device)
        self._optimizers = {m: torch.optim.AdamW(m.parameters(), 1e-6, fused=True) for m in (self._actor, self._critic)}

    @torch.no_grad()
    def generate(self, prompts: Tensor, limit: int) -> Tensor:
        """Return the responses to equally long prompts. The reference generates, in place of a bf16 actor."""
        settings = {"max_new_tokens": limit, "do_sample": True, "top_k": 0, "pad_token_id": 0}
        whole = self._frozen.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
        return whole[:, prompts.shape[1] :]

    def update(self, prompts: Tensor, responses: Tensor) -> int:
        """Score the responses and update both models. Return the number of response tokens.

        Micro-batches take responses of similar lengths, and are padded only to their own longest.
        """
        is_end = torch.isin(responses, self._ends)
        mask = is_end.cumsum(1) - is_end.long() == 0
        lengths, total = mask.sum(1), int(mask.sum())
        parts = []
        for rows in lengths.argsort().split(self._micro_batch):
            longest = int(lengths[rows].max())
            parts.append((torch.cat([prompts[rows], responses[rows, :longest]], 1), mask[rows, :longest]))
        with torch.no_grad():
            refs = [self._log_probs(self._frozen, ids, own.shape[1]) for ids, own in parts]
        advantages = []

        def value_loss(number: int) -> Tensor:
            ids, own = parts[number]
            hidden = self._critic(ids[:, :-1], use_cache=False).last_hidden_state[:, -own.shape[1] :]
            values = self._critic.score(hidden)[..., 0].float()
            returns = (own.sum(1, keepdim=True) % 2).float()  # a made-up score; with gamma = lambda = 1, all returns
            advantages.append(returns - values.detach())
            return ((values - returns).square() * own).sum() / 2 / total

        def policy_loss(number: int) -> Tensor:
            ids, own = parts[number]
            log_probs = self._log_probs(self._actor, ids, own.shape[1])
            advantage = advantages[number] - 0.005 * (log_probs.detach() - refs[number])
            return -(advantage * (log_probs - log_probs.detach()).exp() * own).sum() / total

        self._update(self._critic, value_loss, len(parts))
        self._update(self._actor, policy_loss, len(parts))
        return total

    def _update(self, model: nn.Module, loss: Callable[[int], Tensor], count: int) -> None:
        for number in range(count):
            with self._autocast:
                value = loss(number)
            value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self._optimizers[model].step()
        self._optimizers[model].zero_grad()

    @staticmethod
    def _log_probs(model: nn.Module, ids: Tensor, tokens: int) -> Tensor:
        logits = model(ids[:, :-1], logits_to_keep=tokens, use_cache=False).logits.float()
        return logits.gather(2, ids[:, -tokens:, None])[..., 0] - logits.logsumexp(2)
