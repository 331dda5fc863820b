// A call to a Duplex server: it joins the page's audio to the connection. duplex.d.ts describes each method.

import { AUDIBLE, Audio, loudness } from "./audio.js";
import { Connection } from "./connection.js";
import { Floor } from "./floor.js";
import { runTool } from "./tools.js";

export { CallError } from "./errors.js";
export { ToolError } from "./tools.js";

const LAST_WORDS_MS = 10_000; // after hanging up, for the transcript of the user's last turn
const GOODBYE_MS = 3000; // after the agent hangs up, for its audio to finish playing

export class Call {
  muted = false;
  stats = { round_trip_ms: 0, buffer_ms: 0, underruns: 0 };
  #audio = new Audio(); #floor = new Floor(); #events = new EventTarget();
  #connection; #setup; #recording; #resolveClosed;
  #phase = "new"; #toldState = "new";
  #pushToTalk = false; #held = false; #recordingIsHeard = false; #talking = false;
  #transcribes = false; #untranscribed = new Set();
  rate = this.#audio.rate;
  closed = new Promise((resolve) => (this.#resolveClosed = resolve));

  constructor({ url = location.origin, key, microphone = true, recording, tools = [] } = {}) {
    this.#connection = new Connection(url, key, (event) => this.#fromServer(event));
    this.#setup = { microphone, recording, tools };
  }

  get state() {
    return this.#phase === "live" ? this.#floor.state : this.#phase;
  }

  get talking() {
    return this.#talking;
  }

  on(type, listener) {
    const handle = ({ detail }) => listener(detail);
    this.#events.addEventListener(type, handle);
    return () => this.#events.removeEventListener(type, handle);
  }

  start(options = {}) {
    if (this.#phase !== "new") return;
    this.#pushToTalk = options.endpointing === "manual";
    this.#connect(options).catch((error) => this.#end("error", error));
  }

  async #connect(options) {
    const { microphone, recording, tools } = this.#setup;
    this.#enter("connecting");
    await this.#audio.open((message) => this.#fromAudio(message));
    if (recording) this.#recording = await this.#audio.decode(recording);
    if (microphone && this.#enter("microphone")) {
      await this.#audio.listen(({ code, message }) => this.#emit({ type: "warning", code, message }));
    }
    if (!this.#enter("connecting")) return;
    await this.#audio.start();
    const described = tools.length ? { tools } : {}; // JSON leaves their functions out
    await this.#connection.open({ ...options, ...described, input_rate: this.rate, output_rate: this.rate });
  }

  sendText(text) {
    return this.#command("send_text", { text });
  }

  press(digit) {
    return this.#command("press_key", { digit: String(digit) });
  }

  interrupt() {
    this.#floor.awaitsReply = false;
    return this.#command("interrupt");
  }

  // Left to itself, the agent would first finish its answer.
  say(text) {
    if (!["listening", "user"].includes(this.#floor.state)) this.interrupt();
    return this.#command("say", { text });
  }

  async play(file) {
    this.#recording = await this.#audio.decode(file);
    if (this.#hasConnected) this.#audio.play(this.#recording);
  }

  hold(down) {
    this.#held = Boolean(down);
    this.#updateTalking();
  }

  hangUp() {
    this.#end("user");
  }

  close() {
    this.#untranscribed.clear();
    this.#end("user");
    this.#connection.close();
    this.#resolveClosed();
  }

  // The sound stops at once. The socket stays for a moment if the user's last words are still being transcribed.
  #end(by, error = null) {
    const lingers = by === "user" && this.#phase === "live" && this.#untranscribed.size > 0;
    if (!this.#enter("ended")) return;
    this.#audio.close();
    this.#talking = false;
    if (lingers) {
      this.#connection.command("update", { options: { auto_respond: false } });
      this.#connection.command("interrupt");
      if (this.#floor.userHasTurn) this.#connection.command("commit");
      setTimeout(() => this.close(), LAST_WORDS_MS);
    } else {
      this.close();
    }
    this.#emit({ type: "ended", by, error });
  }

  get #hasConnected() {
    return this.#phase === "live" || this.#phase === "resuming";
  }

  // Returns false if the call had already ended.
  #enter(phase) {
    if (this.#phase === "ended") return false;
    this.#phase = phase;
    this.#tellState();
    return true;
  }

  #emit(event) {
    this.#floor.take(event);
    this.#events.dispatchEvent(new CustomEvent(event.type, { detail: event }));
    this.#tellState();
  }

  #tellState() {
    if (this.#toldState !== this.state) this.#emit({ type: "state", state: (this.#toldState = this.state) });
  }

  #command(type, fields) {
    return this.#phase === "ended" ? Promise.resolve(false) : this.#connection.command(type, fields);
  }

  #updateTalking() {
    const talking = this.#pushToTalk && this.#hasConnected && (this.#held || this.#recordingIsHeard);
    if (talking === this.#talking) return;
    this.#talking = talking;
    talking ? this.interrupt() : this.#command("commit");
  }

  #fromAudio(message) {
    if (message.type === "flushed") this.#command("played", { turn_id: message.turnId, ms: message.ms });
    else if (message.type === "drained") this.#end("agent");
    else if (this.#hasConnected) this.#block(message);
  }

  #block({ user, agent, turnId, playedMs, targetMs, underruns }) {
    // A recording holds the button from its first sound to its end.
    this.#recordingIsHeard = this.#audio.playing && !this.muted && (this.#recordingIsHeard || loudness(user) > AUDIBLE);
    this.#updateTalking();
    const withheld = this.#pushToTalk && !this.#talking;
    if (this.muted || withheld) user.fill(0);
    if (!withheld) this.#connection.sendAudio(user);
    this.stats = { round_trip_ms: this.#connection.roundTripMs, buffer_ms: targetMs, underruns };
    const levels = { user: loudness(user), agent: loudness(agent) };
    this.#emit({ type: "sound", user, agent, levels, turn_id: turnId, played_ms: playedMs });
  }

  #fromServer(event) {
    if (event.type === "transcript" && event.final) this.#untranscribed.delete(event.turn_id);
    if (this.#phase === "ended") return this.#whileLingering(event);
    switch (event.type) {
      case "ready":
        this.#transcribes = event.transcribes;
        this.#phase = "live";
        if (event.mode === "duplex") this.#audio.tell("continuous");
        if (this.#recording) this.#audio.play(this.#recording);
        break;
      case "resuming":
        return this.#enter("resuming");
      case "resumed":
        return this.#enter("live");
      case "audio":
        this.#audio.tell("audio", { samples: event.samples, turnId: event.turn_id });
        break;
      case "turn":
        this.#boundary(event);
        break;
      case "tool_call":
        return runTool(this.#setup.tools, event).then((result) => this.#command("tool_result", result));
      case "done":
        this.#audio.tell("drain");
        return setTimeout(() => this.#end("agent"), GOODBYE_MS);
      case "failed":
        return this.#end("error", event.error);
    }
    this.#emit(event);
  }

  #boundary({ kind, turn_id: turnId, reason }) {
    if (kind === "user_started" && this.#transcribes) this.#untranscribed.add(turnId);
    if (kind === "user_ended" && reason === "cleared") this.#untranscribed.delete(turnId);
    if (kind === "interrupted") this.#audio.tell("flush", { turnId });
    if (kind === "agent_ended") this.#audio.tell("turn_ended");
  }

  #whileLingering(event) {
    if (event.type === "transcript" && event.role === "user") this.#emit(event);
    if (!this.#untranscribed.size || event.type === "done" || event.type === "failed") this.close();
  }
}
