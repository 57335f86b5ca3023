"""From logged responses to `Response`s: tokenised, cut to `data.max_response_length`, and with any logged log-probs.

Every logged `Response` is made here. Its loss mask holds the tokens that the model would write in the trained turns.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from megarlhf.config.schema import Config
from megarlhf.config.tasks import Part
from megarlhf.data import chat
from megarlhf.data.branching import EncodedTurn, FittedResponse, common_length, fit_turns
from megarlhf.data.chat_template import ChatTemplate
from megarlhf.data.columns import Columns
from megarlhf.data.findings import FindingKind, Findings
from megarlhf.data.group import Group, share_prefix
from megarlhf.data.labels import read_per_token
from megarlhf.data.logged_responses import LoggedResponses, turn_spans
from megarlhf.data.long_texts import NeededTokens
from megarlhf.data.messages import Messages
from megarlhf.data.needs import Need
from megarlhf.data.prompt_encoder import EncodedPrompt
from megarlhf.data.response import Response
from megarlhf.data.response_text import response_decoder
from megarlhf.data.trained_turns import trained_indices
from megarlhf.data.turn_encoder import TurnEncoder, as_raw_text
from megarlhf.data.turn_text import split_reasoning
from megarlhf.errors import UserError

_MAX_LOG_PROB = 1e-4  # 0, and room for rounding
_MIN_LOG_PROB = -3.4028234663852886e38  # fp32's lowest number


class EncodedResponses(NamedTuple):
    """A row's responses as a model reads them. Each list has an entry for each response."""

    group: Group  # each of its responses is a `Response`
    truncated: list[bool]  # whether it was cut at the length limit
    turn_texts: list[list[str]]  # the text of each turn that is trained on


