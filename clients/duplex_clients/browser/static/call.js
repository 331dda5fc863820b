// Joins the audio to the connection, and keeps the record and the measures. It knows nothing of the page.

import { Audio } from "./audio.js";
import { CallError, Connection } from "./connection.js";
import { Record } from "./record.js";

const FRAME_MS = 80, AUDIBLE = 0.004;

export class Call {
  #audio = new Audio();
  record = new Record(this.#audio.rate);
  measures = {};
  muted = false;
  #connection; #view; #manual; #options; #phase = "connecting"; #talking = false;
  #sentMs = 0; #sentAt = []; #open = new Set(); #askedAt = null;

  // `view` has `turn(turn)`, `problem(error)` and `ended(error)`.
  constructor(view) {
    this.#view = view;
  }

  get state() {
    if (this.#phase !== "live") return this.#phase;
    if (this.#open.size) return this.#open.size > 1 ? "both" : [...this.#open][0];
    return this.#askedAt !== null && this.#options.mode === "turn" ? "waiting" : "idle";
  }

  async start(options, key, file) {
    this.#options = options;
    this.#manual = options.endpointing === "manual";
    await this.#audio.open(file, options.mode === "duplex", (message) => this.#fromAudio(message));
    if (this.#phase === "off") return;
    const rates = { input_rate: this.#audio.rate, output_rate: this.#audio.rate };
    this.#connection = new Connection({ ...options, ...rates }, key, (event) => this.#fromServer(event));
  }

  stop() {
    this.#phase = "off";
    this.#connection?.close();
    this.#audio.close();
  }

  interrupt() {
    this.#connection?.command("interrupt");
    this.#askedAt = null;
  }

  say(text) {
    this.#connection?.command("say", { text });
  }

  // Push to talk.
  talk(down) {
    if (down === this.#talking) return;
    this.#talking = down;
    down ? this.interrupt() : this.#connection?.command("commit");
  }

  #fromAudio(message) {
    if (message.type === "played") return this.#connection.command("played", { turn_id: message.turnId, ms: message.ms });
    if (this.#phase === "connecting") return;
    const { user, agent, turnId, targetMs, underruns } = message;
    const withheld = this.#manual && !this.#talking;
    if (this.muted || withheld) user.fill(0);
    const { levels } = this.record.addBlock(user, agent);
    Object.assign(this.measures, { bufferMs: targetMs, underruns });
    if (this.#askedAt !== null && turnId > this.#askedAt.turnId && levels.agent > AUDIBLE) {
      this.measures.replyMs = this.record.now - this.#askedAt.ms;
      this.#askedAt = null;
    }
    if (withheld || !this.#connection.sendAudio(user)) return;
    const frame = Math.floor(this.#sentMs / FRAME_MS);
    this.#sentAt[frame % 256] = performance.now(); // the block that completes the frame has the last word
    this.#sentMs += (user.length / this.record.rate) * 1000;
  }

  #fromServer(event) {
    const turn = this.record.turns.get(event.turn_id);
    switch (event.type) {
      case "ready":
        this.#audio.startRecording();
        return (this.#phase = "live");
      case "resuming":
      case "resumed":
        return (this.#phase = event.type === "resumed" ? "live" : "resuming");
      case "audio":
        if (!this.#manual && event.input_index >= 0) {
          const ms = performance.now() - this.#sentAt[event.input_index % 256];
          this.measures.frameMs = 0.9 * (this.measures.frameMs ?? ms) + 0.1 * ms;
        }
        return this.#audio.tell({ type: "audio", samples: event.samples, turnId: event.turn_id });
      case "text":
      case "transcript":
        if (!turn) return;
        turn.text = event.type === "text" ? turn.text + event.text : event.text;
        return this.#view.turn(turn);
      case "turn":
        return this.#boundary(event, turn);
      case "warning":
      case "error":
        if (event.code === "no_response") this.#askedAt = null;
        else if (!["silence_skipped", "nothing_to_commit"].includes(event.code)) this.#view.problem(event);
        return;
      case "fatal":
      case "done":
        return this.#view.ended(event.type === "fatal" ? new CallError(event.code, event.message) : null);
    }
  }

  #boundary({ kind, turn_id: id, at_ms: atMs }, turn) {
    // The server dates a boundary on the input's timeline, which push to talk keeps stopping.
    const at = this.record.now - (this.#manual ? 0 : Math.max(0, Math.min(2000, this.#sentMs - atMs)));
    const [role, change] = kind.split("_");
    if (change === "started") {
      this.#open.add(role);
      this.record.beginTurn(id, role, at);
      if (role === "user") this.#askedAt = null;
    } else if (change === "ended") {
      this.#open.delete(role);
      turn.end = at;
      if (role === "user") this.#askedAt = { ms: at, turnId: id };
      else this.#audio.tell({ type: "ended" });
    } else if (kind === "interrupted") {
      turn.interrupted = true;
      this.#audio.tell({ type: "flush", turnId: id });
    } else if (kind === "backchannel") {
      turn.backchannels.push(at);
    }
  }
}
