"""The way in: refuses what the queue has no room for, and prepares the rest off the loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from headrace.chat.prompt import Chat, Prompt
from headrace.errors import EngineError, GenerationError, InvalidRequest, OverloadedError
from headrace.loading import LoadedModel
from headrace.requests.admission import admit
from headrace.requests.choice import Choice
from headrace.sampler.grammar_trial import GrammarTooCostly
from headrace.sampler.params import SamplingParams
from headrace.scheduling.scheduler import Scheduler

# More would only take cores from the device. The host's own worker threads are left to the host.
TOKENIZING_THREADS = 4
# These mostly wait for a trial, and a simple grammar should not queue behind a few costly ones.
GRAMMAR_THREADS = 16
# Checking this many token ids takes the loop less time than handing them to a thread and back.
_FEW_IDS = 512


class Intake:
    def __init__(self, model: LoadedModel, scheduler: Scheduler, max_waiting: int) -> None:
        self._model = model
        self._scheduler = scheduler
        self._max_waiting = max_waiting
        self._preparing = 0
        self._closed = False
        # Not anyio's: it frees a cancelled call's place while the call runs on, so callers that
        # come and go could start any number of threads.
        self._plain = ThreadPoolExecutor(TOKENIZING_THREADS, "headrace-tokenize")
        self._constrained = ThreadPoolExecutor(GRAMMAR_THREADS, "headrace-grammar")

    async def prepare(
        self, prompt: Prompt, params: SamplingParams, window: int | None
    ) -> tuple[list[int], list[Choice]]:
        """The choices must reach the pipeline before the next await, to keep their places."""
        if not isinstance(params, SamplingParams):
            kind = type(params).__name__
            raise InvalidRequest(f"params is a {kind}, not SamplingParams", "params")
        self._check_room(params.n)
        if _is_trivial(prompt, params):
            return self._admit(prompt, params, window)
        tools = prompt.tools if isinstance(prompt, Chat) else None
        has_grammar = params.format_field or (isinstance(tools, list | tuple) and tools)
        threads = self._constrained if has_grammar else self._plain
        self._preparing += params.n
        try:
            return await asyncio.wrap_future(threads.submit(self._admit, prompt, params, window))
        finally:
            self._preparing -= params.n

    def close(self) -> None:
        self._closed = True
        self._plain.shutdown(wait=False)
        self._constrained.shutdown(wait=False)

    def _check_room(self, choices: int) -> None:
        waiting = len(self._scheduler.waiting) + self._preparing
        room = self._max_waiting + self._scheduler.vacancies - waiting
        # A request too large for the whole queue gets in when none waits, or it never would.
        is_first = room > 0 and not waiting
        if choices > room and not is_first:
            raise OverloadedError(
                f"the queue is full, at max_waiting {self._max_waiting}: try again shortly"
            )

    def _admit(
        self, prompt: Prompt, params: SamplingParams, window: int | None
    ) -> tuple[list[int], list[Choice]]:
        if self._closed:
            raise EngineError("the engine is closed")
        try:
            return admit(self._model, prompt, params, window)
        except InvalidRequest:
            raise
        except GrammarTooCostly as error:
            raise InvalidRequest(str(error), error.param) from None
        except Exception as error:
            raise GenerationError(f"the request could not be prepared: {error!r}") from error


def _is_trivial(prompt: Prompt, params: SamplingParams) -> bool:
    is_ids = type(prompt) is list and 0 < len(prompt) <= _FEW_IDS and type(prompt[0]) is int
    return (
        is_ids and params.n == 1 and not (params.format_field or params.logit_bias or params.stop)
    )
