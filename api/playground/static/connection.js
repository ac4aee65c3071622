// The websocket: opening it, with a key if the server wants one, and opening it again.

const FIRST_RETRY_MS = 250;
const LAST_RETRY_MS = 4000;
const REPLY_MS = 10_000;

export class Connection {
  #listener;
  #socket = null;
  #key = "";
  #retryMs = FIRST_RETRY_MS;

  /** The listener has onState(state, detail), onEvent(event) and onDrop(). */
  constructor(listener) {
    this.#listener = listener;
  }

  get isOpen() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  send(event) {
    if (this.isOpen) this.#socket.send(JSON.stringify(event));
  }

  /** A browser hides why a websocket was refused, so an ordinary request goes first. */
  async open(key = this.#key) {
    this.#key = key;
    // No header can carry anything else, and fetch would fail as if the server were down.
    if (/[^ -~]/.test(key)) return this.#listener.onState("locked", true);
    this.#listener.onState("connecting");
    let reply, body;
    try {
      const headers = key ? { Authorization: `Bearer ${key}` } : {};
      reply = await fetch("v1/models", { headers, signal: AbortSignal.timeout(REPLY_MS) });
      body = await reply.json();
    } catch {
      return this.#retry("The server cannot be reached");
    }
    if (reply.status === 401) this.#listener.onState("locked", key !== "");
    else if (!reply.ok) this.#retry(body.error?.message ?? `The server answered ${reply.status}`);
    else this.#openSocket(body.data[0]);
  }

  #openSocket(model) {
    const url = new URL("v1/responses", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    let wasOpen = false;
    this.#socket = new WebSocket(url, subprotocols(this.#key));
    this.#socket.onopen = () => {
      wasOpen = true;
      this.#retryMs = FIRST_RETRY_MS;
      this.#listener.onState("open", model);
    };
    this.#socket.onmessage = ({ data }) => this.#listener.onEvent(JSON.parse(data));
    this.#socket.onclose = () => {
      this.#listener.onDrop();
      this.#retry(wasOpen ? "The connection was lost" : "The server or a proxy refused the websocket");
    };
  }

  #retry(reason) {
    this.#listener.onState("down", reason);
    setTimeout(() => this.open(), this.#retryMs);
    this.#retryMs = Math.min(2 * this.#retryMs, LAST_RETRY_MS);
  }
}

/** A browser cannot set headers on a websocket, and a key in the URL would reach logs. */
function subprotocols(key) {
  // A protocol's name cannot hold signs such as "/" and "=".
  const encoded = key.replace(/[^\w.-]/g, (sign) => `%${sign.charCodeAt(0).toString(16)}`);
  return key ? ["responses", `openai-insecure-api-key.${encoded}`] : [];
}
