"""Images among token ids.

An image's tokens all have one negative id, made from its bytes. So whatever compares, shares or hashes token ids tells
two images apart, and needs to know nothing of them.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from megarlhf.data.images import StoredImage, read_image
from megarlhf.data.limits import MAX_IMAGES, check_count
from megarlhf.data.messages import IMAGE_MARKER, Content, as_messages, count_images
from megarlhf.errors import UserError, about

NEEDS_PILLOW = "images need megarlhf's extra: pip install 'megarlhf[vision]'."


class ImagePlaceholders(NamedTuple):
    """The text into which a model's processor expands one image."""

    text: str  # with a placeholder for each of the vision tower's outputs
    grid: tuple[int, int] | None = None  # the height and width of those outputs, if positions have several axes


class ImageToken(int):
    """The negative token id of one image, which also carries the image itself."""

    stored_image: StoredImage
    placeholder: int  # its id in the tokenizer
    count: int  # how many of these tokens the image has
    grid: tuple[int, int] | None


@dataclass(frozen=True)
class ImageCodec:
    """Turns images into a vision model's token ids."""

    tokenizer: Any
    placeholder: int  # the token id that the chat template writes for an image
    placeholders_for: Callable[[int, int], ImagePlaceholders]  # from a width and a height
    settings: str  # of the image processor; they are hashed into an image's id

    def expand(self, ids: Sequence[int], images: Sequence[StoredImage]) -> list[int]:
        """Replace the template's placeholder for each image by its tokens. Any later ones are a response's text."""
        expanded: list[int] = []
        start = 0
        for number, image in enumerate(images, 1):
            if self.placeholder not in ids[start:]:
                raise UserError(f"the chat template leaves image {number} out. Put it in a user's message.")
            index = ids.index(self.placeholder, start)
            with about(f"image {number}"):
                expanded += [*ids[start:index], *self._image_tokens(image)]
            start = index + 1
        return [*expanded, *ids[start:]]

    def _image_tokens(self, image: StoredImage) -> list[int]:
        """Return the ids that stand for an image, with its own `ImageToken` for each placeholder among them."""
        text, grid = self.placeholders_for(*image.size)
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        digest = hashlib.sha256(image.digest + self.settings.encode()).digest()
        token = ImageToken(-int.from_bytes(digest[:16]))
        token.stored_image = image
        token.placeholder = self.placeholder
        token.count = ids.count(self.placeholder)
        token.grid = grid
        return [token if token_id == self.placeholder else token_id for token_id in ids]


def take_images(
    content: Content, cell: Any, folder: Path, max_pixels: float, origin: str
) -> tuple[Content, list[StoredImage]]:
    """Return a prompt without the images that its messages hold, and its images: those, or else the `cell`'s."""
    messages = as_messages(content)
    inline = [image for message in messages for image in message.get("images", ())]
    if inline or cell is None:
        values = inline
    elif isinstance(cell, list):
        values = cell
    else:
        values = [cell]
    check_count(len(values), MAX_IMAGES, "images", "Split the row.")
    num_markers = count_images(content)
    if num_markers != len(values):
        raise UserError(
            f"the prompt marks {num_markers} images, and the row has {len(values)}. Write {IMAGE_MARKER}, or a part of "
            "type 'image', in a user's message for each of the column 'images'."
        )
    if values and not find_spec("PIL"):
        raise UserError(NEEDS_PILLOW)
    images = [
        read_image(value, folder, max_pixels, f"image {number}", origin) for number, value in enumerate(values, 1)
    ]
    if inline:
        content = [{key: value for key, value in message.items() if key != "images"} for message in messages]
    return content, images


def plain_ids(ids: Sequence[int]) -> list[int]:
    """Return the ids as the tokenizer has them, with the placeholder for each image token."""
    return [token.placeholder if isinstance(token, ImageToken) else token for token in ids]


def images_in(ids: Sequence[int]) -> list[ImageToken]:
    """Return the token of each distinct image among some ids, in order."""
    return [token for token in dict.fromkeys(ids) if isinstance(token, ImageToken)]


def next_position(ids: Sequence[int]) -> int:
    """Return the position id of the token after these. An image on a grid takes as many as its longer side."""
    position = len(ids)
    for image in images_in(ids):
        if image.grid:
            occurrences = ids.count(image) // image.count
            position -= occurrences * (image.count - max(image.grid))
    return position
