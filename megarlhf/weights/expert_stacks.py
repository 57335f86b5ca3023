"""Checkpoints that store all of a layer's routed experts in one tensor, where the weight map has a tensor for each.

    stack                        shape                              holds, for each expert E
    experts.gate_up_proj         [experts, 2 x width, hidden]       experts.E.gate_proj.weight, experts.E.up_proj.weight
    experts.down_proj            [experts, hidden, width]           experts.E.down_proj.weight
    experts.gate_up_proj_bias    [experts, 2 x width]               experts.E.gate_proj.bias, experts.E.up_proj.bias
    experts.down_proj_bias       [experts, hidden]                  experts.E.down_proj.bias

`Stacking` has the two ways in which checkpoints differ from this.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megarlhf.errors import UserError
from megarlhf.weights.headers import StoredTensor
from megarlhf.weights.shard_slice import Box, Shape, as_slices, whole_box

_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # by the stack that has them
_STACK = re.compile(r"(?P<module>.*\.experts)\.(?P<stack>gate_up_proj|down_proj)(?P<bias>_bias)?")
_EXPERT_TENSOR = re.compile(
    r"(?P<module>.*\.experts)\.(?P<expert>\d+)\.(?P<projection>(gate|up|down)_proj)\.(?P<leaf>weight|bias)"
)


class Stacking(NamedTuple):
    """How a checkpoint's stacks are laid out."""

    transposed: bool = False  # each expert's matrix is `[inputs, outputs]`
    interleaved: bool = False  # the gate's and the up projection's outputs alternate; else the gate's come first


class StackSlot(NamedTuple):
    """Where one expert's tensor lies in a stack."""

    key: str  # of the stack
    expert: int
    num_experts: int
    projection: int  # its place among those that the stack joins
    num_projections: int
    transposed: bool
    interleaved: bool

    def stack_shape(self, shape: Shape) -> Shape:
        """Return the shape of the stack, given that of the expert's tensor."""
        joined = (shape[0] * self.num_projections, *shape[1:])
        return (self.num_experts, *(joined[::-1] if self.transposed else joined))

    def enclosing_box(self, shape: Shape, box: Box) -> Box:
        """Return the box of the stack that encloses a box of the expert's tensor, which has this `shape`."""
        rows, *columns = box
        if self.interleaved:
            rows = range(rows.start * self.num_projections, rows.stop * self.num_projections)
        else:
            first_row = self.projection * shape[0]
            rows = range(first_row + rows.start, first_row + rows.stop)
        sides = (*columns, rows) if self.transposed else (rows, *columns)
        return (range(self.expert, self.expert + 1), *sides)

    def own_values(self, enclosing: Tensor) -> Tensor:
        """Return the view of an `enclosing_box`'s values that belongs to the expert's tensor."""
        values = enclosing[0].t() if self.transposed else enclosing[0]
        return values[self.projection :: self.num_projections] if self.interleaved else values

    def view(self, stack: Tensor, shape: Shape) -> Tensor:
        """Return the expert's tensor, which has this `shape`, as a view of the whole stack."""
        return self.own_values(stack[as_slices(self.enclosing_box(shape, whole_box(shape)))])


class StackedTensor(NamedTuple):
    """One expert's tensor, which is read out of a stack."""

    key: str  # the one that it would have on its own
    shape: Shape
    stack: StoredTensor
    slot: StackSlot

    @property
    def dtype(self) -> torch.dtype:
        return self.stack.dtype

    def read(self, box: Box) -> Tensor:
        return self.slot.own_values(self.stack.read(self.slot.enclosing_box(self.shape, box)))


def unstacked(tensors: Mapping[str, StoredTensor], interleaved: bool) -> Iterator[tuple[str, StoredTensor]]:
    """Yield these tensors with their names, and in place of each stack the tensors that it holds."""
    for name, tensor in tensors.items():
        if not (match := _STACK.fullmatch(name)):
            yield name, tensor
            continue
        module, stack_name, is_bias = match.groups()
        projections = _PROJECTIONS[stack_name]
        if len(tensor.shape) != (2 if is_bias else 3):
            raise UserError(f"{tensor.key} has shape {tensor.shape}, which is no stack of experts. Download it again.")
        transposed = not is_bias and _is_transposed(tensors, module)
        num_experts, *joined = tensor.shape
        num_rows, *columns = joined[::-1] if transposed else joined
        if num_rows % len(projections):
            raise UserError(f"{tensor.key} has shape {tensor.shape}, which has no two equal halves. Download it again.")
        shape = (num_rows // len(projections), *columns)
        for expert in range(num_experts):
            for index, projection in enumerate(projections):
                ending = f".{expert}.{projection}.{'bias' if is_bias else 'weight'}"
                slot = StackSlot(tensor.key, expert, num_experts, index, len(projections), transposed, interleaved)
                yield module + ending, StackedTensor(tensor.key.rpartition(".")[0] + ending, shape, tensor, slot)


def slot_of(key: str, stacking: Stacking, num_experts: int) -> StackSlot | None:
    """Return the place in a stack for the tensor with this key, or None if it is not a routed expert's."""
    if not (match := _EXPERT_TENSOR.fullmatch(key)):
        return None
    stack_name = next(name for name, projections in _PROJECTIONS.items() if match["projection"] in projections)
    is_bias = match["leaf"] == "bias"
    return StackSlot(
        key=f"{match['module']}.{stack_name}{'_bias' if is_bias else ''}",
        expert=int(match["expert"]),
        num_experts=num_experts,
        projection=_PROJECTIONS[stack_name].index(match["projection"]),
        num_projections=len(_PROJECTIONS[stack_name]),
        transposed=stacking.transposed and not is_bias,
        interleaved=stacking.interleaved,
    )


def _is_transposed(tensors: Mapping[str, StoredTensor], module: str) -> bool:
    """Return whether a layer's stacks are transposed. Either may be square, and their two shapes together tell."""
    match [tensors[name].shape for stack in _PROJECTIONS if (name := f"{module}.{stack}") in tensors]:
        case [(_, rows, columns), (_, hidden_size, width)] if (rows, columns) == (2 * width, hidden_size):
            return False
        case [(_, rows, columns), (_, width, hidden_size)] if (rows, columns) == (hidden_size, 2 * width):
            return True
    raise UserError(f"{module} needs a gate_up_proj and a down_proj whose shapes fit each other. Download it again.")
