"""Scores from a function: a built-in one, or the user's."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from megarlhf.data.prompts import GSM8K, Prompt
from megarlhf.errors import UserError, first_line
from megarlhf.rewards import gsm8k

BUILT_IN = {"gsm8k": gsm8k.score}
_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


class FunctionScorer:
    """`prompts` are checked now, so that a row that cannot be scored stops the run before its first step."""

    def __init__(self, name: str | None, prompts: Iterable[Prompt]) -> None:
        self._name = name or "gsm8k"
        self._function = BUILT_IN.get(self._name) or _import(self._name)
        for prompt in prompts:
            if not name and prompt.data_source not in (GSM8K, "gsm8k"):
                raise UserError(
                    f"{prompt.origin}: nothing scores this row, which is not GSM8K's. Set reward.function "
                    f"({', '.join(BUILT_IN)}, or file.py:name) or reward.model.path."
                )
            if self._function is gsm8k.score and gsm8k.expected_answer(prompt.ground_truth) is None:
                raise UserError(
                    f"{prompt.origin}: the gsm8k reward needs a number as ground truth, not "
                    f"{repr(prompt.ground_truth)[:80]}. Add one, or set reward.function=file.py:name."
                )

    def __call__(self, samples: Sequence[tuple[Prompt, str]]) -> list[dict[str, float]]:
        return [self._score(prompt, response) for prompt, response in samples]

    def _score(self, prompt: Prompt, response: str) -> dict[str, float]:
        values = prompt.data_source, response, prompt.ground_truth, prompt.extra_info
        try:
            result = self._function(**dict(zip(_KEYWORDS, values, strict=True)))
        except Exception as error:
            error.add_note(f"While scoring {prompt.origin}, with the response {response[:500]!r}")
            raise
        score = result.get("score") if isinstance(result, dict) else result
        if not (hasattr(score, "__float__") and math.isfinite(float(score))):  # type: ignore[arg-type]
            raise UserError(
                f"reward.function={self._name} returned {repr(result)[:80]} for {prompt.origin}, with the response "
                f"{response[:200]!r}. It must return a finite number, or a dict with one under 'score'."
            )
        extras = result if isinstance(result, dict) else {}
        numbers = {str(key): float(value) for key, value in extras.items() if isinstance(value, int | float)}
        return {**numbers, "score": float(score)}  # type: ignore[arg-type]


def _import(name: str) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"reward.function={name} is not valid. Choose from: {', '.join(BUILT_IN)}, or file.py:name.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"reward.function: {file} does not exist. Paths start from the folder that the run starts in.")
    spec = importlib.util.spec_from_file_location("megarlhf_user_reward", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(
            f"reward.function: importing {file} raised {type(error).__name__}: {first_line(error)}. "
            f"Run `python {file}` to see where."
        ) from None
    function = getattr(module, attribute, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"reward.function: {file} has no function {attribute!r}. It has: {', '.join(names) or 'none'}.")
    try:
        inspect.signature(function).bind(**dict.fromkeys(_KEYWORDS))
    except TypeError as error:
        raise UserError(f"reward.function={name} must take the keywords {', '.join(_KEYWORDS)} ({error}).") from None
    return function
