import math
import re

import pytest
from playwright.async_api import expect

from headrace.sampler.rows import Scores
from tests.support.fake_device import until

pytestmark = pytest.mark.anyio

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;\n  <script>alert(2)</script>"


async def test_a_second_turn_chains_from_the_first_and_new_chat_does_not(chat, stage):
    stage.say("It is the Seine, of course.", "Paris.")

    assert await chat.ask("Which river?") == "It is the Seine, of course."
    assert await chat.ask("Where?") == "Paris."

    first = chat.received[0]["response"]["id"]
    assert (chat.requests[1]["previous_response_id"], chat.requests[1]["input"]) == (
        first,
        "Where?",
    )
    await expect(chat.turn).to_contain_text(re.compile(r"3\stokens · [1-9]\d\sof\s\d+\scached"))
    await chat.page.get_by_role("button", name="New chat").click()
    await chat.ask("Hello")
    assert stage.turns == [("user", "Hello")]
    await expect(chat.page.locator("article")).to_have_count(1)


async def test_typing_interrupts_and_the_model_remembers_what_was_shown(chat, stage):
    shown = "🦀🦀 one two"
    stage.say(f"{shown} three four five six seven")
    stage.device.hold(after=len(stage.ids(shown)))
    await chat.send("Count")
    await expect(chat.answer).to_have_text(shown)
    await expect(chat.turn).to_contain_text(re.compile(r"first\stoken\s\d+\sms"))

    await chat.page.keyboard.type("W")
    await expect(chat.turn).to_contain_text("Interrupted")
    await until(lambda: not stage.engine.stats().running)
    stage.device.release()
    await chat.ask("Wait")

    assert chat.requests[1]["keep_chars"] == len(shown)
    assert stage.turns == [("user", "Count"), ("assistant", shown), ("user", "Wait")]


async def test_the_rate_shows_while_the_reply_runs_and_escape_stops_it(chat, stage):
    stage.say("one two three four")
    stage.device.hold(after=1)
    await chat.send("Count")
    await expect(chat.answer).to_have_text("one")
    stage.device.hold(after=1)

    await expect(chat.turn).to_contain_text(re.compile(r"\d\.\d\stokens/s · 2\stokens"))
    await chat.page.keyboard.press("Escape")
    await expect(chat.turn).to_contain_text("Interrupted")


@pytest.mark.parametrize(("key", "typed"), [("Escape", ""), ("W", "W")])
async def test_a_key_interrupts_wherever_the_focus_is(chat, stage, key, typed):
    await chat.start_reply(stage, "one two", " three")
    await chat.answer.click()
    await expect(chat.message).not_to_be_focused()

    await chat.page.keyboard.press(key)

    await expect(chat.note).to_have_text("Interrupted")
    await expect(chat.message).to_have_value(typed)
    await until(lambda: not stage.engine.stats().running)


async def test_copying_and_changing_a_setting_do_not_interrupt(chat, stage):
    await chat.start_reply(stage, "one two", " three")

    await chat.answer.click()
    await chat.page.keyboard.press("Control+c")
    await expect(chat.answer).to_be_focused()
    await chat.setting("Seed").press_sequentially("12")
    stage.device.release()

    await expect(chat.answer).to_have_text("one two three")
    await expect(chat.setting("Seed")).to_have_value("12")


async def test_a_double_click_on_send_gives_one_message_and_its_reply(chat, stage):
    stage.device.hold()
    await chat.message.fill("Hello")

    await chat.button("Send").dblclick()
    stage.device.release()

    await expect(chat.answers).to_have_text(["Fine."])
    await expect(chat.message).to_be_focused()
    assert [event["type"] for event in chat.sent] == ["response.create"]


async def test_markup_stays_text(chat, stage):
    stage.say(MARKUP)

    assert await chat.ask(MARKUP) == MARKUP

    assert await chat.turn.locator(".question").text_content() == MARKUP
    assert await chat.turn.locator("img, b, script").count() == 0


async def test_a_character_of_several_tokens_is_shaded_and_explained_as_one(chat, stage):
    stage.say("A 🦀 here")
    pieces = len(stage.ids(" 🦀"))
    assert pieces > 1

    await chat.ask("Draw")

    spans = chat.answer.locator("span")
    assert await spans.all_text_contents() == ["A", " ", "🦀", " here"]
    await spans.nth(2).hover()
    chosen = chat.card.locator(".chosen td:first-child")
    assert "".join(await chosen.all_text_contents()) == r"\x20\xf0\x9f\xa6\x80"
    await expect(chat.card.locator("table")).to_have_count(pieces)


async def test_arrow_keys_walk_the_tokens_with_their_probabilities(chat, stage, monkeypatch):
    def scores(cells, token, alternatives):
        return Scores(math.log(0.25), 2, [(stage.ids(" blue")[0], math.log(0.7))])

    monkeypatch.setattr("tests.support.fake_device._scores", scores)
    stage.say("Deep red")
    await chat.ask("Colour?")

    for key in ("Shift+Tab", "Shift+Tab", "ArrowRight", "ArrowRight"):
        await chat.page.keyboard.press(key)

    await expect(chat.card.locator("td")).to_have_text(["␣blue", "70.0%", "␣red", "25.0%"])
    await expect(chat.answer.locator(".current")).to_have_css("--doubt", "0.750")
    await chat.page.keyboard.press("Escape")
    await expect(chat.card).to_be_hidden()
