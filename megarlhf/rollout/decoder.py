"""Decoding in bursts: the host sets a batch up, and the device runs several steps before the host reads the tokens."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarlhf.models.kernels import kernels
from megarlhf.parallel.device import to_device, token_alignment
from megarlhf.parallel.layout import round_up
from megarlhf.parallel.world import world
from megarlhf.rollout.decode_state import DecodeState
from megarlhf.rollout.model_runner import ModelRunner
from megarlhf.rollout.sampling import SampledTokens, SamplingParams, noise_keys, sample_tokens
from megarlhf.rollout.scheduler import Sequence
from megarlhf.rollout.stop_checker import StopChecker

BURST = {"cpu": 1, "cuda": 16}  # decoding steps. A sequence that finishes within a burst idles through the rest of it.
_NUM_VECTORS = 5  # the tensors of `DecodeState` besides the block table


def graph_batch_size(num_seqs: int) -> int:
    """Return the batch size of the CUDA graph that decodes `num_seqs` sequences.

    The sizes are the powers of two from 16 and, above 128, those halfway between. Up to 128 sequences, padding costs
    little, since reading the weights is most of the work.
    """
    power_of_two = max(1 << (num_seqs - 1).bit_length(), 16)
    halfway = power_of_two * 3 // 4
    if power_of_two > 128 and num_seqs <= halfway:
        return halfway
    return power_of_two


class _CapturedStep(NamedTuple):
    """A CUDA graph of one decoding step, and the tensor to which each replay writes the hidden states."""

    graph: torch.cuda.CUDAGraph
    hidden: Tensor


class Decoder:
    """Generates tokens for the running sequences.

    The model reads its inputs from buffers that never move, so that a CUDA graph of it can be replayed.
    """

    def __init__(self, runner: ModelRunner, sampling: SamplingParams, max_num_seqs: int, max_blocks: int) -> None:
        """`max_blocks` is the most that one sequence reads: its prompt's blocks and its own."""
        self.num_steps = 0  # so far
        self._runner = runner
        self._model = runner.model
        self._sampling = sampling
        self._stop_checker = StopChecker(runner.model.pretrained, sampling)
        self._has_states = runner.cache.has_states
        self._final_ids = to_device(sorted(self._stop_checker.final_ids), torch.long)
        batch_size = graph_batch_size(max_num_seqs)
        self._vectors = torch.zeros(_NUM_VECTORS, batch_size, dtype=torch.long, device=world().device)
        self._block_table = self._vectors.new_zeros(batch_size, max_blocks + 1)  # each ends with the null block
        self._graphs: dict[int, _CapturedStep] = {}  # by batch size
        self._graph_pool = torch.cuda.graph_pool_handle() if self._block_table.is_cuda else None
        self._needs_exact_top_p = False  # set for one burst, after top-p has run out of rounds

    def advance(self, sequences: list[Sequence], burst: int) -> list[Sequence]:
        """Add up to `burst` tokens to each sequence, and return those that have finished a turn or are suspended."""
        most_left = max((self._max_length(sequence) - len(sequence.tokens) for sequence in sequences), default=0)
        num_seqs, num_steps = self._model.mesh.max_across_ep(len(sequences), min(burst, most_left))
        self.num_steps += num_steps
        state = self._prepare_state(sequences, num_seqs)
        if not sequences:  # other DP ranks still need this one's experts
            for _ in range(num_steps):
                self._forward(state)
            return []

        exact_top_p = self._needs_exact_top_p or burst == 1  # after a single step, the host waits anyway
        sampled = self.run_burst(state, self._noise_keys(sequences, num_steps), exact_top_p)
        self._needs_exact_top_p = False
        tokens, log_probs, accepted = (values.T.tolist() for values in sampled)  # the host waits for the device here
        for index, sequence in enumerate(sequences):
            self._append_tokens(sequence, list(zip(tokens[index], log_probs[index], accepted[index], strict=True)))
        return [sequence for sequence in sequences if self._is_finished(sequence)]

    def run_burst(self, state: DecodeState, keys: Tensor, exact_top_p: bool) -> SampledTokens:
        """Run a burst: one decoding step for each row of the noise `keys`. They and the results are `[steps, seqs]`.

        Without `exact_top_p`, this never waits for the device.
        """
        vocabulary = self._model.vocabulary
        num_seqs = keys.shape[1]  # the rest of the batch is padding
        steps = []
        for step_keys in keys:
            hidden = self._forward(state)[:num_seqs]
            logits = vocabulary.logits(hidden, self._model.head_weight, self._sampling.temperature or 1.0)
            sampled = sample_tokens(logits, step_keys, vocabulary, self._sampling, exact_top_p)
            steps.append(sampled)
            state.tokens[:num_seqs] = sampled.tokens
            if self._has_states:  # an episode goes on from the state at its turn's end, so nothing more is fed to that
                has_ended = (sampled.tokens[:, None] == self._final_ids).any(1)
                state.state_slots[:num_seqs].masked_fill_(has_ended, self._runner.cache.null_state_slot)
            # A sequence that has reached its limit keeps writing to the slot after its last, which no token owns.
            state.num_generated[:num_seqs].add_(1).clamp_(max=self._sampling.max_tokens)
        return SampledTokens(*(torch.stack(values) for values in zip(*steps, strict=True)))

    def _append_tokens(self, sequence: Sequence, sampled: list[tuple[int, float, bool]]) -> None:
        """Append a burst's tokens to a sequence, up to its end or to the first token that top-p has not accepted."""
        for step, (token, log_prob, accepted) in enumerate(sampled, 1):
            if not math.isfinite(log_prob):
                raise FloatingPointError("The model's logits are not finite. Check its weights and the learning rate.")
            if not accepted:  # the next burst samples this position again, with the same noise
                self._needs_exact_top_p = True
                sequence.is_state_ahead = self._has_states
                return
            sequence.tokens.append(token)
            sequence.log_probs.append(log_prob)
            sequence.has_stopped = self._stop_checker.stops(sequence.current_turn)
            if self._is_finished(sequence):
                sequence.is_suspended = not sequence.has_stopped and len(sequence.tokens) < self._sampling.max_tokens
                only_host_saw_end = sequence.has_stopped and token not in self._stop_checker.final_ids  # a stop string
                sequence.is_state_ahead = self._has_states and only_host_saw_end and step < len(sampled)
                return

    def _is_finished(self, sequence: Sequence) -> bool:
        return sequence.has_stopped or len(sequence.tokens) == self._max_length(sequence)

    def _max_length(self, sequence: Sequence) -> int:
        return min(self._sampling.max_tokens, sequence.suspends_at)

    def _prepare_state(self, sequences: list[Sequence], num_seqs: int) -> DecodeState:
        """Copy the sequences' inputs to the device's buffers, padded to a batch of at least `num_seqs`."""
        if kernels().cuda_graphs:
            batch_size = graph_batch_size(num_seqs)
            table_width = self._block_table.shape[1]
        else:
            batch_size = num_seqs
            table_width = 1 + max((len(seq.request.blocks) + len(seq.blocks) for seq in sequences), default=0)
        batch_size = round_up(batch_size, token_alignment())

        cache = self._runner.cache
        vectors = np.zeros((batch_size, _NUM_VECTORS), np.int64)
        vectors[:, -1] = cache.null_state_slot
        host_table = np.full((batch_size, table_width), cache.null_block, np.int64)
        for index, sequence in enumerate(sequences):
            request = sequence.request
            lengths = request.num_prefilled, len(sequence.tokens)
            vectors[index] = sequence.next_input, *lengths, request.last_position, self._runner.state_slot_of(sequence)
            blocks = request.blocks + sequence.blocks
            host_table[index, : len(blocks)] = blocks

        on_device = self._vectors[:, :batch_size].copy_(to_device(vectors).T)
        tokens, num_prefilled, num_generated, first_position, state_slots = on_device
        block_table = self._block_table[:batch_size, :table_width].copy_(to_device(host_table))
        return DecodeState(tokens, num_prefilled, num_generated, block_table, first_position, state_slots)

    def _noise_keys(self, sequences: list[Sequence], num_steps: int) -> Tensor:
        """Return the keys of a burst's noise, `[steps, seqs]`: hashes of seed, step, prompt, sample and position."""
        seed = self._sampling.seed
        counters = torch.tensor(
            [(seed, *seq.request.noise_counters, seq.sample_index, len(seq.tokens)) for seq in sequences]
        )
        counters = counters.repeat(num_steps, 1, 1)
        counters[:, :, -1] += torch.arange(num_steps)[:, None]  # the position in the response
        return to_device(noise_keys(counters.flatten(0, 1)).view(num_steps, -1))

    def _forward(self, state: DecodeState) -> Tensor:
        """Run the model for one decoding step, by a CUDA graph where that is possible, and return the hidden states.

        A batch size's first step runs eagerly, which compiles what it needs, and is then captured.
        """
        batch_size = len(state.tokens)
        if captured := self._graphs.get(batch_size):
            captured.graph.replay()
            return captured.hidden
        hidden = self._runner.decode(state)
        if kernels().cuda_graphs and hidden.is_cuda and self._model.capturable:
            graph = torch.cuda.CUDAGraph()
            # Thread-local, because NCCL's watchdog thread goes on asking CUDA about earlier work.
            with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
                self._graphs[batch_size] = _CapturedStep(graph, self._runner.decode(state))
        return hidden
