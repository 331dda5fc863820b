// One call on /v1/duplex. If the socket drops, it resumes, and sends again whatever the server missed.

import { CallError } from "./errors.js";
import { PATIENCE_MS, ask } from "./http.js";

const READY_MS = 180_000, RESUME_MS = 30_000, RETRY_MS = 300;
const ACK_MESSAGES = 16;
const WINDOW_MESSAGES = 240;

export class Connection {
  roundTripMs = 0;
  #url; #key; #onEvent; #socket; #ready; #deadline; #timer;
  #received = 0; #acknowledged = 0; #unacknowledged = []; #live = false; #over = false;

  // `onEvent` gets "ready", the server's events, "resuming" and "resumed", and last "done" or "failed" with an `error`.
  constructor(url, key, onEvent) {
    const base = new URL(url, location.href);
    this.#url = `${base.origin.replace(/^ws/, "http")}${base.pathname.replace(/\/$/, "")}/v1/duplex`;
    this.#key = typeof key === "function" ? key : () => key;
    this.#onEvent = onEvent;
  }

  open(options) {
    const mode = options.mode ?? (options.endpointing === "manual" ? "turn" : "default");
    return this.#dial({ mode }, { type: "start", options, encoding: "s16", resumable: true });
  }

  // Live audio is not worth queueing beyond the server's window.
  sendAudio(samples) {
    if (this.#ready && this.#unacknowledged.length < WINDOW_MESSAGES) this.#send({ data: samples });
  }

  // It waits while there is no socket. The promise gives false if it may not have got through.
  command(type, fields = {}) {
    return new Promise((settle) => {
      if (this.#over || this.#unacknowledged.length >= 2 * WINDOW_MESSAGES) return settle(false);
      this.#send({ data: JSON.stringify({ type, ...fields }), settle });
    });
  }

  close() {
    this.#over = true;
    this.#calm();
    this.#socket?.close(1000);
    for (const { settle } of this.#unacknowledged.splice(0)) settle?.(this.#live); // a live socket sends all before it closes
  }

  #send(message) {
    this.#unacknowledged.push(message);
    if (!this.#live) return;
    this.#transmit(message);
    // The server acknowledges every few messages, so this many with no word from it may be a dead line.
    if (this.#unacknowledged.length > 3 * ACK_MESSAGES && !this.#timer) this.#after(PATIENCE_MS, () => this.#dropped());
  }

  #transmit(message) {
    message.sentAt = performance.now();
    this.#socket.send(message.data);
  }

  async #dial(query, opening) {
    const url = `${this.#url}?${new URLSearchParams(query)}`;
    const key = await this.#currentKey();
    if (this.#over || key === null) return;
    const hex = [...new TextEncoder().encode(key)].map((byte) => byte.toString(16).padStart(2, "0")).join("");
    const socket = (this.#socket = new WebSocket(url.replace("http", "ws"), key ? ["duplex", `duplex-key.${hex}`] : ["duplex"]));
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }) => this.#over || this.#take(typeof data === "string" ? JSON.parse(data) : decodeAudio(data));
    socket.onopen = () => {
      socket.send(JSON.stringify(opening));
      socket.onclose = () => this.#dropped();
      if (!this.#ready) this.#after(PATIENCE_MS, () => this.#slowToStart());
    };
    socket.onclose = async () => { // a browser hides why a socket was refused, so ask
      this.#calm();
      if (!this.#over) this.#dropped(await ask(url, key, "POST").then(() => undefined, (refusal) => refusal));
    };
    this.#after(PATIENCE_MS, () => this.#dropped(new CallError("server_silent")));
  }

  #slowToStart() {
    this.#after(READY_MS - PATIENCE_MS, () => this.#dropped(new CallError("start_timeout")));
    this.#onEvent({ type: "warning", code: "slow_start", message: "The server is slow to get ready. A first call may have to wait for a model to load." });
  }

  // Null if the page could not get one in time, which counts as a failure to connect.
  async #currentKey() {
    const late = new Promise((_, reject) => this.#after(PATIENCE_MS, () => reject(new Error("It took too long."))));
    try {
      return (await Promise.race([this.#key(), late])) ?? "";
    } catch (error) {
      this.#dropped(new CallError("key_failed", `The page could not get its key. ${error?.message ?? error}`));
      return null;
    }
  }

  #take(event) {
    this.#calm();
    switch (event.type) {
      case "ack":
        return this.#forget(event.messages);
      case "ready":
      case "resumed":
        this.#forget(event.messages ?? 0);
        this.#unacknowledged.forEach((message) => this.#transmit(message));
        this.#ready ??= event;
        this.#live = true;
        break;
      case "fatal":
        return this.#fail(event.code === "resume_failed" ? new CallError("connection_lost") : new CallError(event.code, event.message, event.retry_after));
      case "done":
        this.close();
        break;
      default:
        if (++this.#received % ACK_MESSAGES === 0) this.#socket.send(JSON.stringify({ type: "ack", messages: this.#received }));
    }
    this.#onEvent(event);
  }

  // The server has this many of our messages.
  #forget(count) {
    const taken = this.#unacknowledged.splice(0, count - this.#acknowledged);
    this.#acknowledged = count;
    for (const { settle } of taken) settle?.(true);
    if (this.#live && taken.length) this.roundTripMs = performance.now() - taken.at(-1).sentAt;
  }

  #dropped(reason = new CallError("connection_failed")) {
    if (this.#over) return;
    if (!this.#ready || ["unauthorized", "secret_expired"].includes(reason.code)) return this.#fail(reason);
    this.#socket.onclose = this.#socket.onmessage = this.#socket.onopen = null;
    this.#socket.close(4000); // not 1000, which would end the call
    if (!this.#live && performance.now() > this.#deadline) return this.#fail(new CallError("connection_lost"));
    const { worker, token } = this.#ready;
    this.#after(RETRY_MS, () => this.#dial({ worker }, { type: "resume", token, received: this.#received }));
    if (!this.#live) return;
    this.#live = false;
    this.#deadline = performance.now() + RESUME_MS;
    this.#onEvent({ type: "resuming" });
  }

  #fail(error) {
    this.close();
    this.#onEvent({ type: "failed", error });
  }

  // It only ever waits for one thing.
  #after(ms, action) {
    this.#calm();
    if (!this.#over) this.#timer = setTimeout(action, ms);
  }

  #calm() {
    clearTimeout(this.#timer);
    this.#timer = undefined;
  }
}

function decodeAudio(buffer) {
  const length = new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, length)));
  return { ...header, samples: new Int16Array(buffer, 4 + length) };
}
