"""The stream of a request that runs in this process."""

from functools import partial

from headrace.errors import GenerationError
from headrace.interface import MAX_UNREAD_TOKENS
from headrace.pipeline import Pipeline
from headrace.requests.buffered_stream import BufferedStream
from headrace.requests.choice import Choice
from headrace.requests.waker import Waker
from headrace.results import Delta
from headrace.scheduling.step import StepOutput
from headrace.signals import Signal


class LocalStream(BufferedStream):
    def __init__(
        self, pipeline: Pipeline, waker: Waker, prompt_ids: list[int], choices: list[Choice]
    ) -> None:
        super().__init__(prompt_ids, len(choices), Signal(waker.wake_soon))
        self._pipeline = pipeline
        self._choices = choices
        for choice in choices:
            self._pipeline.receivers[choice.sequence.key] = partial(self._accept, choice)
            self._pipeline.scheduler.add(choice.sequence)

    def abort(self) -> None:
        for choice in self._unfinished():
            try:
                choice.finish("abort")
            except Exception as error:
                return self.fail(_text_error(error))
            self._offer(choice)

    def _accept(self, choice: Choice, output: StepOutput) -> None:
        if output.end == "error":
            reason = "the model's logits are not finite, or the settings allow no token at all"
            if (grammar := choice.sequence.grammar) and grammar.error:
                reason = f"the grammar failed: {grammar.error}"
            return self.fail(GenerationError(reason))
        try:
            choice.accept(output)
        except Exception as error:  # This runs in the output stage, which all requests share.
            return self.fail(_text_error(error))
        if choice.unread_ids or choice.finish_reason:
            self._offer(choice)

    def _offer(self, choice: Choice) -> None:
        if choice.finish_reason:
            self._remove(choice)
        elif len(choice.unread_ids) >= MAX_UNREAD_TOKENS:
            self._pipeline.scheduler.set_paused(choice.sequence, True)
        self._publish(choice.index, choice.finish_reason is not None)

    def _take(self, index: int) -> tuple[Delta, int]:
        choice = self._choices[index]
        self._pipeline.scheduler.set_paused(choice.sequence, False)
        reasoning_tokens = choice.unread_reasoning_tokens
        return choice.take_unread(), reasoning_tokens

    def _cached_tokens(self) -> int:
        return self._choices[0].sequence.cached_tokens

    def _grant(self, tokens: int) -> None:
        for choice in self._unfinished():
            self._pipeline.scheduler.credit(choice.sequence, tokens)

    def _release(self) -> None:
        for choice in self._unfinished():
            self._remove(choice)

    def _remove(self, choice: Choice) -> None:
        """The one way out, finished or not."""
        del self._pipeline.receivers[choice.sequence.key]
        self._pipeline.scheduler.abort(choice.sequence.key)

    def _unfinished(self) -> list[Choice]:
        return [self._choices[index] for index in self._generating]


def _text_error(cause: Exception) -> GenerationError:
    error = GenerationError(f"the output could not be turned into text: {cause!r}")
    error.__cause__ = cause
    return error
