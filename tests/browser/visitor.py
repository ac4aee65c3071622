"""A person at the playground."""

import json

from playwright.async_api import expect


class Visitor:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_role("textbox", name="Message")
        self.error = page.get_by_role("alert")
        self.card = page.get_by_role("tooltip")
        self.turn = page.locator("article").last
        self.answer = self.turn.locator(".answer")
        self.note = self.turn.locator(".note")
        self.questions = page.locator(".question:visible")
        self.answers = page.locator(".answer:visible")
        self.sent, self.received = [], []
        self.faults = []
        """Uncaught exceptions, and all that the page's own policy had to stop."""
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and self.faults.append(line.text))
        page.on("websocket", self._listen)

    @property
    def requests(self):
        return [event for event in self.sent if event["type"] == "response.create"]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def setting(self, label):
        return self.page.get_by_label(label)

    async def reload(self):
        await self.page.reload()
        await self.until_connected()

    async def open(self, url):
        await self.page.goto(url)
        await self.until_connected()

    async def until_connected(self):
        await expect(self.button("Send")).to_be_enabled()

    async def send(self, text):
        await self.message.fill(text)
        await self.message.press("Enter")

    async def ask(self, text):
        """Gives the whole answer."""
        await self.send(text)
        await expect(self.turn).to_have_attribute("aria-busy", "false")
        return await self.answer.text_content()

    async def start_reply(self, stage, shown, rest):
        """The device holds back the rest."""
        stage.say(shown + rest)
        stage.device.hold(after=len(stage.ids(shown)))
        await self.send("Count")
        await expect(self.answer).to_have_text(shown)

    def _listen(self, socket):
        socket.on("framesent", lambda frame: self.sent.append(json.loads(frame)))
        socket.on("framereceived", lambda frame: self.received.append(json.loads(frame)))
