"""The part that runs `algorithm.adv_estimator` on a batch."""

from torch import Tensor

from megarlhf.algorithms.advantages import AdvantageInputs, explained_variance
from megarlhf.algorithms.custom_estimator import CustomEstimator, get_estimator
from megarlhf.algorithms.equal_scores import merge_equal_scores
from megarlhf.config.schema import Config
from megarlhf.monitoring.speed import timed
from megarlhf.tasks.batch import Batch


class AdvantageEstimator:
    """Estimates advantages on the host. Each rank takes its share of the groups, but a user's function gets all."""

    def __init__(self, config: Config) -> None:
        self._config = config.algorithm
        self._estimator = get_estimator(config.algorithm.adv_estimator)

    def estimate(self, batch: Batch) -> Tensor:
        """Return each trained token's advantage, from `batch.token_rewards` and any `batch.values`."""
        assert batch.token_rewards is not None and batch.scores is not None
        with timed(batch.metrics, "adv"):
            share = batch.share
            scores = merge_equal_scores(batch.scores, batch.ragged)
            if isinstance(self._estimator, CustomEstimator):
                values = None if batch.values is None else share.gather_tokens(batch.values)
                inputs = AdvantageInputs(share.gather_tokens(batch.token_rewards), scores, batch.ragged, values)
                return share.of_tokens(self._run(inputs, batch))
            own_scores = share.of_responses(scores)
            inputs = AdvantageInputs(
                batch.token_rewards, own_scores, share.ragged, batch.values, share.gather_responses
            )
            return self._run(inputs, batch)

    def _run(self, inputs: AdvantageInputs, batch: Batch) -> Tensor:
        outputs = self._estimator(inputs, self._config)
        if inputs.values is not None and outputs.returns_for_metrics is not None:
            batch.metrics["critic/vf_explained_var"] = explained_variance(outputs.returns_for_metrics, inputs)
        return outputs.advantages
