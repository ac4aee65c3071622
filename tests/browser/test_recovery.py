import pytest
from playwright.async_api import expect

from headrace.api.access import Access
from headrace.api.app import listening
from headrace.api.served_model import ServedModel
from tests.support.fake_device import FAIL
from tests.support.server import serving

pytestmark = pytest.mark.anyio

# Keeps the page's socket where a test can close it.
NOTE_SOCKET = """
    window.WebSocket = class extends WebSocket {
        constructor(...given) { super(...given); window.socket = this; }
    }
"""


async def test_a_socket_that_drops_in_a_reply_is_opened_again(visitor, stage):
    await visitor.page.add_init_script(NOTE_SOCKET)
    stage.say("one two three four")
    stage.device.hold(after=2)
    async with serving(stage.engine) as url:
        await visitor.open(url)
        await visitor.send("Count")
        await expect(visitor.answer).to_have_text("one two")

        await visitor.page.evaluate("socket.close()")
        await expect(visitor.turn).to_contain_text("The connection was lost")
        await visitor.until_connected()
        stage.device.release()

        assert await visitor.ask("Go on") == "Fine."
    assert stage.turns == [("user", "Count"), ("assistant", "one two"), ("user", "Go on")]


async def test_a_chat_outlives_a_restart_that_loses_its_parent(visitor, stage):
    async with serving(stage.engine) as url:
        await visitor.open(url)
        await visitor.ask("Hello")
    await expect(visitor.error).to_contain_text("cannot be reached")

    restarted = ServedModel("smol")
    async with listening(restarted, "127.0.0.1", int(url.rpartition(":")[2])):
        await expect(visitor.error).to_contain_text("still loading")
        restarted.attach(stage.engine)
        await visitor.until_connected()

        assert await visitor.ask("Again") == "Fine."
        await expect(visitor.error).to_be_hidden()
    assert ["previous_response_id" in each for each in visitor.requests] == [False, True, False]
    assert stage.turns == [("user", "Hello"), ("assistant", "Fine."), ("user", "Again")]


async def test_a_server_that_hangs_is_waited_for_and_can_be_stopped(chat, stage, intake):
    await chat.page.clock.install()
    async with intake:
        await chat.send("Hello")
        await chat.page.clock.fast_forward(5000)
        await expect(chat.note).to_have_text("Waiting for the server…")

        await chat.button("Stop").click()

        await chat.page.clock.fast_forward(5000)
        await expect(chat.note).to_have_text("Interrupted")
    assert await chat.ask("Are you there?") == "Fine."


async def test_a_reply_that_hangs_says_so_until_it_goes_on(chat, stage):
    await chat.page.clock.install()
    await chat.start_reply(stage, "one two", " three four")

    await chat.page.clock.fast_forward(5000)
    await expect(chat.note).to_have_text("Waiting for the server…")

    await chat.page.clock.pause_at(await chat.page.evaluate("Date.now() / 1000 + 60"))
    stage.device.hold(after=1)
    await expect(chat.answer).to_have_text("one two three")
    await expect(chat.note).to_be_empty()


async def test_a_server_that_hangs_before_the_socket_opens_is_tried_again(visitor, stage):
    await visitor.page.clock.install()
    await visitor.page.route("**/v1/models", lambda unanswered: None, times=1)
    async with serving(stage.engine) as url:
        async with visitor.page.expect_request("**/v1/models"):
            await visitor.page.goto(url)

        await visitor.page.clock.fast_forward(15_000)

        await visitor.until_connected()


async def test_a_failed_reply_can_be_tried_again(chat, stage):
    stage.say([*stage.ids("Well"), FAIL], "Better.")
    await chat.ask("Hello")
    await expect(chat.turn).to_contain_text("Failed: the model's logits")

    await chat.page.get_by_role("button", name="Retry").click()

    await expect(chat.page.locator(".answer")).to_have_text(["Better."])
    assert stage.turns == [("user", "Hello")]


@pytest.mark.parametrize("key", ["sk-plain", "base64/with+(signs)%41=="])
async def test_the_key_is_asked_for_until_it_is_right(visitor, stage, key):
    field = visitor.page.get_by_label("API key")
    async with serving(stage.engine, access=Access(api_key=key)) as url:
        await visitor.page.goto(url)
        await field.fill("wrong")
        await field.press("Enter")
        await expect(visitor.error).to_contain_text("did not accept")

        await field.fill(key)
        await field.press("Enter")
        await visitor.until_connected()

        assert await visitor.ask("Hello") == "Fine."
        await expect(field).to_be_hidden()
