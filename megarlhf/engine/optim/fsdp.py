"""The `fsdp2` strategy: PyTorch's `fully_shard` over the same model, and AdamW on each rank's shards."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.engine.optim.optimizer import Optimizer, ParamShard
from megarlhf.models.layers.local_experts import LocalExperts
from megarlhf.models.transformer import Transformer, local_shard
from megarlhf.parallel.world import world


def load_sharded(model: Transformer, trainable: bool, offload: bool, frozen: Mapping[str, Tensor]) -> None:
    """Shard a model that has no weights yet, and read this rank's shards from disk. No rank ever holds more.

    The shards of trained parameters are their master weights, in fp32. `frozen` has those that another role has loaded.
    """
    router_biases = {name for name, spec in model.param_specs.items() if spec.is_router_bias}  # are not sharded
    on_meta = {
        name: torch.empty(
            shape, dtype=torch.float32 if model.is_trained(name, trainable) else model.dtype, device="meta"
        )
        for name, shape in model.shapes.items()
        if name not in router_biases
    }
    model.set_parameters(on_meta, trainable)
    _apply_fully_shard(model, offload)

    model.to_empty(device="cpu" if offload else world().device)
    model.set_parameters({name: frozen.get(name, model.allocate_parameter(name)) for name in router_biases})
    _adopt_shards(model, frozen)
    new = {name: weight for name, weight in model.weights.items() if name not in frozen}
    with torch.no_grad():
        for weight in new.values():
            weight.zero_()  # for the padding, which is not read
    model.read_pretrained_weights(new)


def _adopt_shards(model: Transformer, shards: Mapping[str, Tensor]) -> None:
    """Make FSDP use another model's shards as its own.

    FSDP gathers from a flat, padded view of each shard's storage, and has no public way to set that.
    """
    names = {id(tensor): name for name, tensor in model.tensors.items()}
    for unit in model.modules():
        group = unit._get_fsdp_state()._fsdp_param_group if isinstance(unit, FSDPModule) else None
        for param in group.fsdp_params if group else ():
            shard = shards.get(names[id(param.sharded_param)])
            if shard is not None:
                cast(DTensor, param.sharded_param)._local_tensor = shard
                param._sharded_param_data = shard.as_strided(param._sharded_param_data.shape, (1,), 0)


def drop_gathered(model: Transformer) -> None:
    """Free the weights that FSDP still holds unsharded, after a pass with no backward. Backward would have done it."""
    if isinstance(model, FSDPModule):
        model.reshard()


def _apply_fully_shard(model: Transformer, offload: bool) -> None:
    """Make an FSDP unit of each layer's experts under EP, of each layer, and of the rest of the model."""
    mesh = model.mesh
    units: list[tuple[nn.Module, dist.ProcessGroup]] = []  # inner ones first, each with the ranks that share it
    if mesh.layout.ep > 1:
        units += [(module, mesh.expert_dp_group) for module in model.modules() if isinstance(module, LocalExperts)]
    units += [(layer, mesh.dp_cp_group) for layer in model.blocks[0].layers]
    units.append((model, mesh.dp_cp_group))

    precision = MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
    offload_policy = CPUOffloadPolicy(pin_memory=world().device.type == "cuda") if offload else OffloadPolicy()
    for module, group in units:
        unit = fully_shard(
            module,
            mesh=_device_mesh(group),
            # The head runs after the model's forward, and needs the weights of the outermost unit.
            reshard_after_forward=module is not model,
            mp_policy=precision,
            offload_policy=offload_policy,
        )
        unit.set_gradient_divide_factor(1.0)  # our losses already divide by global counts
        unit.set_force_sum_reduction_for_comms(True)


@cache
def _device_mesh(group: dist.ProcessGroup) -> DeviceMesh:
    return DeviceMesh.from_group(group, world().device.type)


