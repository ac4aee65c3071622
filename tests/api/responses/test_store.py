"""What is kept, for whom, and at what cost."""

import gc
import tracemalloc
from array import array
from itertools import chain, pairwise
from types import SimpleNamespace

import anyio
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.api.body_budget import Account, BodyBudget, Claim
from headrace.api.response_settings import ResponseSettings
from headrace.api.responses.service import Service
from headrace.api.responses.store import Scope
from headrace.api.responses.token_edit import TokenEdit
from headrace.api.served_model import ServedModel
from tests.api.responses.stage import WORDS, create, respond, response_to, retrieve
from tests.support.fake_device import until

pytestmark = pytest.mark.anyio


def service_of(stage, **settings):
    served = ServedModel("model", ResponseSettings(**settings))
    served.attach(stage.engine)
    return Service(served, anyio.Event())


async def add(service, parent_id=None, **fields):
    body = {"input": WORDS} | fields | ({"previous_response_id": parent_id} if parent_id else {})
    run, claim = service.new_run(Scope(), body), Claim(Account(BodyBudget(1)))
    return (await service.respond(run, claim, None)).id


async def test_store_false_is_seen_by_its_own_socket_alone(stage, sdk, ws):
    private = await response_to(ws, input="Hi", store=False, stream_id="a")
    over_http = await create(sdk, input="Hi", store=False)
    child = await response_to(ws, input="More", store=False, previous_response_id=private.id)
    assert child.status == "completed"

    async with sdk.responses.connect() as other:
        for unseen in (private, over_http):
            [refusal] = await respond(other, input="More", previous_response_id=unseen.id)
            assert refusal.error.code == "previous_response_not_found"
            [refusal] = await respond(other, "resume", response_id=unseen.id)
            assert refusal.error.code == "response_not_found"
            with pytest.raises(openai.NotFoundError):
                await retrieve(sdk, unseen.id)


async def test_a_closed_socket_gives_back_what_it_alone_could_see(stage, monkeypatch):
    service = service_of(stage)
    monkeypatch.setattr("headrace.api.responses.routes.Service", lambda *_: service)
    async with stage.serve() as sdk:
        await create(sdk, input="Hi", store=False)
        assert service.store.used_bytes == 0
        async with sdk.responses.connect() as socket:
            await respond(socket, input="Hi", store=False)
            assert service.store.used_bytes > 0
        await until(lambda: service.store.used_bytes == 0)


async def test_each_turn_and_each_fork_costs_the_same_however_long_the_chain(stage):
    service = service_of(stage)
    last, sizes = None, []
    for _ in range(20):
        last = await add(service, last, max_output_tokens=1)
        sizes.append(service.store.used_bytes)
    for _ in range(2):
        await add(service, last, max_output_tokens=1)
        sizes.append(service.store.used_bytes)

    costs = [after - before for before, after in pairwise(sizes)]
    assert min(costs) > len(WORDS)
    # Three numbers in `usage` gain up to two digits each.
    assert max(costs) - min(costs) <= 3 * 2


async def test_instructions_that_change_each_turn_do_not_make_it_hold_the_whole_prompt(stage):
    service = service_of(stage)
    last = await add(service, input=" ".join(map(str, range(500))), instructions="It is noon.")
    for hour in range(1, 4):
        before = service.store.used_bytes
        last = await add(service, last, instructions=f"It is {hour} o'clock.")
        assert service.store.used_bytes - before < 4 * len(stage.prompts[0])


RUNS = st.lists(st.sampled_from([[0] * 40, [256], [1, 65536], [*range(50)], [*range(99, 0, -1)]]))


@given(RUNS, RUNS)
def test_an_edit_gives_back_exactly_the_ids_it_was_made_from(old_runs, new_runs):
    ids, wanted = (array("i", chain(*runs)) for runs in (old_runs, new_runs))
    TokenEdit.between(ids, wanted).apply(ids)
    assert ids == wanted


async def test_deleted_ancestors_still_count_and_still_speak_until_the_last_child_goes(stage):
    service = service_of(stage)
    store, text = service.store, "long " * 1000
    root = await add(service, input=text)
    children = [await add(service, root) for _ in range(2)]

    store.delete(root)
    store.delete(children[0])
    grandchild = await add(service, children[1])
    store.delete(children[1])

    assert stage.turns[0] == ("user", text)
    assert store.used_bytes > len(text) + 4 * 1000
    store.delete(grandchild)
    assert store.used_bytes == 0


async def test_the_least_recently_used_go_first_and_a_giant_pushes_out_none(stage):
    service = service_of(stage, store_bytes=20_000)
    store = service.store
    root = await add(service)
    forks = []
    for _ in range(12):
        forks.append(await add(service, root))
        assert store.used_bytes <= 20_000
    before = store.used_bytes
    giant = await add(service, metadata={"padding": "x" * 20_000})

    kept = [bool(store.find(each, None)) for each in (root, forks[0], forks[-1], giant)]
    assert kept == [True, False, True, False]
    assert store.used_bytes == before


async def test_an_idle_server_forgets_old_responses(stage, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("headrace.api.responses.store.time", clock)
    service = service_of(stage, store_seconds=0.02)
    last = await add(service)
    await anyio.sleep(0.05)  # The timer fires, and must find that no time has passed.
    assert service.store.find(last, None)
    clock.monotonic = lambda: 0.02

    await until(lambda: service.store.used_bytes == 0)
    assert not service.store.find(last, None)


@pytest.mark.parametrize("fields", [{}, {"top_logprobs": 3, "return_token_ids": True}])
async def test_the_count_covers_the_memory_that_is_really_held(stage, fields):
    service = service_of(stage)
    tracemalloc.start()
    try:
        stage.say(*[WORDS] * 4)
        ids = [None]
        for _ in range(4):
            ids.append(await add(service, ids[-1], **fields))
        gc.collect()
        counted, before = service.store.used_bytes, tracemalloc.get_traced_memory()[0]
        for response_id in ids[1:]:
            service.store.delete(response_id)
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()

    assert counted / 2 < freed <= counted
