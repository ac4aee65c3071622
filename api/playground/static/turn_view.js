// One question and its reply on the page, with the reply's speed.

import { tokensOf } from "./alternatives.js";
import { Pieces, probability } from "./pieces.js";

export class TurnView {
  #root = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  #pieces = new Pieces();
  #askedAt = performance.now();
  #first = null; // When the first tokens came, and how many.
  #lastAt = 0;
  #count = 0;

  constructor(list, question, onRetry) {
    this.#part(".question").textContent = question;
    this.#part(".retry").onclick = onRetry;
    this.#root.ariaBusy = "true";
    list.append(this.#root);
  }

  add(kind, { delta, logprobs = [], token_ids = [] }) {
    if (kind === "reasoning") this.#part(".reasoning").hidden = false;
    const target = this.#part(kind === "reasoning" ? ".reasoning .tokens" : ".answer");
    for (const piece of this.#pieces.split(delta, logprobs)) target.append(shaded(piece));
    if (!token_ids.length) return;
    this.#count += token_ids.length;
    this.#lastAt = performance.now();
    this.#first ??= { at: this.#lastAt, count: this.#count };
    this.#showFigures();
  }

  end({ note = "", isFailure = false, usage }) {
    this.#root.ariaBusy = "false";
    this.#part(".note").textContent = note;
    this.#part(".note").classList.toggle("failure", isFailure);
    this.#showFigures(usage);
  }

  remove() {
    this.#root.remove();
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
