import pytest
from playwright.async_api import expect

from headrace.api.access import Access
from tests.support.server import serving

pytestmark = pytest.mark.anyio


async def test_the_chat_the_settings_and_the_draft_outlast_a_reload(chat, stage):
    await chat.setting("System prompt").fill("Be brief.")
    await chat.setting("Temperature").fill("0.5")
    await chat.setting("Reasoning").select_option("low")
    stage.say("<b>Deep</b> red")
    await chat.ask("Colour?")
    await chat.setting("Shade tokens").uncheck()
    await chat.message.fill("Why?")
    shown = await chat.turn.inner_text()

    await chat.reload()

    assert await chat.page.locator("article").all_inner_texts() == [shown]
    await chat.answer.locator("span").last.hover()
    await expect(chat.card.locator(".chosen")).to_contain_text("␣red")
    await chat.message.press("Enter")
    await expect(chat.answer).to_have_text("Fine.")
    assert [text for _, text in stage.turns] == ["Be brief.", "Colour?", "<b>Deep</b> red", "Why?"]
    request = chat.requests[-1]
    assert (request["temperature"], request["reasoning"]) == (0.5, {"effort": "low"})
    assert "top_logprobs" not in request


async def test_a_reload_interrupts_a_reply_at_what_was_shown(chat, stage):
    await chat.start_reply(stage, "one two", " three")

    await chat.reload()

    await expect(chat.note).to_have_text("Interrupted")
    stage.device.release()
    await chat.ask("Go on")
    assert stage.turns == [("user", "Count"), ("assistant", "one two"), ("user", "Go on")]


async def test_neither_another_tab_nor_a_new_chat_has_the_old_turns(chat):
    await chat.ask("Hello")
    await chat.reload()
    await expect(chat.questions).to_have_text(["Hello"])

    other = await chat.page.context.new_page()
    await other.goto(chat.page.url)
    await chat.button("New chat").click()
    await chat.reload()

    await expect(other.locator("article")).to_have_count(0)
    await expect(chat.questions).to_have_count(0)


async def test_the_key_is_never_stored(visitor, stage):
    field = visitor.page.get_by_label("API key")
    async with serving(stage.engine, access=Access(api_key="sk-secret")) as url:
        await visitor.page.goto(url)
        await field.fill("sk-secret")
        await field.press("Enter")
        await visitor.until_connected()
        await visitor.ask("Hello")

        await visitor.page.reload()

        await expect(field).to_be_visible()
        await expect(field).to_be_empty()
    stored = await visitor.page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert "Hello" in stored
    assert "sk-secret" not in stored + str(await visitor.page.context.cookies())


async def test_a_chat_too_large_to_store_keeps_its_text_without_the_shades(chat, stage):
    stage.say("word " * 200)
    answer = await chat.ask("Hello")
    await chat.page.evaluate("sessionStorage.filler = 'x'.repeat(5 * 2 ** 20 - 12_000)")

    await chat.reload()

    await expect(chat.answer).to_have_text(answer)
    await expect(chat.answer.locator("span")).to_have_count(0)


async def test_the_page_works_where_storage_is_forbidden(chat):
    await chat.page.add_init_script(
        "Object.defineProperty(window, 'sessionStorage', { get() { throw Error('denied'); } })"
    )

    for _ in range(2):
        await chat.reload()
        assert await chat.ask("Hello") == "Fine."
