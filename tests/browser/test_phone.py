import pytest
from playwright.async_api import expect

pytestmark = pytest.mark.anyio

WIDTH, HEIGHT = 360, 640


@pytest.fixture
async def phone(chat):
    await chat.page.set_viewport_size({"width": WIDTH, "height": HEIGHT})
    return chat


async def test_a_phone_has_no_sideways_scroll_and_finds_a_wrong_setting(phone, stage):
    await phone.button("Settings").click()
    await phone.setting("Top-p").fill("7")
    await phone.button("Settings").click()
    await expect(phone.setting("Top-p")).to_be_hidden()

    await phone.send("Hello")

    await expect(phone.setting("Top-p")).to_be_focused()
    await expect(phone.error).to_be_in_viewport(ratio=1)
    assert phone.requests == []
    await phone.setting("Top-p").fill("")
    stage.say("x" * 200)
    await phone.ask("y" * 200)
    for part in ("html", "#scroller"):
        assert await phone.page.locator(part).evaluate("part => part.scrollWidth") <= WIDTH


async def test_the_chat_has_most_of_a_phone_once_a_message_is_sent(phone, stage):
    await phone.button("Settings").click()
    await expect(phone.setting("Shade tokens")).to_be_in_viewport(ratio=1)

    await phone.start_reply(stage, "one two", " three")

    await expect(phone.setting("Top-p")).to_be_hidden()
    assert (await phone.page.locator("#scroller").bounding_box())["height"] > 0.8 * HEIGHT
    for name in ("New chat", "Settings", "Stop", "Send"):
        await expect(phone.button(name)).to_be_in_viewport(ratio=1)


async def test_the_end_of_the_chat_stays_in_view_when_the_keyboard_comes_up(phone, stage):
    stage.say("word " * 300)
    await phone.ask("Hello")

    await phone.page.set_viewport_size({"width": WIDTH, "height": HEIGHT // 2})

    await expect(phone.button("Retry")).to_be_in_viewport(ratio=1)
