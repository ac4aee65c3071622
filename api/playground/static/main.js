// Joins the page's controls to the conversation and the connection.

import { offerAlternatives } from "./alternatives.js";
import { Connection } from "./connection.js";
import { Conversation } from "./conversation.js";
import * as settings from "./settings.js";
import { keepForTab } from "./storage.js";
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
  onRefusal: showError,
});

const connection = new Connection({
  onEvent: (event) => conversation.receive(event),
  onDrop: () => conversation.drop(),
  onState(state, detail) {
    byId("key-form").hidden = state !== "locked";
    byId("status").dataset.state = state;
    if (state === "open") {
      conversation.contextLength = detail.max_model_len;
      byId("status").textContent = detail.id.split("/").findLast(Boolean);
      byId("status").title = detail.id;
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
  if (!connection.isOpen) return;
  const mistake = settings.pointAtMistake();
  showError(mistake);
  if (mistake) return;
  start(settings.readSettings());
  showControls();
  scroller.scrollTop = scroller.scrollHeight;
  message.focus();
}

function retry() {
  begin((fields) => conversation.retry(fields));
}

/** The end stays in view as text or a phone's keyboard comes, unless the reader scrolled back. */
function followTheEnd() {
  let end = 0;
  const observer = new ResizeObserver(() => {
    const wasAtEnd = end - scroller.scrollTop < NEAR_END_PX;
    end = scroller.scrollHeight - scroller.clientHeight;
    if (wasAtEnd) scroller.scrollTop = end;
  });
  observer.observe(scroller);
  observer.observe(byId("turns"));
}

/** Not a shortcut, not meant for a field, and not a space, which scrolls and presses buttons. */
function isStrayTyping({ key, target, ctrlKey, altKey, metaKey }) {
  const isShortcut = metaKey || (ctrlKey && !altKey); // Windows reports AltGr as Ctrl and Alt.
  const isInField = target.matches("textarea, select, input:not([type=checkbox])");
  return /^(\S|Dead|Process)$/u.test(key) && !isShortcut && !isInField;
}

function showError(text) {
  // Setting the same text again would have a screen reader repeat it at every retry.
  if (byId("error").textContent !== text) byId("error").textContent = text;
  byId("error").hidden = !text;
}

function showControls() {
  // Stop never takes Send's place, where the second half of a double click would land on it.
  byId("stop").hidden = !conversation.isRunning;
  byId("send").disabled = !connection.isOpen;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!message.value.trim()) return message.focus();
  begin((fields) => {
    conversation.ask(message.value, fields);
    message.value = "";
  });
};

message.onfocus = settings.closeSettings;

message.oninput = () => {
  conversation.interrupt();
  showControls();
};

message.onkeydown = (event) => {
  // During composition, Enter picks a character.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

document.onkeydown = (event) => {
  if (event.key === "Escape") conversation.interrupt();
  else if (isStrayTyping(event)) message.focus(); // The character then lands in the box.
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

keepForTab(
  () => ({ turns: conversation.save(), form: settings.saveSettings(), draft: message.value }),
  ({ turns, form, draft }) => {
    conversation.restore(turns);
    settings.restoreSettings(form);
    message.value = draft;
  },
);
followTheEnd();
settings.offerSettings();
offerAlternatives(scroller);
connection.open();
