// What the model is told of the turns before a new one.
//
// Only turns that the server accepted count, so a message that it refuses cannot spoil the next.
// A turn's `dropped` is how many of the oldest ones were left out to make room for it.

export class History {
  #turns;

  constructor(turns) {
    this.#turns = turns.filter(({ id }) => id);
  }

  get length() {
    return this.#turns.length;
  }

  get dropped() {
    return this.#turns.at(-1)?.dropped ?? 0;
  }

  get remembered() {
    return this.#turns.slice(this.dropped);
  }

  /** Half of the rest goes at once, since after each drop the model must read it all again. */
  halved(dropped) {
    return Math.ceil((dropped + this.length) / 2);
  }

  /** The fields that go on from the last response, or null if it does not hold the right turns. */
  chained({ question, dropped }) {
    const parent = this.#turns.at(-1);
    if (parent?.dropped !== dropped) return null;
    const fields = { previous_response_id: parent.id, input: question };
    // The server counts code points, where a string's length counts UTF-16 units.
    return parent.isWhole ? fields : { ...fields, keep_chars: [...parent.answer].length };
  }

  whole({ question, dropped }) {
    const earlier = this.#turns.slice(dropped).flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]);
    return { input: [...earlier, { role: "user", content: question }] };
  }
}
