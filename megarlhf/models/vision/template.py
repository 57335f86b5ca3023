"""A vision-language model's chat template, which takes a message with images as a list of typed parts.

Some templates take only that form, as SmolVLM's does. Others also take plain text, and are then given it wherever there
is no image, because the forms are not always written alike: Qwen3-VL's puts a newline before a tool call that follows
an empty text part, and none after an empty text.
"""

from functools import cache
from pathlib import Path
from typing import Any

from megarlhf.data.messages import Messages, as_parts
from megarlhf.weights.config_files import read_json
from megarlhf.weights.model_files import LEGACY_TEMPLATE_FILE, TEMPLATE_FILE

_PROBE = [{"role": "user", "content": "QzQuestion"}, {"role": "assistant", "content": "QzAnswer"}]


def use_processor_template(tokenizer: Any, folder: Path) -> None:
    """Give a tokenizer the processor's chat template, and make it pass messages in a form that the template reads."""
    if (folder / LEGACY_TEMPLATE_FILE).exists() and not (folder / TEMPLATE_FILE).exists():
        tokenizer.chat_template = read_json(folder / LEGACY_TEMPLATE_FILE).get("chat_template")
    render = tokenizer.apply_chat_template

    @cache
    def takes_text(template_source: str) -> bool:
        """Return whether the tokenizer's present template, for which `template_source` is the key, reads plain text."""
        try:
            rendered = render(_PROBE, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return False
        return all(message["content"] in rendered for message in _PROBE)

    # If the model's own template takes only parts, so must any that a run puts in its place.
    may_take_text = not tokenizer.chat_template or takes_text(str(tokenizer.chat_template))

    def apply_chat_template(messages: Messages, *args: Any, **kwargs: Any) -> Any:
        typed = as_parts(messages)
        if may_take_text and takes_text(str(tokenizer.chat_template)):
            typed = [parts if _has_image(parts) else plain for plain, parts in zip(messages, typed, strict=True)]
        return render(typed, *args, **kwargs)

    tokenizer.apply_chat_template = apply_chat_template


def _has_image(message: dict[str, Any]) -> bool:
    return any(part.get("type") == "image" for part in message.get("content") or ())
