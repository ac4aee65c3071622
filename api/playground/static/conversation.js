// The turns of one chat, and the requests that carry them on.

export class Conversation {
  #send;
  #listener;
  #turns = [];
  #running = null;
  #lanes = 0;

  /** The listener has onTurn(question), which gives a view, onEnd(answer) and onRefusal(...). */
  constructor(send, listener) {
    this.#send = send;
    this.#listener = listener;
  }

  get isRunning() {
    return this.#running !== null;
  }

  ask(question, settings) {
    this.interrupt();
    const view = this.#listener.onTurn(question);
    this.#running = { question, settings, view, answer: "", id: null, isWhole: false };
    const parent = this.#turns.at(-1);
    this.#turns.push(this.#running);
    // A turn that was cut off very early has no id to chain from.
    this.#create(parent?.id ? chained(parent, question) : this.#wholeHistory());
  }

  retry(settings) {
    this.interrupt();
    this.ask(this.#takeBack(), settings);
  }

  clear() {
    this.interrupt();
    while (this.#turns.length) this.#takeBack();
  }

  /** The reply ends here, at what is on the screen, though more of it may be on its way. */
  interrupt() {
    if (!this.#running) return;
    this.#send({ type: "response.cancel", stream_id: this.#running.lane });
    this.#end({ note: "Interrupted" });
  }

  drop() {
    if (this.#running) this.#end({ note: "The connection was lost", isFailure: true });
  }

  receive(event) {
    const turn = this.#running;
    if (!turn || event.stream_id !== turn.lane) return;
    const { response } = event;
    switch (event.type) {
      case "response.created":
        turn.id = response.id;
        break;
      case "response.reasoning_text.delta":
        turn.view.add("reasoning", event);
        break;
      case "response.output_text.delta":
        turn.answer += event.delta;
        turn.view.add("answer", event);
        break;
      case "response.completed":
        turn.isWhole = true;
        this.#end({ usage: response.usage });
        break;
      case "response.incomplete": {
        const note = response.incomplete_details ? "Reached the token limit" : "Cancelled";
        this.#end({ note, usage: response.usage });
        break;
      }
      case "response.failed":
        this.#end({ note: `Failed: ${response.error.message}`, isFailure: true });
        break;
      case "error":
        this.#refused(event.error);
    }
  }

  #refused(error) {
    // It has expired, or the server has restarted. The page still knows all that was said.
    if (error.code === "previous_response_not_found") return this.#create(this.#wholeHistory());
    this.#running = null;
    this.#listener.onRefusal(error, this.#takeBack());
  }

  #create(fields) {
    // A lane for each request tells the late events of an interrupted reply from the new ones.
    const turn = this.#running;
    turn.lane = `turn-${++this.#lanes}`;
    this.#send({ type: "response.create", stream_id: turn.lane, ...turn.settings, ...fields });
  }

  #wholeHistory() {
    const messages = this.#turns.flatMap(({ question, answer }) => [
      { role: "user", content: question },
      { role: "assistant", content: answer },
    ]);
    return { input: messages.slice(0, -1) };
  }

  #end(outcome) {
    const { view, answer } = this.#running;
    this.#running = null;
    view.end(outcome);
    this.#listener.onEnd(answer);
  }

  #takeBack() {
    const { view, question } = this.#turns.pop();
    view.remove();
    return question;
  }
}

function chained(parent, question) {
  const fields = { previous_response_id: parent.id, input: question };
  // The server counts code points, where a string's length counts UTF-16 units.
  return parent.isWhole ? fields : { ...fields, keep_chars: [...parent.answer].length };
}
