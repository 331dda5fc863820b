// The audio thread. It plays the agent, and hands the page 20 ms of both sides at a time, already aligned.
// It imports nothing, since a bundler copies this file as it is.

const LEAST_MS = 40, MOST_MS = 400, GROWTH_MS = 40;
const SHRINK_PER_S = 2; // milliseconds, while nothing goes wrong
const EXCESS_MS = 200; // more than this beyond the target is lag, and silence is skipped to repay it
const MOST_FRAMES = 750;
const QUIET = 130; // about -48 dBFS
const toInt16 = (sample) => Math.max(-32768, Math.min(32767, Math.round(sample * 32768)));

// Holds the agent's audio just long enough to play it without gaps. The wait grows with each underrun.
export class JitterBuffer {
  targetMs = 80;
  underruns = 0;
  turnId = null; // of the frame being played
  #rate; #frames = []; #offset = 0; #queued = 0; #waitedMs = 0; #playing = false; #last = 0; #gain = 0;
  #played = new Map();

  // In a `continuous` call frames never stop, so running dry is always an underrun.
  constructor(rate, continuous) {
    this.#rate = rate;
    this.continuous = this.expectsMore = continuous;
  }

  get isEmpty() {
    return !this.#frames.length;
  }

  push(samples, turnId) {
    this.expectsMore = true;
    const lagging = (this.#queued / this.#rate) * 1000 > this.targetMs + EXCESS_MS;
    if ((lagging && samples.every((sample) => Math.abs(sample) < QUIET)) || this.#frames.length >= MOST_FRAMES) {
      return this.#count(turnId, samples.length);
    }
    this.#frames.push({ samples, turnId });
    this.#queued += samples.length;
  }

  turnEnded() {
    this.expectsMore = this.continuous;
  }

  // Drops all that waits, and returns how many milliseconds of the turn were played.
  flush(turnId) {
    this.#frames = [];
    this.#offset = this.#queued = this.#waitedMs = 0;
    this.#playing = false;
    return this.playedMs(turnId);
  }

  playedMs(turnId) {
    const samples = (this.#played.get(turnId) ?? 0) + (this.#frames[0]?.turnId === turnId ? this.#offset : 0);
    return Math.round((samples / this.#rate) * 1000);
  }

  fill(output) {
    const blockMs = (output.length / this.#rate) * 1000, slope = 200 / this.#rate; // fades take 5 ms
    if (!this.#playing && this.#frames.length && (this.#waitedMs += blockMs) >= this.targetMs) this.#playing = true;
    if (this.#playing) this.targetMs = Math.max(LEAST_MS, this.targetMs - (SHRINK_PER_S * blockMs) / 1000);
    for (let i = 0; i < output.length; i++) {
      if (this.#playing && !this.#frames.length) this.#ranDry();
      if (this.#playing) this.#last = this.#next();
      this.#gain = Math.max(0, Math.min(1, this.#gain + (this.#playing ? slope : -slope)));
      output[i] = this.#last * this.#gain;
    }
  }

  #next() {
    const { samples, turnId } = this.#frames[0];
    const sample = samples[this.#offset++] / 32768;
    this.turnId = turnId;
    this.#queued--;
    if (this.#offset === samples.length) {
      this.#count(turnId, samples.length);
      this.#frames.shift();
      this.#offset = 0;
    }
    return sample;
  }

  #count(turnId, samples) {
    this.#played.set(turnId, (this.#played.get(turnId) ?? 0) + samples);
    if (this.#played.size > 8) this.#played.delete(this.#played.keys().next().value);
  }

  #ranDry() {
    this.#playing = false;
    this.#waitedMs = 0;
    if (!this.expectsMore) return;
    this.underruns++;
    this.targetMs = Math.min(MOST_MS, this.targetMs + GROWTH_MS);
  }
}

registerProcessor("call", class extends AudioWorkletProcessor {
  buffer = new JitterBuffer(sampleRate, false);
  draining = false;

  constructor() {
    super();
    this.startBlock();
    this.port.onmessage = ({ data }) => {
      if (data.type === "continuous") this.buffer.continuous = true;
      if (data.type === "audio") this.buffer.push(data.samples, data.turnId);
      if (data.type === "turn_ended") this.buffer.turnEnded();
      if (data.type === "flush") this.port.postMessage({ type: "flushed", turnId: data.turnId, ms: this.buffer.flush(data.turnId) });
      if (data.type === "drain") [this.draining, this.buffer.expectsMore] = [true, false];
    };
  }

  startBlock() {
    const length = Math.round(sampleRate / 50);
    Object.assign(this, { user: new Int16Array(length), agent: new Int16Array(length), filled: 0 });
  }

  sendBlock() {
    const { user, agent, buffer: { targetMs, underruns, turnId } } = this;
    const playedMs = this.buffer.playedMs(turnId);
    this.port.postMessage({ type: "block", user, agent, targetMs, underruns, turnId, playedMs }, [user.buffer, agent.buffer]);
    if (this.draining && this.buffer.isEmpty) this.port.postMessage({ type: "drained" });
    this.startBlock();
  }

  process([[input]], [[output]]) {
    this.buffer.fill(output);
    for (let i = 0; i < output.length; i++) {
      this.user[this.filled] = input ? toInt16(input[i]) : 0;
      this.agent[this.filled] = toInt16(output[i]);
      if (++this.filled === this.user.length) this.sendBlock();
    }
    return true;
  }
});