class FSDPOptimizer(Optimizer):
    """AdamW on FSDP's shards (ZeRO-3).

    FSDP reduces each micro-batch's gradients as backward goes, so no rank holds those of a whole model.
    """

    def __init__(self, model: Transformer, training: TrainedConfig) -> None:
        super().__init__(model, training.grad_clip)
        self._settings = training.optim
        self._num_updates = 0
        self._num_users = 0  # of `on_device`, which may nest
        weights = model.weights
        self._moments = {  # `exp_avg` and `exp_avg_sq`, for each trained parameter of which this rank has anything
            name: [weights[name].new_zeros(weights[name].numel()) for _ in range(2)]
            for name in model.param_specs
            if model.is_trained(name) and weights[name].numel()
        }

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """FSDP moves the weights itself, so this only frees the gradients at the end."""
        self._num_users += 1
        try:
            yield
        finally:
            self._num_users -= 1
            if not self._num_users:
                self.zero_grad()

    def state(self) -> Iterator[Tensor]:
        """Yield Adam's moments. The master weights are the model's own shards."""
        return (moment for moments in self._moments.values() for moment in moments)

    def param_shards(self, num_updates: int) -> list[ParamShard]:
        """Return this rank's FSDP shards with their moments, and set Adam's step count."""
        self._num_updates = num_updates
        weights = self._model.weights
        return [
            ParamShard(name, 0, weights[name].numel(), (weights[name].detach().view(-1), *moments))
            for name, moments in self._moments.items()
        ]

    def sync_model_weights(self, num_updates: int) -> None:
        """Do nothing: the shards are the model's weights, and `param_shards` has set the step count."""

    def zero_grad(self) -> None:
        """Free the gradients."""
        self._model.zero_grad()

    def _finish_grad_reduce(self) -> None:
        """FSDP has summed over DP and CP. Sum over TP where a replicated weight has a partial gradient."""
        mesh = self._model.mesh
        if mesh.layout.tp == 1:
            return
        gradients = [gradient for name, gradient in self._shard_gradients() if self._needs_sum_over_tp(name)]
        if not gradients:
            return
        flat = torch.cat(gradients).to(world().device)
        dist.all_reduce(flat, group=mesh.tp_group)
        for gradient, summed in zip(gradients, flat.split(list(map(len, gradients))), strict=True):
            gradient.copy_(summed)

    def _needs_sum_over_tp(self, name: str) -> bool:
        """Return whether a parameter is replicated across TP, yet sees only this rank's tokens."""
        is_replicated = self._model.param_specs[name].units is None
        return is_replicated and name.startswith("decoder.") and self._model.config.sequence_parallel

    def _shard_gradients(self) -> list[tuple[str, Tensor]]:
        parameters = self._model.tensors
        gradients = {name: parameters[name].grad for name in self._moments}
        return [(name, local_shard(gradient).view(-1)) for name, gradient in gradients.items() if gradient is not None]

    def _adam_step(self, lr: float) -> None:
        gradients = dict(self._shard_gradients())
        shards = self.param_shards(self._num_updates)
        matrices = [shard for shard in shards if len(self._model.shapes[shard.name]) > 1]
        norms_and_biases = [shard for shard in shards if len(self._model.shapes[shard.name]) <= 1]
        self._update_shards(matrices, gradients, lr, self._settings.weight_decay)
        self._update_shards(norms_and_biases, gradients, lr, weight_decay=0.0)
        self._num_updates += 1

    def _update_shards(
        self, shards: list[ParamShard], gradients: dict[str, Tensor], lr: float, weight_decay: float
    ) -> None:
        """Apply PyTorch's fused AdamW to shards that have the same weight decay."""
        if not shards:
            return
        weights, exp_avgs, exp_avg_sqs = map(list, zip(*(shard.state for shard in shards), strict=True))
        adamw(
            params=weights,
            grads=[gradients[shard.name] for shard in shards],
            exp_avgs=exp_avgs,
            exp_avg_sqs=exp_avg_sqs,
            max_exp_avg_sqs=[],
            state_steps=list(weights[0].new_full([len(shards)], self._num_updates)),
            fused=True,
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=self._settings.eps,
            maximize=False,
        )
