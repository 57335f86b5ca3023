"""One rank's routed experts, as two grouped products or one expert after another."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megarlhf.models.kernels import uses_grouped_experts
from megarlhf.models.layers.activations import GatedActivation, activate, swiglu
from megarlhf.models.layers.linear import project_with_grad
from megarlhf.models.layers.lora import Adapters, Factors

_GROUPED_ALIGNMENT = 8  # a grouped product's rows start at multiples of 16 bytes


class _StackedLinear(NamedTuple):
    """One linear layer of every expert: `[experts, outputs, inputs]`, any biases, and any LoRA adapters."""

    weights: Tensor
    biases: Tensor | None
    adapters: Factors | None

    def unbind(self) -> list["_StackedLinear"]:
        """Return each expert's own layer, whose tensors lack the first dimension."""
        biases = [None] * len(self.weights) if self.biases is None else self.biases.unbind()
        adapters: list[Factors | None] = [None] * len(self.weights)
        if self.adapters:
            all_a, all_b, scale = self.adapters
            adapters = [Factors(a, b, scale) for a, b in zip(all_a, all_b, strict=True)]
        return list(map(_StackedLinear, self.weights, biases, adapters))


class LocalExperts(nn.Module):
    """This rank's experts. Their weights are stacked, expert by expert, in the rows of two matrices."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        activation: GatedActivation = swiglu,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.num_experts = num_experts
        self._activation = activation
        self.gate_up = nn.Parameter(torch.empty(num_experts * 2 * ffn_hidden_size, hidden_size))
        self.down = nn.Parameter(torch.empty(num_experts * hidden_size, ffn_hidden_size))
        self.gate_up_bias = nn.Parameter(torch.empty(len(self.gate_up))) if bias else None
        self.down_bias = nn.Parameter(torch.empty(len(self.down))) if bias else None
        self.gate_up_lora: Adapters | None = None  # `Transformer` attaches these two
        self.down_lora: Adapters | None = None

    def forward(self, states: Tensor, routing_weights: Tensor, tokens_per_expert: Tensor) -> Tensor:
        """Return the weighted outputs for `states`, `[assignments, hidden]`, which are sorted by expert.

        The outputs of any beyond the sum of `tokens_per_expert` are undefined. The routing weights are applied with the
        activation, where the states are narrowest, so that backward need not keep the experts' outputs.
        """
        gate_up = self._stacked(self.gate_up, self.gate_up_bias, self.gate_up_lora)
        down = self._stacked(self.down, self.down_bias, self.down_lora)
        _, hidden_size, ffn_hidden_size = down.weights.shape
        if len(states) and uses_grouped_experts(states.dtype, hidden_size, ffn_hidden_size):
            return self._run_grouped(states, routing_weights, tokens_per_expert, gate_up, down)
        return self._run_in_loop(states, routing_weights, tokens_per_expert, gate_up, down)

    def _stacked(self, weight: Tensor, bias: Tensor | None, adapters: Adapters | None) -> _StackedLinear:
        return _StackedLinear(
            weight.unflatten(0, (self.num_experts, -1)),
            None if bias is None else bias.view(self.num_experts, -1),
            adapters.factors() if adapters else None,
        )

    def _run_grouped(
        self,
        states: Tensor,
        routing_weights: Tensor,
        tokens_per_expert: Tensor,
        gate_up: _StackedLinear,
        down: _StackedLinear,
    ) -> Tensor:
        """Run all experts in two grouped products, with two more for each that has adapters."""
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32)

        def multiply(inputs: Tensor, weights: Tensor) -> Tensor:
            if torch.is_grad_enabled() and weights.requires_grad:
                weights = _ZeroGradientIfIdle.apply(weights, tokens_per_expert)
            return F.grouped_mm(inputs, weights.mT, offs=ends)

        def project(inputs: Tensor, linear: _StackedLinear, bias_factors: Tensor | float) -> Tensor:
            outputs = multiply(inputs, linear.weights)
            if linear.biases is not None:  # by a product, whose backward sums in fp32, where an index's would not
                rows = torch.arange(len(inputs), device=inputs.device)[:, None]
                is_own_expert = (rows < ends) & (rows >= ends - tokens_per_expert)
                outputs = torch.addmm(outputs, (is_own_expert * bias_factors).to(outputs.dtype), linear.biases)
            if not linear.adapters:
                return outputs
            a, b, scale = linear.adapters
            if padding := -a.shape[1] % _GROUPED_ALIGNMENT:
                a = F.pad(a, (0, 0, 0, padding))
                b = F.pad(b, (0, padding))
            return outputs.add(multiply(multiply(inputs, a), b), alpha=scale)

        activated = activate(self._activation, project(states, gate_up, 1.0), routing_weights)
        return project(activated, down, routing_weights[:, None])

    def _run_in_loop(
        self,
        states: Tensor,
        routing_weights: Tensor,
        tokens_per_expert: Tensor,
        gate_up: _StackedLinear,
        down: _StackedLinear,
    ) -> Tensor:
        """Run the experts one after another. This waits for the device, to learn their numbers of tokens."""
        sizes = tokens_per_expert.tolist()
        num_assigned = sum(sizes)
        *states_by_expert, unassigned = states.split([*sizes, len(states) - num_assigned])
        weights_by_expert = routing_weights[:num_assigned].split(sizes)
        outputs = []
        for inputs, weights, own_gate_up, own_down in zip(
            states_by_expert, weights_by_expert, gate_up.unbind(), down.unbind(), strict=True
        ):
            if len(inputs) or torch.is_grad_enabled():  # an idle expert still needs its gradient of zero
                activated = activate(self._activation, _project_one(inputs, own_gate_up), weights)
                outputs.append(_project_one(activated, own_down, weights))
        return torch.cat([*outputs, unassigned])


def _project_one(inputs: Tensor, linear: _StackedLinear, bias_factors: Tensor | None = None) -> Tensor:
    """Run one linear layer of one expert. Inputs that are weighted already need their bias weighted alike."""
    outputs = project_with_grad(inputs, linear.weights)
    if linear.biases is not None:
        biases = linear.biases if bias_factors is None else torch.outer(bias_factors.to(outputs.dtype), linear.biases)
        outputs = outputs + biases
    if not linear.adapters:
        return outputs
    a, b, scale = linear.adapters
    return torch.addmm(outputs, inputs @ a.T, b.T, alpha=scale)


class _ZeroGradientIfIdle(torch.autograd.Function):
    """Passes the experts' weights through, and zeroes an idle expert's gradient. On Blackwell it would be undefined."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, tokens_per_expert: Tensor) -> Tensor:
        ctx.save_for_backward(tokens_per_expert)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (tokens_per_expert,) = ctx.saved_tensors
        return grad.masked_fill_((tokens_per_expert == 0)[:, None, None], 0), None