class ResponseEncoder:
    """Tokenises logged responses as a policy would have sampled them, or as a reward model will read them."""

    def __init__(self, config: Config, need: Need, codec: chat.Codec, findings: Findings) -> None:
        self._codec = codec
        self._findings = findings
        self._max_length = config.data.max_response_length
        self._turn_encoder = TurnEncoder(codec, self._max_length, findings)
        self._for_reward_model = config.has(Part.REWARD_MODEL)
        # Only offline PPO's training has importance weights, and passes rewards back along a response.
        self._reads_log_probs = config.has(Part.OFFLINE_PPO_LOSS) and need != "any"
        self._needs_turns_in_order = self._reads_log_probs

    def encode(
        self, prompt: EncodedPrompt, logged: LoggedResponses, columns: Columns, origin: str
    ) -> EncodedResponses | FindingKind:
        """Return the group of a prompt and its logged responses, or the reason for which the row must be dropped."""
        has_vision = self._codec.images is not None
        trained = [
            trained_indices(continuation, has_vision, bool(ids))
            for continuation, ids in zip(logged.continuations, logged.sampled_ids, strict=True)
        ]
        if not all(trained):
            return FindingKind.NO_TRAINED_TURN
        if self._for_reward_model:
            return self._encode_for_reward_model(prompt, logged, trained, origin)
        return self._encode_for_policy(prompt, logged, trained, columns, origin)

    def _encode_for_policy(
        self, prompt: EncodedPrompt, logged: LoggedResponses, trained: list[list[int]], columns: Columns, origin: str
    ) -> EncodedResponses | FindingKind:
        """Return the responses with a loss mask. The group's prompt is the start that all turns' contexts share."""
        log_probs_column = columns.name("logprobs")
        log_probs_cell = columns.get("logprobs") if self._reads_log_probs else None
        all_log_probs = read_per_token(log_probs_cell, len(trained), log_probs_column)
        # Logged log-probs are checked against a response's full length, so all of it must then be tokenised.
        whole = log_probs_cell is not None
        all_turns = [
            self._sampled_turns(prompt, continuation, ids, mask)
            if ids
            else self._encode_turns(prompt, continuation, indices, origin, whole)
            for continuation, indices, ids, mask in zip(
                logged.continuations, trained, logged.sampled_ids, logged.sampled_masks, strict=True
            )
        ]
        later_contexts = [turn.context for turns in all_turns for turn in turns if turn.context is not prompt.ids]
        prompt_length = min((common_length(prompt.ids, ids) for ids in later_contexts), default=len(prompt.ids))
        if not prompt_length:
            raise UserError("the chat template starts the conversation otherwise at each turn. Set data.train_on=last.")

        fitted: list[FittedResponse] = []
        for turns, log_probs, ids in zip(all_turns, all_log_probs, logged.sampled_ids, strict=True):
            fit = fit_turns(turns, prompt_length, self._max_length)
            if fit is None:
                return FindingKind.NO_TURN_FITS
            self._codec.check_ids(fit.response.tokens, "a response")
            if fit.response.branches and self._needs_turns_in_order:
                raise UserError(
                    "the chat template rewrites this conversation's earlier turns, and offline PPO needs an episode as "
                    "one sequence. Give its sampled ids in 'response_ids' and 'response_mask', or set "
                    "model.chat_template to one that only appends, or data.train_on=last."
                )
            if log_probs and len(turns) > 1 and not ids:
                raise UserError(
                    f"column {log_probs_column!r} is for a response of several turns. Give their ids in 'response_ids' "
                    "and 'response_mask', or leave the log-probs out."
                )
            if log_probs:
                self._check_log_probs(log_probs, ids or turns[-1].tokens, log_probs_column)
                fit = fit._replace(response=_with_log_probs(fit.response, log_probs))
            fitted.append(fit)

        turn_texts = [
            [
                self._text_of(continuation, index, turn)
                for index, turn in zip(indices, turns[: fit.num_turns], strict=False)
            ]
            for continuation, indices, turns, fit in zip(logged.continuations, trained, all_turns, fitted, strict=True)
        ]
        group = Group(prompt.ids[:prompt_length], [fit.response for fit in fitted])
        return EncodedResponses(group, [fit.truncated for fit in fitted], turn_texts)

    def _encode_turns(
        self, prompt: EncodedPrompt, continuation: Messages, trained: list[int], origin: str, whole: bool
    ) -> list[EncodedTurn]:
        """Return the tokens that would give each trained turn."""
        turns = list(self._turn_encoder.encode(prompt, continuation, trained, origin, whole))
        for turn in turns:
            self._codec.check_ids(turn.tokens, "a response")
        return turns

    def _sampled_turns(
        self, prompt: EncodedPrompt, continuation: Messages, sampled_ids: list[Any], mask: list[Any] | None
    ) -> list[EncodedTurn]:
        """Return the tokens that were sampled: one turn, or the turns of an episode that its mask marks."""
        if mask is None and len(continuation) > 1:
            raise UserError(
                "column 'response_ids' holds one turn, and the response has several. Set data.train_on=last, or mark "
                "the turns among the ids in 'response_mask'."
            )
        if any(token != int(token) for token in sampled_ids):
            raise UserError("column 'response_ids' must hold whole numbers.")
        self._codec.check_ids(sampled_ids, "column 'response_ids'")
        ids = list(map(int, sampled_ids))
        return [
            EncodedTurn(prompt.ids + ids[:start] if start else prompt.ids, ids[start:end])
            for start, end in turn_spans(mask or [1] * len(ids))
        ]

    def _text_of(self, continuation: Messages, index: int, turn: EncodedTurn) -> str:
        """Return a turn's text as a reward function gets it: with any reasoning and calls, as if it were sampled."""
        message = continuation[index]
        if "reasoning_content" not in message and "tool_calls" not in message:
            return message["content"]
        return response_decoder(self._codec.tokenizer).decode(turn.tokens[:-1])

    def _encode_for_reward_model(
        self, prompt: EncodedPrompt, logged: LoggedResponses, trained: list[list[int]], origin: str
    ) -> EncodedResponses:
        """Tokenise the prompt with each response, as in scoring. The group's prompt is the start that all share."""
        codec = self._codec
        needed = NeededTokens(first=len(prompt.ids) + self._max_length)
        sequences = []
        for continuation in logged.continuations:
            response: str | Messages = continuation
            if isinstance(prompt.content, str):
                response = as_raw_text(continuation)
            else:
                self._check_reward_model_reads_all([*prompt.content, *continuation], prompt, origin)
            ids = chat.encode_for_scoring(codec.tokenizer, prompt.content, response, None, needed, prompt.variables).ids
            sequences.append(chat.without_pads(ids, codec.pad_id))
            codec.check_ids(sequences[-1], "a response")

        uncut = share_prefix(sequences, within=prompt.ids)
        keeps_turn_end = not isinstance(prompt.content, str)
        responses = [Response(self._truncate_for_scoring(ids, keeps_turn_end)) for ids in uncut.responses]
        truncated = [len(ids) > self._max_length for ids in uncut.responses]
        turn_texts = [
            [continuation[index]["content"] for index in indices]
            for continuation, indices in zip(logged.continuations, trained, strict=True)
        ]
        return EncodedResponses(Group(uncut.prompt, responses), truncated, turn_texts)

    def _check_reward_model_reads_all(self, conversation: Messages, prompt: EncodedPrompt, origin: str) -> None:
        """Refuse a conversation of which the template leaves a turn out, and count a last turn that it shortens."""
        template = ChatTemplate.of(self._codec.tokenizer)
        template.check_writes_all(conversation, prompt.variables)
        turn = split_reasoning(conversation[-1], template)
        if conversation[0]["role"] == "system" and template.writes_system_only_in_prompts:
            self._findings.add(FindingKind.SYSTEM_NOT_SHOWN, origin)
        if turn.reasoning or "tool_calls" in conversation[-1]:
            rendered = template.render(conversation, prompt.variables, add_generation_prompt=False)
            if turn.reasoning.strip() not in rendered or turn.text.strip() not in rendered:
                self._findings.add(FindingKind.PARTLY_SHOWN, origin)

    def _truncate_for_scoring(self, ids: Sequence[int], keeps_turn_end: bool) -> list[int]:
        """Cut a response to the length limit. A score is read after the chat template's last marker, so that stays."""
        if len(ids) <= self._max_length:
            return list(ids)
        turn_end = chat.turn_end(ids, self._codec.eos_ids) if keeps_turn_end else []
        start = ids[: max(self._max_length - len(turn_end), 0)]
        return [*start, *turn_end][-self._max_length :]

    def _check_log_probs(self, log_probs: list[Any], ids: Sequence[int], column: str) -> None:
        """Refuse log-probs that are out of range, or are not one for each token, with or without the final EOS."""
        if max(log_probs) > _MAX_LOG_PROB:
            raise UserError(f"column {column!r} holds {max(log_probs)}, and a log-prob is at most 0.")
        if min(log_probs) < _MIN_LOG_PROB:
            raise UserError(f"column {column!r} holds {min(log_probs):g}, which is not finite in fp32. Clamp it.")
        length_without_eos = len(ids) - 1 if ids[-1] in self._codec.eos_ids else len(ids)
        if len(log_probs) not in (len(ids), length_without_eos):
            raise UserError(
                f"column {column!r} has {len(log_probs)} log-probs for a response of {len(ids)} tokens, EOS included. "
                "Give the sampled ids in 'response_ids', or leave the log-probs out."
            )


def _with_log_probs(response: Response, log_probs: list[Any]) -> Response:
    """Return a response with its logged log-probs. A log may lack that of the final EOS, which is then unknown."""
    known = [float(log_prob) for log_prob in log_probs[: len(response)]]
    unknown = [np.nan] * (len(response) - len(known))
    return replace(response, log_probs=np.array(known + unknown))
