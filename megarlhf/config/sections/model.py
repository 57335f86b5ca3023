"""`model.*`: the model that a run starts from."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarlhf.config.sections.base import Section, Unused, check_mapping, setting
from megarlhf.errors import UserError

if TYPE_CHECKING:
    from megarlhf.config.schema import Config

DTYPES = ("auto", "float32", "bfloat16")


def resolve_model(path: str) -> str:
    """Return one spelling for all of a local folder's: its real path. A hub name stays as it is."""
    folder = os.path.expanduser(path)
    return os.path.realpath(folder) if os.path.isdir(folder) else path


@dataclass
class ModelConfig(Section):
    """Where the starting weights come from, and the dtype that all roles compute in."""

    path: str | None = setting(None, "Hub name or folder of the model to train.")
    family: str | None = setting(
        None, "A Python file that adds [model families](families.md#a-family-of-your-own), for any of the roles."
    )
    dtype: str = setting(
        "auto", "Compute dtype. `auto` is bfloat16 on a GPU that has it, else float32.", choices=DTYPES
    )
    random_weights: bool = setting(
        False, "Initialise the weights at random from `trainer.seed`; the folder needs no weight files."
    )
    chat_template: str | None = setting(
        None, "A chat template in place of the model's: Jinja, a file of it, or another model's folder or hub name."
    )
    processor_kwargs: Any = setting(None, "Overrides for the image processor, such as `'{max_pixels: 500000}'`.")

    @property
    def chat_template_is_text(self) -> bool:
        """Whether `chat_template` holds the Jinja itself, as verl's `custom_chat_template` does, and not a name."""
        return any(tag in (self.chat_template or "") for tag in ("{{", "{%"))

    def is_named_by(self, other_path: str | None) -> bool:
        """Return whether another role's `path` means this model: it is null, or this one's in any spelling."""
        return other_path is None or resolve_model(other_path) == resolve_model(str(self.path))

    def unused(self, config: "Config", key: str) -> Iterator[Unused]:
        if not config.data.apply_chat_template:
            yield Unused("model.chat_template", "data.apply_chat_template is false")

    def check(self, config: "Config", key: str) -> None:
        check_mapping("model.processor_kwargs", self.processor_kwargs)
        if self.family is not None and not self.family.endswith(".py"):
            raise UserError(
                f"model.family={self.family} is not valid. Name a Python file, or leave it out: a model's config.json "
                "says which family it is of."
            )
        if self.chat_template is not None and not self.chat_template.strip():
            raise UserError("model.chat_template is empty. Name a Jinja file or another model, or leave it out.")
