// What a call leaves behind: its sound, its turns and its words. Times are milliseconds since it was ready.

export const BLOCK_MS = 20;
const KEPT_BLOCKS = (10 * 60_000) / BLOCK_MS;
const KEPT_TURNS = 1000;
export const NAMES = { user: "You", agent: "Agent" };

const loudness = (samples) => Math.sqrt(samples.reduce((sum, sample) => sum + sample * sample, 0) / samples.length) / 32768;

export class Record {
  blocks = [];
  turns = new Map();
  now = 0;

  constructor(rate) {
    this.rate = rate;
  }

  addBlock(user, agent) {
    this.blocks.push({ at: this.now, user, agent, levels: { user: loudness(user), agent: loudness(agent) } });
    if (this.blocks.length > KEPT_BLOCKS) this.blocks.shift();
    this.now += BLOCK_MS;
    return this.blocks.at(-1);
  }

  beginTurn(id, role, start) {
    this.turns.set(id, { role, start, end: null, text: "", interrupted: false, backchannels: [] });
    if (this.turns.size > KEPT_TURNS) this.turns.delete(this.turns.keys().next().value);
  }

  text() {
    const clock = (ms) => `${Math.floor(ms / 60_000)}:${String(Math.floor(ms / 1000) % 60).padStart(2, "0")}`;
    const line = (turn) => `[${clock(turn.start)}] ${NAMES[turn.role]}: ${turn.text.trim()}${turn.interrupted ? " (interrupted)" : ""}\n`;
    return new Blob([...this.turns.values()].filter((turn) => turn.text).map(line), { type: "text/plain" });
  }

  // Stereo: the user on the left, the agent on the right.
  wav() {
    const samples = this.blocks.map(({ user, agent }) => new Int16Array(2 * user.length).map((_, i) => (i % 2 ? agent : user)[i >> 1]));
    const size = samples.reduce((sum, block) => sum + block.byteLength, 0);
    const format = [Uint16Array.of(1, 2), Uint32Array.of(this.rate, this.rate * 4), Uint16Array.of(4, 16)];
    const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", Uint32Array.of(16), ...format, "data", Uint32Array.of(size)];
    return new Blob([...header, ...samples], { type: "audio/wav" });
  }
}
