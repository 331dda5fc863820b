// Joins the audio to the connection, and keeps the record and the measures. It knows nothing of the page.

import { Audio } from "./audio.js";
import { CallError, Connection } from "./connection.js";
import { Record, cutShort, loudness } from "./record.js";

const FRAME_MS = 80, AUDIBLE = 0.004;
const LAST_WORDS_MS = 10_000; // after hanging up, for the transcript of the user's last turn
const UNREMARKABLE = ["silence_skipped", "nothing_to_commit", "unknown_turn"];

export class Call {
  #audio = new Audio();
  record = new Record(this.#audio.rate);
  measures = {};
  muted = false;
  talking = false; // in push to talk
  #connection; #view; #manual; #options; #phase = "connecting"; #held = false; #recordingIsHeard = false;
  #sentMs = 0; #sentAt = []; #open = new Set(); #askedAt = null; #untranscribed = new Set(); #failed = false;

  // `view` has `ready()`, `entry(entry)`, `problem(error or null)` and `ended(error or null)`.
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

  // The sound stops at once. The socket stays for a moment if the user's last words are still being transcribed.
  hangUp() {
    const lingers = this.#phase === "live" && this.#untranscribed.size > 0;
    this.#phase = "off";
    this.#audio.close();
    for (const turn of this.record.turns.values()) {
      if (turn.role === "agent" && cutShort(turn)) this.#view.entry(turn);
      turn.end ??= this.record.now;
    }
    if (!lingers) return this.close();
    this.#connection.command("update", { options: { auto_respond: false } });
    this.#connection.command("interrupt");
    if (this.#open.has("user")) this.#connection.command("commit");
    setTimeout(() => this.close(), LAST_WORDS_MS);
  }

  close() {
    this.#connection?.close();
  }

  interrupt() {
    this.#connection?.command("interrupt");
    this.#askedAt = null;
  }

  // Left to itself, the agent would first finish its answer.
  say(text) {
    if (this.#open.has("agent") || this.state === "waiting") this.interrupt();
    this.#connection?.command("say", { text });
  }

  sendText(text) {
    this.#connection?.command("send_text", { text });
  }

  async play(file) {
    await this.#audio.load(file);
    this.#audio.startRecording();
  }

  // The push-to-talk button.
  hold(down) {
    this.#held = down;
    this.#updateTalking();
  }

  #updateTalking() {
    const talking = this.#manual && this.#phase !== "connecting" && (this.#held || this.#recordingIsHeard);
    if (talking === this.talking) return;
    this.talking = talking;
    talking ? this.interrupt() : this.#connection.command("commit");
  }

  #fromAudio(message) {
    if (message.type === "played") return this.#connection.command("played", { turn_id: message.turnId, ms: message.ms });
    if (this.#phase === "connecting") return;
    const { user, agent, turnId, playedMs, targetMs, underruns } = message;
    // A recording holds the button from its first sound to its end.
    this.#recordingIsHeard = this.#audio.playing && !this.muted && (this.#recordingIsHeard || loudness(user) > AUDIBLE);
    this.#updateTalking();
    const withheld = this.#manual && !this.talking;
    if (this.muted || withheld) user.fill(0);
    const { levels } = this.record.addBlock(user, agent), turn = this.record.turns.get(turnId);
    if (turn) turn.playedMs = playedMs;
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
    if (event.type === "transcript" && event.final) this.#untranscribed.delete(event.turn_id);
    if (this.#phase === "off") {
      if (event.type === "transcript" && turn?.role === "user") this.#view.entry(Object.assign(turn, { text: event.text }));
      return this.#untranscribed.size || this.close();
    }
    switch (event.type) {
      case "ready":
        this.#phase = "live";
        this.#audio.startRecording();
        return this.#view.ready();
      case "resuming":
      case "resumed":
        return (this.#phase = event.type === "resumed" ? "live" : "resuming");
      case "audio":
        if (!this.#manual && event.input_index >= 0) {
          const ms = performance.now() - this.#sentAt[event.input_index % 256];
          this.measures.frameMs = 0.9 * (this.measures.frameMs ?? ms) + 0.1 * ms;
        }
        if (turn) turn.receivedMs += FRAME_MS;
        return this.#audio.tell({ type: "audio", samples: event.samples, turnId: event.turn_id });
      case "text":
        turn?.pieces.push({ ms: turn.receivedMs, text: event.text });
        return turn && this.#view.entry(Object.assign(turn, { text: turn.text + event.text }));
      case "transcript":
        return turn && this.#view.entry(Object.assign(turn, { text: event.text }));
      case "timing":
        return turn && this.#view.entry(Object.assign(turn, { stages: event.stages }));
      case "tool": {
        const outcome = event.error === null ? (event.result ? `gave ${event.result}` : "succeeded") : `failed: ${event.error}`;
        return this.#view.entry(this.record.addNote("tool", `${event.name}(${JSON.stringify(event.arguments)}) ${outcome}`));
      }
      case "turn":
        return this.#boundary(event, turn);
      case "warning":
      case "error":
        return this.#trouble(event);
      case "fatal":
      case "done":
        this.#untranscribed.clear();
        return this.#view.ended(event.type === "fatal" ? new CallError(event.code, event.message) : null);
    }
  }

  // A failure is shown through its apology, until the agent next speaks. A warning stays, in its place in the transcript.
  #trouble(event) {
    if (UNREMARKABLE.includes(event.code)) return;
    if (event.type === "warning" && event.code !== "no_response") return this.#view.entry(this.record.addNote("note", event.message));
    if (event.type === "error" || !this.#failed) this.#view.problem(event); // an error says why there was no response
    if (event.code === "no_response") this.#askedAt = null;
    this.#failed = true;
  }

  #boundary({ kind, turn_id: id, at_ms: atMs, reason }, turn) {
    // The server dates a boundary on the input's timeline, which push to talk keeps stopping.
    const at = this.record.now - (this.#manual ? 0 : Math.max(0, Math.min(2000, this.#sentMs - atMs)));
    const [role, change] = kind.split("_");
    if (change === "started") {
      this.#open.add(role);
      this.record.beginTurn(id, role, at);
      if (role === "agent" && !this.#failed) this.#view.problem(null);
      this.#failed = false;
      if (role === "agent") return;
      this.#askedAt = null;
      if (this.#options.transcribe) this.#untranscribed.add(id);
    } else if (change === "ended") {
      this.#open.delete(role);
      turn.end = at;
      if (reason === "cleared") this.#untranscribed.delete(id);
      else if (role === "user") this.#askedAt = { ms: at, turnId: id };
      else this.#audio.tell({ type: "ended" });
    } else if (kind === "interrupted") {
      turn.interrupted = true;
      this.#audio.tell({ type: "flush", turnId: id });
    } else if (kind === "backchannel") {
      turn.backchannels.push(at);
    }
  }
}
