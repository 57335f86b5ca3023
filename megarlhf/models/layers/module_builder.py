"""The helpers with which a kind of layer builds one rank's module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarlhf.models.layers.rotary import Rope, RotaryEmbedding

if TYPE_CHECKING:  # the kinds import this file, and the planner reads them without Megatron
    from megatron.core.transformer import TransformerConfig

    from megarlhf.parallel.mesh import Mesh


@dataclass(frozen=True, kw_only=True)
class ModuleBuilder:
    """Where a module is being built. Sizes that its methods take are those on one TP rank, with any padding.

    The linear layers are Megatron's. They take `[tokens, 1, features]`, and return their output and None.
    """

    config: "TransformerConfig"
    mesh: "Mesh"
    layer_index: int  # in the whole model
    decodes: bool  # the model is for generation
    rotary: Callable[[Rope], RotaryEmbedding]  # it gives all layers with the same RoPE the same object
    # The linear layers are Transformer Engine's, of which a column-parallel one includes the norm before it.
    with_transformer_engine: bool = False

    @property
    def hidden_size(self) -> int:
        """The width of the hidden states."""
        return self.config.hidden_size

    @property
    def tp(self) -> int:
        """The number of TP ranks."""
        return self.mesh.layout.tp

    @property
    def sequence_parallel(self) -> bool:
        """Whether the TP ranks split the tokens of the hidden states."""
        return self.config.sequence_parallel

    def column_linear(self, output_size: int, input_size: int | None = None, bias: bool = False) -> Any:
        """Return a linear layer from the hidden states, or another input that TP does not split, to a rank's outputs.

        Its output has all of the tokens, also with sequence parallelism.
        """
        from megatron.core.extensions.transformer_engine import TELayerNormColumnParallelLinear

        from megarlhf.models.layers.parallel_linear import ColumnLinear

        linear = TELayerNormColumnParallelLinear if self.with_transformer_engine else ColumnLinear
        sizes = input_size or self.hidden_size, output_size * self.tp
        return self._marked(linear(*sizes, gather_output=False, bias=bias, **self._linear_options))

    def row_linear(self, input_size: int, bias: bool = False) -> Any:
        """Return a linear layer from a rank's inputs back to the hidden states, which sums over the TP ranks."""
        from megatron.core.extensions.transformer_engine import TERowParallelLinear

        from megarlhf.models.layers.parallel_linear import RowLinear

        linear = TERowParallelLinear if self.with_transformer_engine else RowLinear
        sizes = input_size * self.tp, self.hidden_size
        return self._marked(linear(*sizes, input_is_parallel=True, bias=bias, **self._linear_options))

    def _marked(self, linear: Any) -> Any:
        linear.decodes_alone = self.decodes and self.tp == 1
        return linear

    @property
    def _linear_options(self) -> dict[str, Any]:
        return {
            "config": self.config,
            "init_method": self.config.init_method,
            "skip_bias_add": False,
            "is_expert": False,
            "tp_group": self.mesh.tp_group,
        }
