"""Scores from a reward function, a built-in one or the user's."""

from collections.abc import Sequence

from megarlhf.config.sections.reward import RewardConfig
from megarlhf.data.episode import Episode, text_of
from megarlhf.data.examples import Prompt
from megarlhf.data.lazy_list import LazyList
from megarlhf.errors import UserError
from megarlhf.rewards import built_in
from megarlhf.rewards.built_in import BUILT_IN
from megarlhf.rewards.caller import BatchCaller, FallbackScore, count_workers
from megarlhf.rewards.calls import Call, RewardFunction
from megarlhf.rewards.results import ScoreDict
from megarlhf.rewards.scorer import PromptAndResponse, source_is_file_name


class FunctionScorer:
    """Scores responses with `reward.function`. Every rank passes the same ones, and gets all their scores."""

    def __init__(self, settings: RewardConfig) -> None:
        name = settings.function
        if name and name not in BUILT_IN and ".py:" not in name:
            raise UserError(
                f"reward.function={name} is not valid. Choose from: {', '.join(BUILT_IN)}, or file.py:name."
            )
        self._name = name
        num_workers = count_workers(settings)
        self._caller = BatchCaller(
            RewardFunction(name, settings.function_kwargs or {}),
            settings,
            num_workers=num_workers,
            subjects="responses",
            on_timeout=FallbackScore(settings.timeout_score, f"get reward.timeout_score={settings.timeout_score:g}"),
            on_failure=FallbackScore(settings.failure_score, f"get reward.failure_score={settings.failure_score:g}"),
            times_plain_calls=num_workers > 0,  # in the rank it may be waiting at a breakpoint
        )

    @property
    def counts(self) -> dict[str, float]:
        """The last batch's numbers of timeouts and failures."""
        return self._caller.counts

    def set_full_batch_size(self, num_responses: int) -> None:
        """Measure a smaller batch's failures and timeouts against so many responses."""
        self._caller.full_batch_size = num_responses

    def check(self, prompt: Prompt) -> None:
        """Refuse a row that cannot be scored. This runs before the first step."""
        built_in.check_row(self._name, prompt.data_source, prompt.ground_truth, source_is_file_name(prompt))

    def begin(self, pairs: Sequence[PromptAndResponse]) -> None:
        """Start the workers on the pairs that this scorer will next be called with, and return at once."""
        self._caller.begin(_as_calls(pairs))

    def __call__(self, pairs: Sequence[PromptAndResponse]) -> list[ScoreDict]:
        """Return each response's score and extras."""
        return self._caller.run(_as_calls(pairs))


def _as_calls(pairs: Sequence[PromptAndResponse]) -> Sequence[Call]:
    def call_at(index: int) -> Call:
        prompt, response = pairs[index]
        return Call(
            prompt.origin,
            (text_of(response),),
            prompt.data_source,
            prompt.ground_truth,
            prompt.extra_info,
            prompt.images,
            prompt.content,
            response if isinstance(response, Episode) else None,
        )

    return LazyList(len(pairs), call_at)
