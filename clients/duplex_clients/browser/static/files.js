// A call's record, as files to keep.

import { NAMES } from "./record.js";

const clock = (ms) => `${Math.floor(ms / 60_000)}:${String(Math.floor(ms / 1000) % 60).padStart(2, "0")}`;

function save(name, type, parts) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(new Blob(parts, { type })), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function saveTranscript({ entries }) {
  const line = ({ start, role, text, remark }) => `[${clock(start)}] ${NAMES[role]}: ${text.trim()}${remark ? ` (${remark})` : ""}\n`;
  const lines = entries.filter(({ text }) => text.trim()).map(line);
  save("duplex-call.txt", "text/plain", lines.length ? lines : ["No words were transcribed in this call.\n"]);
}

// Stereo: the user on the left, the agent on the right.
export function saveAudio({ blocks, rate }) {
  const samples = blocks.map(({ user, agent }) => new Int16Array(2 * user.length).map((_, i) => (i % 2 ? agent : user)[i >> 1]));
  const size = samples.reduce((sum, block) => sum + block.byteLength, 0);
  const format = [Uint16Array.of(1, 2), Uint32Array.of(rate, rate * 4), Uint16Array.of(4, 16)];
  const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", Uint32Array.of(16), ...format, "data", Uint32Array.of(size)];
  save("duplex-call.wav", "audio/wav", [...header, ...samples]);
}
