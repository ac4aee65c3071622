// One question and its reply on the page, with the reply's speed.

import { tokensOf } from "./alternatives.js";
import { Pieces, probability } from "./pieces.js";

const QUIET_MS = 3000;
const PANES = { reasoning: ".reasoning .tokens", answer: ".answer" };

export class TurnView {
  #root = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  #pieces = new Pieces();
  #askedAt = performance.now();
  #first = null; // When the first tokens came, and how many.
  #lastAt = 0;
  #count = 0;
  #waitTimer;

  constructor(list, question, onRetry) {
    this.#part(".question").textContent = question;
    this.#part(".retry").onclick = onRetry;
    this.#root.ariaBusy = "true";
    list.append(this.#root);
    this.#awaitMore();
  }

  add(kind, { delta, logprobs = [], token_ids = [] }) {
    this.#awaitMore();
    this.#append(kind, this.#pieces.split(delta, logprobs));
    if (!token_ids.length) return;
    this.#count += token_ids.length;
    this.#lastAt = performance.now();
    this.#first ??= { at: this.#lastAt, count: this.#count };
    this.#showFigures();
  }

  end({ note = "", isFailure = false, usage }) {
    clearTimeout(this.#waitTimer);
    this.#root.ariaBusy = "false";
    this.#part(".note").textContent = note;
    this.#part(".note").classList.toggle("failure", isFailure);
    this.#showFigures(usage);
  }

  showDropped(count) {
    const turns = count === 1 ? "oldest turn was" : `${count} oldest turns were`;
    this.#part(".dropped").textContent = `The context was full, so the ${turns} dropped.`;
  }

  setForgotten(isForgotten) {
    this.#root.classList.toggle("forgotten", isForgotten);
  }

  setHidden(isHidden) {
    this.#root.hidden = isHidden;
  }

  remove() {
    this.#root.remove();
  }

  /** A reply that is still running will not go on in the page that restores it. */
  save() {
    const note = this.#part(".note");
    return {
      reasoning: [...this.#part(PANES.reasoning).childNodes].map(pieceOf),
      answer: [...this.#part(PANES.answer).childNodes].map(pieceOf),
      dropped: this.#part(".dropped").textContent,
      figures: this.#part(".figures").textContent,
      note: this.#root.ariaBusy === "true" ? "Interrupted" : note.textContent,
      isFailure: note.classList.contains("failure"),
    };
  }

  restore({ reasoning, answer, dropped, figures, note, isFailure }) {
    this.#append("reasoning", reasoning);
    this.#append("answer", answer);
    this.#part(".dropped").textContent = dropped;
    this.#part(".figures").textContent = figures;
    this.end({ note, isFailure });
  }

  #append(kind, pieces) {
    if (kind === "reasoning" && pieces.length) this.#part(".reasoning").hidden = false;
    for (const piece of pieces) this.#part(PANES[kind]).append(shaded(piece));
  }

  #awaitMore() {
    const note = this.#part(".note");
    note.textContent = "";
    clearTimeout(this.#waitTimer);
    this.#waitTimer = setTimeout(() => (note.textContent = "Waiting for the server…"), QUIET_MS);
  }

  #showFigures(usage) {
    const first = this.#first;
    if (!first) return;
    const figures = [`first token ${Math.round(first.at - this.#askedAt)} ms`];
    if (this.#lastAt > first.at) {
      const rate = (1000 * (this.#count - first.count)) / (this.#lastAt - first.at);
      figures.push(`${rate.toFixed(1)} tokens/s`);
    }
    figures.push(this.#count === 1 ? "1 token" : `${this.#count} tokens`);
    if (usage) {
      figures.push(`${usage.input_tokens_details.cached_tokens} of ${usage.input_tokens} cached`);
    }
    // A line may break between figures, but not inside one.
    const unbroken = figures.map((figure) => figure.replaceAll(" ", "\u00a0"));
    this.#part(".figures").textContent = unbroken.join(" · ");
  }

  #part(selector) {
    return this.#root.querySelector(selector);
  }
}

function shaded({ text, tokens }) {
  if (!tokens.length) return text;
  const span = document.createElement("span");
  span.textContent = text;
  span.style.setProperty("--doubt", (1 - probability(tokens)).toFixed(3));
  tokensOf.set(span, tokens);
  return span;
}

function pieceOf(node) {
  return { text: node.textContent, tokens: tokensOf.get(node) ?? [] };
}
