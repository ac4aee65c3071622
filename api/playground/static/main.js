// Joins the page's controls to the conversation and the connection.

import { offerAlternatives } from "./alternatives.js";
import { Connection } from "./connection.js";
import { Conversation } from "./conversation.js";
import { offerSettings, readSettings } from "./settings.js";
import { TurnView } from "./turn_view.js";

const NEAR_END_PX = 48;

const byId = (id) => document.getElementById(id);
const message = byId("message");
const scroller = byId("scroller");

const conversation = new Conversation((event) => connection.send(event), {
  onTurn: (question) => new TurnView(byId("turns"), question, retry),
  onEnd(answer) {
    // Read out once and whole, since a screen reader cannot follow token by token.
    byId("announcer").textContent = answer;
    showControls();
  },
  onRefusal(error, question) {
    showError(`The server refused that: ${error.message}`);
    message.value ||= question;
    showControls();
  },
});

const connection = new Connection({
  onEvent: (event) => followingTheEnd(() => conversation.receive(event)),
  onDrop: () => conversation.drop(),
  onState(state, detail) {
    byId("key-form").hidden = state !== "locked";
    byId("status").dataset.state = state;
    if (state === "open") {
      byId("status").textContent = detail.split("/").findLast(Boolean);
      byId("status").title = detail;
      showError("");
    } else if (state === "down") {
      byId("status").textContent = "Reconnecting…";
      showError(`${detail[0].toUpperCase()}${detail.slice(1)}. Trying again…`);
    } else if (state === "locked") {
      byId("status").textContent = "Needs an API key";
      showError(detail ? "The server did not accept that key." : "");
      byId("key").select();
    }
    showControls();
  },
});

/** Gives `start` the settings, unless they are wrong or there is no connection. */
function begin(start) {
  const settings = connection.isOpen && readSettings();
  if (!settings) return;
  showError("");
  start(settings);
  showControls();
  scroller.scrollTop = scroller.scrollHeight;
  message.focus();
}

function retry() {
  begin((settings) => conversation.retry(settings));
}

/** New text stays in view, unless the reader has scrolled back. */
function followingTheEnd(change) {
  const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  change();
  if (below < NEAR_END_PX) scroller.scrollTop = scroller.scrollHeight;
}

function showError(text) {
  // Setting the same text again would have a screen reader repeat it at every retry.
  if (byId("error").textContent !== text) byId("error").textContent = text;
  byId("error").hidden = !text;
}

function showControls() {
  byId("stop").hidden = !conversation.isRunning;
  byId("send").hidden = conversation.isRunning;
  byId("send").disabled = !connection.isOpen;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!message.value.trim()) return;
  begin((settings) => {
    conversation.ask(message.value, settings);
    message.value = "";
  });
};

message.oninput = () => {
  conversation.interrupt();
  showControls();
};

message.onkeydown = (event) => {
  if (event.key === "Escape") conversation.interrupt();
  // During composition, Enter picks a character.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

byId("stop").onclick = () => {
  conversation.interrupt();
  message.focus();
};

byId("new-chat").onclick = () => {
  conversation.clear();
  if (connection.isOpen) showError("");
  message.focus();
};

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  message.focus();
  connection.open(byId("key").value.trim());
};

offerSettings();
offerAlternatives(scroller);
connection.open();
