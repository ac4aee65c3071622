import gc

import pytest

from headrace.api.responses.run import ResponseRun

pytestmark = pytest.mark.anyio


async def test_an_ended_response_is_freed_without_the_collector(ws):
    """Hundreds that end together would otherwise make one long pause for every stream."""

    def runs():
        return sum(type(each) is ResponseRun for each in gc.get_objects())

    gc.disable()
    try:
        before = runs()
        for _ in range(5):
            await ws.response.create(input="hi", max_output_tokens=2)
            while (await ws.recv()).type != "response.incomplete":
                pass
        assert runs() - before <= 1  # The last may still be on its way out.
    finally:
        gc.enable()
