"""The helpers with which a kind of layer writes its entries in the weight map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.shard_slice import Shape


@dataclass(frozen=True)
class SpecBuilder:
    """Builds the specs of one module's parameters. Each method takes our name first, and then Hugging Face's names.

    Both are relative to the module. `weights/param_spec.py` explains `units`, `interleaved`, `aligned` and `sections`.
    """

    hidden_size: int
    layer: int  # the module lives on the PP rank that has this layer
    module: str
    hf_module: str

    def within(self, module: str, hf_module: str) -> "SpecBuilder":
        """Return the builder for a submodule."""
        return replace(self, module=f"{self.module}.{module}", hf_module=f"{self.hf_module}.{hf_module}")

    def replicated(self, parameter: str, tensor: str, shape: Shape) -> ParamSpec:
        """Return the spec of a parameter that every TP rank has whole."""
        return self._spec(parameter, {tensor: shape})

    def split(self, parameter: str, tensor: str, shape: Shape, units: int, sections: tuple[int, ...] = ()) -> ParamSpec:
        """Return the spec of a parameter whose rows are split over the TP ranks, such as one with a value per head."""
        spec = self._spec(parameter, {tensor: shape}, units)
        return replace(spec, sections={self._key(tensor): sections}, interleaved=True) if sections else spec

    def replicated_linear(self, module: str, hf_module: str, output_size: int) -> ParamSpec:
        """Return the spec of an `nn.Linear` on the hidden states, with no bias, which every TP rank has whole."""
        spec = self.replicated(f"{module}.weight", f"{hf_module}.weight", (output_size, self.hidden_size))
        return replace(spec, is_linear=True)

    def column_parallel(
        self,
        module: str,
        output_sizes: Mapping[str, int | tuple[int, ...]],
        units: int,
        *,
        input_size: int | None = None,
        bias: bool = False,
        interleaved: bool = False,
        aligned: bool = False,
    ) -> Iterator[ParamSpec]:
        """Yield the specs of a linear layer whose outputs are split. It fuses the modules in `output_sizes`.

        A module with several sizes is itself fused from sections of those sizes. The input is the hidden states, unless
        `input_size` is given.
        """
        rows = {name: size if isinstance(size, int) else sum(size) for name, size in output_sizes.items()}

        def spec_of(leaf: str, *other_dims: int) -> ParamSpec:
            tensors = {f"{name}.{leaf}": (size, *other_dims) for name, size in rows.items()}
            sections = {
                self._key(f"{name}.{leaf}"): size for name, size in output_sizes.items() if isinstance(size, tuple)
            }
            spec = self._spec(f"{module}.{leaf}", tensors, units)
            return replace(spec, interleaved=interleaved, aligned=aligned, sections=sections)

        yield replace(spec_of("weight", input_size or self.hidden_size), is_linear=True)
        if bias:
            yield spec_of("bias")

    def row_parallel(
        self, module: str, hf_module: str, input_size: int, units: int, *, bias: bool = False, aligned: bool = False
    ) -> Iterator[ParamSpec]:
        """Yield the specs of a linear layer back to the hidden states, whose inputs are split and whose bias is not."""
        weight = self._spec(f"{module}.weight", {f"{hf_module}.weight": (self.hidden_size, input_size)}, units)
        yield replace(weight, dim=1, is_linear=True, aligned=aligned)
        if bias:
            yield self.replicated(f"{module}.bias", f"{hf_module}.bias", (self.hidden_size,))

    def stacked_by_expert(self, parameter: str, tensors: tuple[str, ...], shape: Shape, num_experts: int) -> ParamSpec:
        """Return the spec of a parameter that stacks these tensors, each of `shape`, expert by expert."""
        shapes = {f"{expert}.{tensor}": shape for expert in range(num_experts) for tensor in tensors}
        return replace(self._spec(parameter, shapes, num_experts), experts=True, is_linear=len(shape) == 2)

    def _spec(self, parameter: str, tensors: Mapping[str, Shape], units: int | None = None) -> ParamSpec:
        shapes = {self._key(tensor): shape for tensor, shape in tensors.items()}
        return ParamSpec(f"{self.module}.{parameter}", shapes, self.layer, units)

    def _key(self, tensor: str) -> str:
        return f"{self.hf_module}.{tensor}"
