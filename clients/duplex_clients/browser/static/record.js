// What a call leaves behind, made from its events: its sound, its turns, and the entries of its transcript.
// Times are milliseconds since it was ready.

import { BLOCK_MS } from "./v1/js/audio.js";

const FRAME_MS = 80;
const KEPT_BLOCKS = (10 * 60_000) / BLOCK_MS, KEPT_TURNS = 1000, KEPT_ENTRIES = 2000;
const KEYS_IN_A_ROW = 32;
const STAGES = {
  endpointing: "end of turn", queue: "queue", transcription: "transcription", floor: "earlier speech", app: "app",
  knowledge: "knowledge", chat: "chat model", tools: "tools", voice: "voice",
};
export const NAMES = { user: "You", agent: "Agent", keys: "Keypad", tool: "Tool", note: "Note" };

const describeStages = (stages) => Object.entries(stages)
  .filter(([, ms]) => ms >= 1)
  .map(([stage, ms]) => `${STAGES[stage] ?? stage} ${Math.round(ms)} ms`)
  .join(" · ");

// A guest is told neither the arguments nor the result of the server's tools.
const describeCall = ({ name, arguments: given }) => (Object.keys(given).length ? `${name}(${JSON.stringify(given)})` : name);

export class Record {
  blocks = [];
  turns = new Map();
  entries = []; // each has a `role` and `text`, and may have a `remark` after its name and a `detail` below
  now = 0;
  onChange = (entry) => {};
  #count = 0; #tools = new Map(); #typed = []; #lastTool = null;

  follow(call) {
    this.rate = call.rate;
    call.on("sound", (block) => this.#addBlock(block));
    call.on("turn", (event) => this.#boundary(event, this.now - event.ago_ms - call.stats.round_trip_ms));
    call.on("tool_started", (event) => this.#toolStarted(event));
    call.on("tool", (event) => this.#toolEnded(event));
    call.on("dtmf", ({ digit }) => this.#addKey(digit));
    call.on("error", ({ code }) => code === "text_unsupported" && this.undelivered(this.#typed[0]));
    call.on("ended", () => this.#end());
    const forTurn = (type, action) => call.on(type, (event) => this.turns.has(event.turn_id) && action(this.turns.get(event.turn_id), event));
    forTurn("audio", (turn) => (turn.receivedMs += FRAME_MS));
    forTurn("sound", (turn, event) => (turn.playedMs = event.played_ms));
    forTurn("text", (turn, { text }) => this.#addPiece(turn, text));
    forTurn("transcript", (turn, { text }) => this.#write(turn, text));
    forTurn("timing", (turn, { stages }) => this.#write(Object.assign(turn, { stages }), turn.text));
    return this;
  }

  add(role, text, fields = {}) {
    const entry = { role, text, start: this.now, order: this.#count++, ...fields };
    if (this.entries.push(entry) > KEPT_ENTRIES) this.entries.shift();
    this.onChange(entry);
    return entry;
  }

  #change(entry, fields) {
    this.onChange(Object.assign(entry, fields));
  }

  #addBlock({ user, agent, levels }) {
    if (this.blocks.push({ at: this.now, user, agent, levels }) > KEPT_BLOCKS) this.blocks.shift();
    this.now += BLOCK_MS;
  }

  // Typed messages. Each has an entry from the moment it is sent, until the server makes a turn of it.

  addTyped(text) {
    this.#typed.push(this.add("user", text, { remark: "sending" }));
    return this.#typed.at(-1);
  }

  // Returns false if the server took it after all.
  undelivered(entry) {
    if (!this.#typed.includes(entry)) return false;
    this.#typed.splice(this.#typed.indexOf(entry), 1);
    this.#change(entry, { remark: "not delivered" });
    return true;
  }

  #becomeTurn(turn) {
    const entry = this.#typed.shift();
    if (!entry) return;
    this.#write(turn, turn.text || entry.text);
    this.#change(entry, { text: "" });
  }

  // Turns

  #boundary({ kind, turn_id: id, reason }, time) {
    const [role, change] = kind.split("_"), turn = this.turns.get(id), at = Math.max(0, time);
    if (change === "started") {
      const parts = [this.add(role, "", { start: at, from: 0 })];
      this.turns.set(id, { role, start: at, end: null, text: "", parts, stages: {}, backchannels: [], pieces: [], receivedMs: 0, playedMs: 0 });
      if (this.turns.size > KEPT_TURNS) this.turns.delete(this.turns.keys().next().value);
    } else if (change === "ended") {
      turn.end = Math.max(turn.start, at);
      if (reason === "text") this.#becomeTurn(turn);
    } else if (kind === "interrupted") {
      turn.interrupted = true;
    } else if (kind === "backchannel") {
      turn.backchannels.push(at);
    }
  }

  // A tool can run in the middle of a turn. The sentences that follow it get an entry of their own, after its.
  #addPiece(turn, text) {
    const beginsSentence = /(^|\p{Sentence_Terminal})\s*$/u.test(turn.text) && !/^\d/.test(text);
    if (beginsSentence && this.#lastTool?.order > turn.parts.at(-1).order) turn.parts.push(this.add(turn.role, "", { from: turn.text.length }));
    turn.pieces.push({ ms: turn.receivedMs, text });
    this.#write(turn, turn.text + text);
  }

  #write(turn, text) {
    turn.text = text.trimStart();
    const last = turn.parts.findLast(({ from }) => from < turn.text.length);
    turn.parts.forEach((part, index) => this.#change(part, {
      text: turn.text.slice(part.from, turn.parts[index + 1]?.from),
      remark: part === last && turn.interrupted ? "interrupted" : "",
      detail: part === last ? describeStages(turn.stages) : "",
    }));
  }

  // Keeps only the words that were played.
  #cutShort(turn) {
    if (turn.interrupted && turn.end !== null) return; // the server has trimmed it already
    const words = (pieces) => pieces.map(({ text }) => text).join("");
    const heard = words(turn.pieces.filter(({ ms }) => ms < turn.playedMs)), rest = words(turn.pieces).slice(heard.length);
    if (!rest.trim() && turn.end !== null) return;
    turn.interrupted = true;
    this.#write(turn, /^\w/.test(rest) ? heard.replace(/\S*$/, "") : heard); // nor half of a word
  }

  // Tools and keys

  #toolStarted(event) {
    this.#tools.set(event.id, (this.#lastTool = this.add("tool", describeCall(event), { remark: "running" })));
  }

  #toolEnded(event) {
    const { id, result, error } = event, entry = this.#tools.get(id);
    const outcome = error === null ? (result ? `gave ${result}` : "succeeded") : `failed: ${error}`;
    this.#tools.delete(id);
    this.#change(entry, { text: `${describeCall(event)} ${outcome}`, remark: `${((this.now - entry.start) / 1000).toFixed(1)} s` });
  }

  #addKey(digit) {
    const last = this.entries.at(-1);
    if (last?.role === "keys" && last.text.length < KEYS_IN_A_ROW) this.#change(last, { text: last.text + digit });
    else this.add("keys", digit);
  }

  #end() {
    for (const turn of this.turns.values()) {
      if (turn.role === "agent") this.#cutShort(turn);
      turn.end ??= this.now;
    }
    for (const entry of this.#tools.values()) this.#change(entry, { remark: "still running when the call ended" });
    for (const entry of this.#typed) this.#change(entry, { remark: "" });
  }
}
