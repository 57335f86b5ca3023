"""The frozen vision tower. One rank runs it on an image, and sends the features to the others that need them.

An image is known by its key, the integer value of its `ImageToken`, which is the same on every rank.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megarlhf.data.image_tokens import ImageToken
from megarlhf.errors import UserError
from megarlhf.models.vision.processor import VisionProcessor
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world

_CACHE_BYTES = 2**30  # of the features from earlier steps; those of the current step all stay


class _CachedFeatures(NamedTuple):
    """One image's features in the tower's cache."""

    step: int  # of the last use
    features: Tensor


class VisionTower:
    """The tower of one checkpoint, with a cache of its outputs. Both wait in host memory, and all roles share them."""

    def __init__(
        self, vision: VisionProcessor, read_state_dict: Callable[[], dict[str, Tensor]], dtype: torch.dtype
    ) -> None:
        self._vision = vision
        self._read_state_dict = read_state_dict
        self._dtype = dtype
        self._cache: dict[int, _CachedFeatures] = {}  # the least recently used first
        self.runs = 0  # how many images this rank has encoded

    @cached_property
    def _model(self) -> nn.Module:
        model = self._vision.build_tower(self._dtype)
        model.load_state_dict(self._read_state_dict(), strict=False)  # the empty language model gets no weights
        return model

    def fetch(self, images: Iterable[ImageToken]) -> dict[int, Tensor]:
        """Return the features, `[tokens, levels, hidden]`, of the images that this rank needs, by key.

        All ranks of the rank group call this together. An image is encoded only if no rank has it cached.
        """
        job = world()
        needed = {int(image): image for image in images}
        missing_by_rank = job.all_gather([key for key in needed if key not in self._cache])
        missing_anywhere = {key for keys in missing_by_rank for key in keys}
        cached_by_rank = job.all_gather(missing_anywhere & self._cache.keys())
        cached_on = {key: rank for rank, keys in enumerate(cached_by_rank) for key in keys}
        encoded_on = _assign_encoders([[key for key in keys if key not in cached_on] for keys in missing_by_rank])

        to_encode = [needed[key] for key, rank in encoded_on.items() if rank == job.rank]
        features = job.sync_errors(lambda: self._encode(to_encode))
        features |= {
            key: cached.features for key, cached in self._cache.items() if key in needed or key in missing_anywhere
        }
        self._exchange(features, needed, missing_by_rank, source_of=cached_on | encoded_on)
        self._update_cache(features)
        return {key: features[key] for key in needed}

    @torch.no_grad()
    def _encode(self, images: list[ImageToken]) -> dict[int, Tensor]:
        """Run the tower on each image alone, so that no image's features depend on what else is on its rank."""
        if not images:
            return {}
        device = world().device
        model = self._model.to(device)
        encoded = {}
        for image in images:
            activity.heartbeat()
            pixels = self._vision.image_processor(images=[image.stored_image.decode()], return_tensors="pt")
            inputs = {name: pixels[name].to(device) for name in self._vision.family.tower_inputs if name in pixels}
            outputs = model.get_image_features(**inputs, return_dict=True)  # type: ignore[operator]
            features = _stack_levels(outputs).cpu()
            if len(features) != image.count:
                raise UserError(
                    f"{image.stored_image.origin} gives {len(features)} tokens, and {image.count} were expected. "
                    "If its file changed, start the run again."
                )
            encoded[int(image)] = features
        self.runs += len(images)
        model.cpu()
        return encoded

    def _exchange(
        self,
        features: dict[int, Tensor],
        needed: dict[int, ImageToken],
        missing_by_rank: list[list[int]],
        source_of: dict[int, int],
    ) -> None:
        """Send other ranks the features that they miss, and add those that this rank misses to `features`."""
        job = world()
        token_shape = 1 + self._vision.num_deepstack_layers, self._vision.config.get_text_config().hidden_size
        requests = []
        for receiver, keys in enumerate(missing_by_rank):
            for key in keys:
                sender = source_of[key]
                if sender == receiver:
                    continue
                if job.rank == receiver:
                    features[key] = torch.empty(needed[key].count, *token_shape, dtype=self._dtype, device="cpu")
                    peer = dist.get_global_rank(job.host_group, sender)
                    requests.append(dist.irecv(features[key].view(torch.uint8), peer, job.host_group))
                elif job.rank == sender:
                    peer = dist.get_global_rank(job.host_group, receiver)
                    requests.append(dist.isend(features[key].view(torch.uint8), peer, job.host_group))
        for request in filter(None, requests):
            request.wait()

    def _update_cache(self, used: dict[int, Tensor]) -> None:
        """Cache the features that were just used, and evict the oldest of earlier steps' beyond `_CACHE_BYTES`."""
        self._cache = {key: cached for key, cached in self._cache.items() if key not in used}
        cached_bytes = sum(cached.features.nbytes for cached in self._cache.values())
        for key, cached in list(self._cache.items()):
            is_of_this_step = cached.step > 0 and cached.step == activity.step  # outside a run, the step stays 0
            if cached_bytes <= _CACHE_BYTES or is_of_this_step:
                break
            cached_bytes -= cached.features.nbytes
            del self._cache[key]
        self._cache |= {key: _CachedFeatures(activity.step, features) for key, features in used.items()}


def _stack_levels(outputs: Any) -> Tensor:
    """Return one image's features, `[tokens, levels, hidden]`: the tower's output, and then any for DeepStack."""
    levels = [outputs.pooler_output, *(outputs.get("deepstack_features") or ())]
    # Depending on the family, a level is one tensor, or a tuple with a tensor for each image.
    tensors = [level if isinstance(level, Tensor) else torch.cat(level) for level in levels]
    return torch.stack([tensor.flatten(0, -2) for tensor in tensors], dim=1)


def _assign_encoders(keys_by_rank: list[list[int]]) -> dict[int, int]:
    """Return the rank that encodes each image: the least busy of those that need it."""
    ranks_by_key: dict[int, list[int]] = {}
    for rank, keys in enumerate(keys_by_rank):
        for key in keys:
            ranks_by_key.setdefault(key, []).append(rank)
    num_assigned: Counter[int] = Counter()
    encoders = {}
    for key, ranks in ranks_by_key.items():
        encoders[key] = min(ranks, key=lambda rank: num_assigned[rank])
        num_assigned[encoders[key]] += 1
    return encoders
