import pytest
from playwright.async_api import expect

pytestmark = pytest.mark.anyio

THOUGHT = "<think>\nI think so"
ANSWER = "</think>\n\nYes indeed"


@pytest.fixture
def pane(chat):
    return chat.turn.locator("details")


async def start_thinking(chat, stage, pane):
    stage.say(THOUGHT + ANSWER)
    stage.device.hold(after=len(stage.ids(THOUGHT)))
    await chat.send("Well?")
    await expect(pane.locator(".tokens")).to_have_text("I think so")


async def test_reasoning_stands_apart_and_is_shaded_without_its_tags(chat, stage, pane):
    stage.say(THOUGHT + ANSWER)

    assert await chat.ask("Well?") == "Yes indeed"

    for _ in ("as it came", "after a reload"):
        await expect(pane.locator("span")).to_have_text(["I", " think", " so"])
        await expect(chat.answer.locator("span")).to_have_text(["Yes", " indeed"])
        await pane.locator("span").nth(1).hover()
        await expect(chat.card.locator(".chosen")).to_contain_text("␣think")
        await chat.reload()
    await chat.ask("And without thinking?")
    await expect(pane).to_be_hidden()


async def test_the_pane_can_be_folded_by_keyboard_while_the_model_thinks(chat, stage, pane):
    await start_thinking(chat, stage, pane)

    await pane.locator("summary").press("Space")
    stage.device.release()

    await expect(chat.answer).to_have_text("Yes indeed")
    await expect(pane.locator(".tokens")).to_be_hidden()


async def test_a_chat_goes_on_from_an_interrupted_thought(chat, stage, pane):
    await start_thinking(chat, stage, pane)

    await chat.page.keyboard.press("Escape")

    await expect(chat.note).to_have_text("Interrupted")
    await expect(pane.locator(".tokens")).to_be_visible()
    stage.device.release()
    assert await chat.ask("Just say it") == "Fine."
    assert stage.turns == [("user", "Well?"), ("assistant", ""), ("user", "Just say it")]


async def test_markup_in_a_thought_stays_text_up_to_the_token_limit(chat, stage, pane):
    thought = "<think>\n<b>so</b> it"
    stage.say(f"{thought} is{ANSWER}")
    await chat.setting("Max tokens").fill(str(len(stage.ids(thought))))

    assert await chat.ask("Well?") == ""

    await expect(pane.locator(".tokens")).to_have_text("<b>so</b> it")
    await expect(chat.note).to_have_text("Reached the token limit")
