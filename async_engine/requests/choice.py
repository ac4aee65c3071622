"""Turns one sequence's outputs into what its reader has yet to see."""

from headrace.chat.parser import ReplyParser
from headrace.chat.reply import ReplyShape
from headrace.chat.tokenizer import Tokenizer
from headrace.results import Delta, FinishReason, Logprob, Part
from headrace.sampler.params import SamplingParams
from headrace.sampler.rows import Scores
from headrace.scheduling.sequence import TokenSequence
from headrace.scheduling.step import StepOutput
from headrace.text.stream import TextStream


class Choice:
    def __init__(
        self,
        index: int,
        sequence: TokenSequence,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        reply: ReplyShape | None = None,
    ) -> None:
        """A new reply starts a text of its own. Other output continues its prompt."""
        self.index = index
        self.sequence = sequence
        self.finish_reason: FinishReason | None = None
        self.unread_ids: list[int] = []
        self.unread_reasoning_tokens = 0
        self._stop_reason: str | int | None = None
        self._generated = 0
        self._unread_text: list[str] = []
        self._unread_logprobs: list[Logprob] | None = None if params.logprobs is None else []
        self._prompt_logprobs: list[Logprob | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )
        self._labeller = self._text = self._parser = None
        if tokenizer and params.detokenize:
            self._labeller = None if params.logprobs_as_token_ids else tokenizer
            self._parser = ReplyParser(reply) if reply else None
            self._text = TextStream(
                tokenizer,
                () if reply and not reply.continued else sequence.tokens,
                stop=params.stop_strings,
                skip_special_tokens=params.skip_special_tokens,
                listener=self._parser.feed if self._parser else None,
            )

    def accept(self, output: StepOutput) -> None:
        if self._prompt_logprobs is not None:
            for scores in output.prompt_scores:
                token_id = self.sequence.tokens[len(self._prompt_logprobs)]
                self._prompt_logprobs.append(self._logprob(token_id, scores))
        if output.token_id is not None:
            self._generated += 1
            # What can raise comes first, so that ids, logprobs and text stay in step.
            logprob = self._logprob(output.token_id, output.scores) if output.scores else None
            if self._text and output.end != "stop":
                may_stop = self._generated > self.sequence.min_tokens
                was_reasoning = self._is_reasoning
                self._unread_text.append(self._text.push(output.token_id, may_stop))
                self.unread_reasoning_tokens += was_reasoning or self._is_reasoning
            self.unread_ids.append(output.token_id)
            if logprob and self._unread_logprobs is not None:
                self._unread_logprobs.append(logprob)
            if output.end == "stop":
                return self.finish("stop", output.token_id)
            if output.end == "complete" or (self._text and self._text.stopped_at is not None):
                return self.finish("stop")
        if output.end == "length":
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        if self._text:
            self._unread_text.append(self._text.flush())
            if self._parser:
                self._parser.finish()
            # The mark for an unfinished character can complete a stop string too.
            if self._text.stopped_at is not None and reason != "abort":
                reason, stop_reason = "stop", self._text.stopped_at
        self.finish_reason, self._stop_reason = reason, stop_reason

    def take_unread(self) -> Delta:
        if self._parser:
            parts = self._parser.take()
            text = "".join(part.text for part in parts if part.kind == "text")
        else:
            text = "".join(self._unread_text)
            parts = (Part("text", text),) if text else ()
        delta = Delta(
            self.index,
            text,
            self.unread_ids,
            self._unread_logprobs,
            self.finish_reason,
            self._stop_reason,
            self._prompt_logprobs,
            parts,
        )
        self._unread_text.clear()
        self.unread_ids, self.unread_reasoning_tokens, self._prompt_logprobs = [], 0, None
        if self._unread_logprobs is not None:
            self._unread_logprobs = []
        return delta

    @property
    def _is_reasoning(self) -> bool:
        return self._parser is not None and self._parser.is_reasoning

    def _logprob(self, token_id: int, scores: Scores) -> Logprob:
        values = [logprob for _, logprob in scores.top]
        top = tuple(
            Logprob(other, logprob, values.index(logprob) + 1, *self._label(other))
            for other, logprob in scores.top
        )
        token, token_bytes = self._label(token_id)
        return Logprob(token_id, scores.logprob, scores.rank, token, token_bytes, top)

    def _label(self, token_id: int) -> tuple[str, bytes] | tuple[None, None]:
        return self._labeller.label(token_id) if self._labeller else (None, None)
