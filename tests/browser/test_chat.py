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


async def test_markup_stays_text(chat, stage):
    stage.say(MARKUP)

    assert await chat.ask(MARKUP) == MARKUP

    assert await chat.turn.locator(".question").text_content() == MARKUP
    assert await chat.turn.locator("img, b, script").count() == 0


async def test_settings_reach_the_request_and_empty_ones_do_not(chat, stage):
    await chat.page.get_by_label("System prompt").fill("Be brief.")
    await chat.page.get_by_label("Temperature").fill("0")
    await chat.page.get_by_label("Max tokens").fill("2")
    await chat.page.get_by_label("Shade tokens").uncheck()
    stage.say("one two three")

    assert await chat.ask("Count") == "one two"

    assert stage.turns[0] == ("system", "Be brief.")
    assert chat.requests[0]["temperature"] == 0
    assert not {"top_p", "seed", "top_logprobs"} & chat.requests[0].keys()
    await expect(chat.turn).to_contain_text("Reached the token limit")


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


async def test_a_phone_has_no_sideways_scroll_and_finds_a_wrong_setting(chat, stage):
    await chat.page.get_by_label("Top-p").fill("7")
    await chat.page.set_viewport_size({"width": 360, "height": 640})
    await expect(chat.page.get_by_label("Top-p")).to_be_hidden()

    await chat.send("Hello")

    await expect(chat.page.get_by_label("Top-p")).to_be_focused()
    assert chat.requests == []
    await chat.page.get_by_label("Top-p").fill("")
    stage.say("x" * 200)
    await chat.ask("y" * 200)
    for part in ("html", "#scroller"):
        assert await chat.page.locator(part).evaluate("part => part.scrollWidth") <= 360


async def test_reasoning_stands_apart_and_is_shaded_without_its_tags(chat, stage):
    stage.say("<think>\nI think so</think>\n\nYes indeed")

    assert await chat.ask("Well?") == "Yes indeed"

    await expect(chat.turn.locator("details span")).to_have_text(["I", " think", " so"])
    await expect(chat.answer.locator("span")).to_have_text(["Yes", " indeed"])
