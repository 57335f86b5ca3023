"""One rank's part of a model: the layers of its PP rank, with the shards of its TP rank.

The same class trains, scores and decodes. Its input is never a padded batch, but one packed sequence of tokens: a
micro-batch of prompts and responses, or one token for each running response in a decoding step. So Megatron's batch
dimension is always 1, and hidden states are `[tokens, 1, hidden]`. A forward pass is:

1. The embedding, on the first PP rank. Image features replace the embeddings of image tokens.
2. Megatron's `TransformerBlock`, of the layers in `layers/decoder_layer.py`. The caller decides which tokens see which,
   by passing the functions for attention and recurrence themselves: over a micro-batch (`layers/attention.py`,
   `layers/recurrence.py`), or over the KV cache. A vision tower may have more features to add after some layers.
3. On the last PP rank, the final norm, and the choice of the tokens that need an output.

The head is not part of `forward`. A role applies it to the hidden states that are returned: `vocabulary` gives logits
or log-probs (`layers/lm_head.py`), and `scalar_head_output` gives values or scores.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import MegatronModule, ModuleSpec
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megarlhf.errors import UserError
from megarlhf.models.kernels import can_capture_decoding, uses_compile, uses_flash_attention, uses_transformer_engine
from megarlhf.models.layers.attention import packed_attention
from megarlhf.models.layers.context_parallel import attend_across_cp, scan_across_cp
from megarlhf.models.layers.decoder_layer import DecoderLayer
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.layers.lm_head import Vocabulary
from megarlhf.models.layers.lora import Adapters
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.models.layers.recurrence import PackedScan
from megarlhf.models.layers.rotary import RotaryEmbedding
from megarlhf.models.layers.segments import Segment
from megarlhf.models.megatron_config import megatron_config
from megarlhf.models.pretrained import Pretrained
from megarlhf.models.vision.inputs import ImageEmbeddings, VisionInputs
from megarlhf.parallel.device import to_device
from megarlhf.parallel.layout import padded_shard_size
from megarlhf.parallel.megatron import prepare_megatron
from megarlhf.parallel.mesh import Mesh
from megarlhf.parallel.world import world
from megarlhf.weights.reshard_plan import Holders
from megarlhf.weights.shard_slice import volume
from megarlhf.weights.weight_map import WeightMap, canonical_name


class PackedTokens(Protocol):
    """What a forward pass needs of a micro-batch."""

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def token_ids(self) -> np.ndarray: ...

    @property
    def positions(self) -> np.ndarray: ...

    @property
    def segments(self) -> Sequence[Segment]: ...


# Given a micro-batch and the slice of its tokens that this CP rank takes, it returns the arguments of `forward`.
InputBuilder = Callable[[PackedTokens, slice], dict[str, Any]]


class _Attribute(NamedTuple):
    """Where in the modules a parameter belongs."""

    module: nn.Module
    name: str


class Transformer(MegatronModule):
    """One rank's modules, built without weights. `load` reads those from disk, and `set_parameters` takes any tensors.

    `recompute` turns on full activation recomputation. `decodes` builds the model for generation.
    """

    config: Any  # Megatron's `TransformerConfig`
    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        pretrained: Pretrained,
        weight_map: WeightMap,
        mesh: Mesh,
        dtype: torch.dtype,
        recompute: bool = False,
        decodes: bool = False,
    ) -> None:
        prepare_megatron()
        architecture = pretrained.architecture
        layout = mesh.layout
        # Transformer Engine's layers gain nothing on the few tokens of decoding, and handle CUDA graphs their own way.
        # They also hide the norm's output, which an adapter needs.
        with_te = not decodes and not weight_map.lora and uses_transformer_engine(dtype, architecture)
        te_norm_eps = architecture.common_pre_norm_eps if with_te else None
        sizes = architecture.num_layers, architecture.hidden_size
        super().__init__(megatron_config(*sizes, layout, dtype, recompute, te_norm_eps))
        self.pretrained = pretrained
        self.weight_map = weight_map
        self.mesh = mesh
        self.dtype = dtype
        # Megatron's pipeline schedules and gradient reduction read these three.
        self.pre_process = mesh.is_first_stage
        self.post_process = mesh.is_last_stage
        self.share_embeddings_and_output_weights = weight_map.tied

        vocab_rows = padded_shard_size(architecture.embedding_rows, layout.tp)  # of the embedding, on each TP rank
        vocab_start = mesh.coords.tp_rank * vocab_rows
        num_real_tokens = min(max(pretrained.vocab_size - vocab_start, 0), vocab_rows)
        self.vocabulary = Vocabulary(
            mesh, vocab_start, num_real_tokens, pretrained.vocab_size, architecture.logit_softcap
        )
        self._chunk_layers = layout.chunks(architecture.num_layers, mesh.coords.pp_rank)  # a range for each VPP chunk

        modules = ModuleBuilder(
            config=self.config,
            mesh=mesh,
            layer_index=0,
            decodes=decodes,
            rotary=cache(lambda rope: RotaryEmbedding(rope, world().device)),
            with_transformer_engine=with_te,
        )
        with torch.device("meta"):
            if mesh.is_first_stage:
                self.embedding = self._build_embedding(vocab_start, vocab_rows)
            self.blocks = [self._build_block(layers, modules) for layers in self._chunk_layers]
            for chunk, block in enumerate(self.blocks):
                self.add_module(f"decoder{chunk or ''}", block)
            if mesh.is_last_stage:  # it only holds the head's parameters, and is never called
                self.output_layer = nn.Linear(architecture.hidden_size, 1 if weight_map.scalar_head else vocab_rows)
            self._attach_adapters()
        if layout.vpp > 1:  # for the schedule alone: Megatron's layers would refuse chunks of unequal length
            self.config = copy(self.config)
            self.config.virtual_pipeline_model_parallel_size = layout.vpp

        self.holders = Holders(weight_map, layout, mesh.all_coords)
        self.param_specs = {spec.parameter: spec for spec in self.holders.param_specs(mesh.coords.pp_rank)}
        self.shard_slices = weight_map.shard_slices(layout, mesh.coords)
        self.shapes = {name: torch.Size(spec.shape(layout)) for name, spec in self.param_specs.items()}
        self._unpadded_elements: Counter[str] = Counter()  # by parameter
        for shard_slice in self.shard_slices:
            self._unpadded_elements[shard_slice.parameter] += volume(shard_slice.box)
        self._attributes = self._clear_meta_parameters()

    def _build_embedding(self, vocab_start: int, vocab_rows: int) -> LanguageModelEmbedding:
        embedding = LanguageModelEmbedding(
            self.config,
            vocab_size=vocab_rows * self.mesh.layout.tp,
            max_sequence_length=0,
            position_embedding_type="none",
            tp_group=self.mesh.tp_group,
        )
        # Megatron derives these from the rank in the process group, which in generation need not be the TP rank.
        embedding.word_embeddings.vocab_start_index = vocab_start
        embedding.word_embeddings.vocab_end_index = vocab_start + vocab_rows
        return embedding

    def _build_block(self, layer_indices: range, modules: ModuleBuilder) -> TransformerBlock:
        """Build one VPP chunk."""
        architecture = self.pretrained.architecture
        layer_specs = [
            ModuleSpec(
                DecoderLayer, {"layer": architecture.layers[index], "modules": replace(modules, layer_index=index)}
            )
            for index in layer_indices
        ]
        block = TransformerBlock(
            self.config,
            TransformerBlockSubmodules(layer_specs),
            pre_process=layer_indices.start == 0,
            post_process=layer_indices.stop == architecture.num_layers,
            pg_collection=self.mesh.megatron_groups,
        )
        if block.post_process:
            block.final_layernorm = architecture.final_norm.build(modules)
        return block

    def _attach_adapters(self) -> None:
        """Give each adapted weight's module its adapters. Experts apply theirs themselves; a hook does for the rest."""
        for local_name, _ in list(self.named_parameters()):
            if specs := self.weight_map.adapters.get(self._name_in_weight_map(local_name)):
                module = self.get_submodule(local_name.rpartition(".")[0])
                adapters = Adapters(specs, self.mesh, self.config.sequence_parallel)
                setattr(module, specs.module.rpartition(".")[2], adapters)
                if not specs.weight.experts:
                    module.register_forward_hook(adapters.add_to_output)

    def _clear_meta_parameters(self) -> dict[str, _Attribute]:
        """Set all parameters of the new modules to None, and return where each one of the weight map belongs.

        Outside the decoder, some stay None, such as a tied head's own weight. Within it, modules and specs must agree,
        which is in doubt only for a user's own kind of layer.
        """
        attributes = {}
        for local_name, tensor in [*self.named_parameters(), *self.named_buffers()]:
            name = self._name_in_weight_map(local_name)
            module_path, _, attribute_name = local_name.rpartition(".")
            module = self.get_submodule(module_path)
            if name in self.param_specs:
                if tensor.shape != self.shapes[name]:
                    shapes = f"{tuple(tensor.shape)} in its module, and {tuple(self.shapes[name])} by its param_specs"
                    raise UserError(f"{name} has the shape {shapes}, at {self.mesh.layout.describe()}. Fix either.")
                attributes[name] = _Attribute(module, attribute_name)
            elif name.startswith("decoder."):
                raise UserError(f"{name} is in its kind's module, and not in its param_specs. Add it there.")
            if name in self.param_specs or isinstance(tensor, nn.Parameter):
                setattr(module, attribute_name, None)
        if missing := [name for name in self.param_specs if name not in attributes]:
            raise UserError(f"{missing[0]} is in its kind's param_specs, and not in its module. Add it there.")
        return {name: attributes[name] for name in self.param_specs}

    def _name_in_weight_map(self, local_name: str) -> str:
        """Return a parameter's name in the map, which numbers layers in the whole model and not within a VPP chunk."""

        def renumber(match: re.Match[str]) -> str:
            chunk, index_in_chunk = match.groups()
            if index_in_chunk is None:
                return "decoder"
            return f"decoder.layers.{self._chunk_layers[int(chunk or 0)][int(index_in_chunk)]}"

        return re.sub(r"^decoder(\d*)(?:\.layers\.(\d+))?", renumber, canonical_name(local_name))

    # Parameters

    @property
    def tensors(self) -> dict[str, Tensor]:
        """This rank's parameters, by their names in the weight map. Under FSDP they are DTensors."""
        return {name: getattr(attribute.module, attribute.name) for name, attribute in self._attributes.items()}

    @property
    def weights(self) -> dict[str, Tensor]:
        """What this rank stores of each parameter: all of it or, under FSDP, its local shard."""
        return {name: local_shard(tensor) for name, tensor in self.tensors.items()}

    def dtype_of(self, name: str) -> torch.dtype:
        """Return the dtype that a parameter computes in."""
        return torch.float32 if self.param_specs[name].is_router_bias else self.dtype

    def allocate_parameter(self, name: str) -> Tensor:
        """Return a new tensor for a parameter. Its padding is zero, and the rest is for the caller to fill."""
        has_padding = self._unpadded_elements[name] != self.shapes[name].numel()
        allocate = torch.zeros if has_padding else torch.empty
        return allocate(self.shapes[name], dtype=self.dtype_of(name), device=world().device)

    def is_trained(self, name: str, trainable: bool = True) -> bool:
        """Return whether a parameter has a gradient, in a role that is `trainable`."""
        return self.weight_map.is_trained(self.param_specs[name], trainable)

    def shareable_names(self, trainable: bool) -> list[str]:
        """Return the parameters that stay as the base model has them, so that other roles can use the same tensors."""
        return [name for name, spec in self.param_specs.items() if self.weight_map.is_frozen_base(spec, trainable)]

    def load(self, trainable: bool, frozen: Mapping[str, Tensor] | None = None) -> None:
        """Use the `frozen` tensors that another role has loaded. Allocate the others, and read them from disk."""
        frozen = frozen or {}
        new = {name: self.allocate_parameter(name) for name in self.shapes if name not in frozen}
        self.set_parameters({**frozen, **new}, trainable)
        self.read_pretrained_weights(new)

    @torch.no_grad()
    def read_pretrained_weights(self, names: Collection[str]) -> None:
        """Overwrite some parameters with the pretrained weights, reading one shard slice at a time."""
        weights = self.weights
        for shard_slice in self.shard_slices:
            if shard_slice.parameter not in names:
                continue
            tensor_shape = self.weight_map.tensors[shard_slice.tensor]
            values = self.pretrained.read(shard_slice.tensor, tensor_shape, shard_slice.box)
            shard_slice.view(weights[shard_slice.parameter]).copy_(values.to(self.dtype_of(shard_slice.parameter)))

    def set_parameters(self, weights: Mapping[str, Tensor], trainable: bool = False) -> None:
        """Use these tensors as the parameters, without a copy, and tell Megatron how each is split."""
        for name, values in weights.items():
            spec = self.param_specs[name]
            tensor = values.detach()
            if not spec.is_router_bias:
                tensor = nn.Parameter(tensor, self.is_trained(name, trainable))
                is_split = spec.units is not None
                tensor_parallel.set_tensor_model_parallel_attributes(tensor, is_split, spec.dim, 1)
                # Inside the decoder, a replicated parameter sees only its rank's tokens; the scalar head sees them all.
                vars(tensor)["sequence_parallel"] = not is_split and name.startswith("decoder.")
                # False makes Megatron reduce the gradient over the expert DP group, and not over all DP ranks.
                vars(tensor)["allreduce"] = not spec.experts or self.mesh.layout.ep == 1
            attribute = self._attributes[name]
            setattr(attribute.module, attribute.name, tensor)
        if self.share_embeddings_and_output_weights and self.pre_process != self.post_process:
            # Two copies, on the first and the last PP rank: their gradients are summed, and count once in the norm.
            vars(self.shared_embedding_or_output_weight()).update(shared_embedding=True, shared=self.post_process)

    def release(self) -> None:
        """Drop the references to the parameters, so that their memory can be freed."""
        for attribute in self._attributes.values():
            setattr(attribute.module, attribute.name, None)

    def shared_embedding_or_output_weight(self) -> Tensor:
        """Return this rank's copy of a tied embedding. Megatron calls it by this name."""
        return self.embedding.word_embeddings.weight if self.pre_process else self.output_layer.weight

    @property
    def head_weight(self) -> Tensor:
        """This TP rank's rows of the LM head, or the scalar head's one row."""
        if self.share_embeddings_and_output_weights:
            return self.shared_embedding_or_output_weight()
        return self.output_layer.weight

    # The forward pass

    @property
    def capturable(self) -> bool:
        """Whether a decoding step of this model can be captured as a CUDA graph."""
        return can_capture_decoding(self.dtype, self.pretrained.architecture)

    @property
    def compiles(self) -> bool:
        """Whether this model's passes run compiled code."""
        return uses_compile(self.dtype, self.pretrained.architecture)

    def input_builder(self, sequences: Iterable[Sequence[int]]) -> InputBuilder:
        """Return the function that builds `forward`'s arguments, for micro-batches that are made of these token ids.

        All ranks of the role's rank group call this together, since it runs the vision tower on the images among them.
        """
        vision_inputs = None
        if vision := self.pretrained.vision:
            first_layer = self._chunk_layers[0].start
            needs_features = self.pre_process or first_layer < vision.num_deepstack_layers
            vision_inputs = VisionInputs(self.pretrained.tower(self.dtype), sequences, needs_features)

        def build_inputs(micro_batch: PackedTokens, cp_slice: slice) -> dict[str, Any]:
            if vision_inputs:
                inputs = vision_inputs.build(micro_batch.tokens, micro_batch.segments, cp_slice)
            else:
                tokens, positions = to_device(
                    np.stack([micro_batch.token_ids[cp_slice], micro_batch.positions[cp_slice]])
                )
                inputs = {"tokens": tokens, "positions": positions}
            with_flash = uses_flash_attention(self.dtype, self.pretrained.architecture)
            attend = packed_attention(micro_batch.segments, world().device, with_flash)
            cp_group = self.mesh.cp_group
            scan = PackedScan(micro_batch.segments)
            return inputs | {"attend": attend_across_cp(attend, cp_group), "scan": scan_across_cp(scan, cp_group)}

        return build_inputs

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        logit_indices: Tensor | None = None,
        chunk: int = 0,
        image_embeddings: ImageEmbeddings | None = None,
        **layer_inputs: Any,
    ) -> Tensor:
        """Run one VPP `chunk` of this rank's layers. `layer_inputs` are fields of `LayerInputs`, such as `attend`.

        The model's last chunk returns the head's input, `[len(logit_indices), hidden]`, or that of all tokens if there
        are no indices. Any other returns the hidden states for the next PP rank.
        """
        block = self.blocks[chunk]
        if image_embeddings and self.config.sequence_parallel:
            length = len(tokens) // self.mesh.layout.tp  # of a TP rank's hidden states
            start = self.mesh.coords.tp_rank * length
            image_embeddings = image_embeddings.within(range(start, start + length))
        # A later chunk has its input already, from the pipeline's `set_input_tensor`.
        hidden = self._embed(tokens, image_embeddings) if block.pre_process else None
        if hidden is not None and torch.is_grad_enabled() and not hidden.requires_grad:
            # The embedding is frozen. Activation recomputation skips a layer's backward if its input needs no gradient.
            hidden = hidden.detach().requires_grad_()
        after_layer = image_embeddings.add_after_layer if image_embeddings else None
        inputs = LayerInputs(positions=positions, after_layer=after_layer, **layer_inputs)
        hidden = block(hidden, attention_mask=None, packed_seq_params=inputs)
        if not block.post_process:
            return hidden
        hidden = self._replicate_across_tp(hidden)[:, 0]
        return hidden if logit_indices is None else hidden.index_select(0, logit_indices)

    def _embed(self, tokens: Tensor, image_embeddings: ImageEmbeddings | None) -> Tensor:
        """Return the tokens' embeddings. With sequence parallelism, a TP rank gets only its part of the tokens."""
        hidden = self.embedding(tokens[None], None)
        if (scale := self.pretrained.architecture.embedding_scale) != 1:
            hidden = hidden * torch.tensor(scale, dtype=self.dtype).item()  # rounded, as the model was trained with it
        return image_embeddings.insert_into(hidden) if image_embeddings else hidden

    def _replicate_across_tp(self, hidden: Tensor) -> Tensor:
        """Give each TP rank the hidden states of all tokens, as the head needs them."""
        # A TP rank has a shard of the LM head, and so a partial gradient. Of a scalar head it has all.
        sums_gradients = not self.weight_map.scalar_head
        group = self.mesh.tp_group
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden, sums_gradients, group=group)
        if sums_gradients:
            return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group)
        return hidden

    def scalar_head_output(self, hidden: Tensor) -> Tensor:
        """Return the scalar head's output, `[tokens, 1]` in fp32."""
        bias = self.output_layer.bias
        return F.linear(hidden.float(), self.head_weight.float(), None if bias is None else bias.float())


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of an FSDP DTensor, or any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
