// The turns of one chat, and the requests that carry them on.

import { History } from "./history.js";
import { explain, isAboutLength } from "./refusals.js";

export class Conversation {
  contextLength = Infinity;
  #send;
  #listener;
  #turns = [];
  #running = null;
  // Turns that the server has yet to accept or refuse. Only the first has been sent, as what the
  // others follow depends on its fate.
  #queue = [];
  #lanes = 0;

  /** The listener has onTurn(question), which gives a view, onEnd(answer) and onRefusal(text). */
  constructor(send, listener) {
    this.#send = send;
    this.#listener = listener;
  }

  get isRunning() {
    return this.#running !== null;
  }

  ask(question, settings, replaced = null) {
    this.interrupt();
    const view = this.#listener.onTurn(question);
    this.#running = { question, settings, replaced, view, answer: "", id: null };
    this.#turns.push(this.#running);
    if (this.#queue.push(this.#running) === 1) this.#sendNext();
  }

  /** A reply is only hidden until the server has accepted the request that replaces it. */
  retry(settings) {
    this.interrupt();
    const last = this.#turns.pop();
    this.#dequeue(last);
    if (last.id) last.view.setHidden(true);
    else last.view.remove();
    this.ask(last.question, settings, last.id ? last : null);
  }

  clear() {
    this.#queue = [];
    this.interrupt();
    for (const { view } of this.#turns.splice(0)) view.remove();
  }

  /** The reply ends here, at what is on the screen, though more of it may be on its way. */
  interrupt() {
    if (!this.#running) return;
    this.#cancel(this.#running);
    this.#end(this.#running, { note: "Interrupted" });
  }

  drop() {
    const note = "The connection was lost";
    this.#queue = [];
    if (this.#running) this.#end(this.#running, { note, isFailure: true });
    this.#showForgotten();
  }

  save() {
    return this.#turns.map((turn) => {
      const { question, answer, id, dropped, isWhole, isFull, view } = turn.replaced ?? turn;
      return { question, answer, id, dropped, isWhole, isFull, shown: view.save() };
    });
  }

  restore(saved) {
    for (const { shown, ...turn } of saved) {
      const view = this.#listener.onTurn(turn.question);
      view.restore(shown);
      this.#turns.push({ ...turn, view });
    }
    this.#showForgotten();
  }

  receive(event) {
    const [sent] = this.#queue;
    // The refusal of a request that could not even be read names no lane.
    if (sent && (event.stream_id ?? sent.lane) === sent.lane) {
      if (event.type === "error") this.#refused(sent, event.error);
      else this.#accepted(sent, event.response.id);
    } else if (this.#running?.id && event.stream_id === this.#running.lane) {
      this.#follow(this.#running, event);
    }
  }

  get #history() {
    return new History(this.#turns);
  }

  #sendNext() {
    const [turn] = this.#queue;
    if (!turn) return;
    const history = this.#history;
    turn.dropped = turn.replaced?.dropped ?? history.dropped;
    // With no more room, the new reply would be cut off like the old one.
    if (turn.replaced?.isFull) turn.dropped = history.halved(turn.dropped);
    this.#create(turn, history.chained(turn) ?? history.whole(turn));
  }

  #create(turn, fields) {
    // A lane for each request tells the late events of an interrupted reply from the new ones.
    turn.lane = `turn-${++this.#lanes}`;
    this.#send({ type: "response.create", stream_id: turn.lane, ...turn.settings, ...fields });
    if (turn !== this.#running) this.#cancel(turn);
  }

  #cancel({ lane }) {
    if (lane) this.#send({ type: "response.cancel", stream_id: lane });
  }

  #accepted(turn, id) {
    if (turn.dropped > this.#history.dropped) turn.view.showDropped(turn.dropped);
    turn.id = id;
    turn.replaced?.view.remove();
    turn.replaced = null;
    this.#dequeue(turn);
  }

  #refused(turn, error) {
    const history = this.#history;
    const canDrop = isAboutLength(error) && turn.dropped < history.length;
    if (canDrop) turn.dropped = history.halved(turn.dropped);
    // A parent expires, or is lost in a restart. The page still knows all that was said.
    if (canDrop || error.code === "previous_response_not_found") {
      return this.#create(turn, history.whole(turn));
    }
    const note = explain(error, turn.settings, this.contextLength);
    this.#end(turn, { note, isFailure: true });
    this.#dequeue(turn);
    if (turn.replaced) this.#listener.onRefusal(note);
  }

  #follow(turn, event) {
    const { usage, incomplete_details, error } = event.response ?? {};
    switch (event.type) {
      case "response.reasoning_text.delta":
        return turn.view.add("reasoning", event);
      case "response.output_text.delta":
        turn.answer += event.delta;
        return turn.view.add("answer", event);
      case "response.completed":
        turn.isWhole = true;
        return this.#end(turn, { usage });
      case "response.incomplete": {
        turn.isFull = usage.total_tokens >= this.contextLength;
        const limit = turn.isFull ? "The context is full" : "Reached the token limit";
        return this.#end(turn, { note: incomplete_details ? limit : "Cancelled", usage });
      }
      case "response.failed":
        return this.#end(turn, { note: `Failed: ${error.message}`, isFailure: true });
      case "error":
        return this.#end(turn, { note: `Failed: ${event.error.message}`, isFailure: true });
    }
  }

  #end(turn, outcome) {
    turn.view.end(outcome);
    if (turn !== this.#running) return;
    this.#running = null;
    if (turn.replaced) this.#undoRetry(turn);
    this.#listener.onEnd(turn.answer);
  }

  #undoRetry(turn) {
    turn.view.remove();
    turn.replaced.view.setHidden(false);
    this.#turns.splice(-1, 1, turn.replaced);
    this.#dequeue(turn);
  }

  #dequeue(turn) {
    const wasSent = turn === this.#queue[0];
    this.#queue = this.#queue.filter((other) => other !== turn);
    if (wasSent) this.#sendNext();
    this.#showForgotten();
  }

  #showForgotten() {
    const known = new Set([...this.#history.remembered, ...this.#queue]);
    for (const turn of this.#turns) turn.view.setForgotten(!known.has(turn));
  }
}
