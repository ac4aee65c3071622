// Which tokens made which text.
//
// The two do not line up: a character may take several tokens, tags and stop tokens show no text,
// and the server may hold text back. What is shown is always the delta's text, never the tokens'.

export class Pieces {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #unfinished = []; // Tokens with bytes in a character that has not ended yet.
  #unshown = [];

  /** Cuts a delta's text into pieces: { text, tokens }, with no tokens where none are known. */
  split(text, tokens) {
    for (const token of tokens) this.#decode(token);
    if (!text) return [];
    const spelled = this.#unshown.map((piece) => piece.text).join("");
    const start = spelled.endsWith(text) ? spelled.length - text.length : spelled.indexOf(text);
    if (start < 0) {
      this.#unshown = [];
      return [{ text, tokens: [] }];
    }
    this.#take(start);
    return this.#take(text.length);
  }

  #decode(token) {
    const tokens = [...this.#unfinished, token];
    const text = this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true });
    if (text) this.#unshown.push({ text, tokens });
    if (!endsInsideCharacter(tokens.flatMap(({ bytes }) => bytes))) this.#unfinished = [];
    else this.#unfinished = text ? [token] : tokens;
  }

  #take(length) {
    const taken = [];
    while (length > 0) {
      const { text, tokens } = this.#unshown.shift();
      taken.push({ text: text.slice(0, length), tokens });
      if (text.length > length) this.#unshown.unshift({ text: text.slice(length), tokens });
      length -= text.length;
    }
    return taken;
  }
}

export function probability(tokens) {
  return Math.exp(tokens.reduce((sum, { logprob }) => sum + logprob, 0));
}

function endsInsideCharacter(bytes) {
  const lead = bytes.findLastIndex((byte) => byte >> 6 !== 0b10);
  const leadingOnes = Math.clz32(~(bytes[lead] << 24)); // In UTF-8, the character's length.
  return bytes.length - lead < leadingOnes;
}
