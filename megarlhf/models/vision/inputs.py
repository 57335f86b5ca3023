"""The inputs of a vision-language model, for a micro-batch with images: ids, 3-D positions and image features."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarlhf.data.image_tokens import ImageToken, images_in, plain_ids
from megarlhf.models.layers.segments import Segment, with_spans
from megarlhf.models.vision.tower import VisionTower
from megarlhf.parallel.device import to_device


@dataclass(frozen=True)
class ImageEmbeddings:
    """The features of the image tokens among some tokens. Both tensors stay in host memory.

    A token's features have one level or more. The first replaces its embedding. Each of the others is added to its
    hidden state after one layer, from the model's first layer on, which Qwen3-VL calls DeepStack.
    """

    token_indices: Tensor
    features: Tensor  # `[len(token_indices), levels, hidden]`

    def within(self, tokens: range) -> "ImageEmbeddings":
        """Return the features of a stretch of the tokens, with indices from that stretch's start."""
        is_within = (self.token_indices >= tokens.start) & (self.token_indices < tokens.stop)
        return ImageEmbeddings(self.token_indices[is_within] - tokens.start, self.features[is_within])

    def insert_into(self, embeddings: Tensor) -> Tensor:
        """Return the tokens' embeddings, `[tokens, 1, hidden]`, with the image tokens' replaced."""
        return embeddings.index_copy(0, to_device(self.token_indices), self._level_on_device(0, embeddings.dtype))

    def add_after_layer(self, layer_index: int, hidden: Tensor) -> Tensor:
        """Return a layer's output, `[tokens, 1, hidden]`, with the image tokens' features for it added, if any."""
        level = layer_index + 1
        if level >= self.features.shape[1]:
            return hidden
        return hidden.index_add(0, to_device(self.token_indices), self._level_on_device(level, hidden.dtype))

    def _level_on_device(self, level: int, dtype: torch.dtype) -> Tensor:
        return to_device(self.features[:, level, None].contiguous(), dtype)


class VisionInputs:
    """Builds the inputs for one pass over some sequences of token ids, and holds the features of their images.

    All ranks of the rank group create one together. Only those that set `needs_features` get any.
    """

    def __init__(self, tower: VisionTower, sequences: Iterable[Sequence[int]], needs_features: bool) -> None:
        images = [image for ids in sequences for image in images_in(ids)] if needs_features else []
        self._features = tower.fetch(images)

    def build(self, tokens: Sequence[int], segments: Sequence[Segment], cp_slice: slice) -> dict[str, Any]:
        """Return the arguments of the model's `forward`, for this CP rank's slice of a micro-batch."""
        located = _locate_tokens(tokens, segments)
        indices_in_image = located.indices_in_image[cp_slice]
        tokens = tokens[cp_slice]
        image_embeddings = None
        if image_indices := [index for index, token in enumerate(tokens) if token in self._features]:
            features = [self._features[tokens[index]][indices_in_image[index]] for index in image_indices]
            image_embeddings = ImageEmbeddings(torch.tensor(image_indices), torch.stack(features))
        return {
            "tokens": to_device(plain_ids(tokens)),
            "positions": to_device(located.positions[cp_slice]),
            "image_embeddings": image_embeddings,
        }


class _Located(NamedTuple):
    """Two lists, with an entry for each token of a micro-batch."""

    positions: list[tuple[int, int, int]]  # in time, rows and columns
    indices_in_image: list[int]  # which of its image's features an image token stands for


def _locate_tokens(tokens: Sequence[int], segments: Sequence[Segment]) -> _Located:
    """Return each token's M-RoPE position, and its index within its image.

    A text token has the same position on all three axes. An image with a grid lies at one point in time, and what
    follows it goes on from its longer side. The tokens of an image without a grid count as text.
    """
    located = _Located([], [])
    # A segment continues the one that it attends to, perhaps within an image. So this keeps, for the end of each
    # segment, the position and the index within the image that the next token would get.
    state_at = {0: (0, 0)}
    for segment, span in with_spans(segments):
        position, index_in_image = state_at[segment.prefix.stop if segment.prefix else segment.shared_length]
        position += len(segment.trunk)  # a response holds no images
        for token in tokens[span.start : span.stop]:
            located.indices_in_image.append(index_in_image)
            if isinstance(token, ImageToken) and token.grid:
                row, column = divmod(index_in_image, token.grid[1])
                located.positions.append((position, position + row, position + column))
                if index_in_image == token.count - 1:
                    position += max(token.grid)
            else:
                located.positions.append((position, position, position))
                position += 1
            if isinstance(token, ImageToken):
                index_in_image = (index_in_image + 1) % token.count
        state_at[span.stop] = (position, index_in_image)
    return located
