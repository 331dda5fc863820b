// The figures under the timeline. Each is a span on one clock, since the page's and the server's drift apart.

import { AUDIBLE } from "./v1/js/audio.js";

// Returns an object that is kept up to date. `record` must already follow the call.
export function measure(call, record) {
  const measures = {};
  let takesTurns = false, asked = null; // `asked` is the id of the user's turn that awaits its reply
  call.on("turn", ({ kind, turn_id: id, reason }) => {
    if (kind.startsWith("user_")) asked = kind === "user_ended" && reason !== "cleared" ? id : null;
  });
  call.on("state", ({ state }) => {
    if (state === "listening" && takesTurns) asked = null; // none is coming
  });
  call.on("ready", ({ mode }) => (takesTurns = mode === "turn"));
  call.on("sound", ({ levels, turn_id: id }) => {
    Object.assign(measures, { bufferMs: call.stats.buffer_ms, underruns: call.stats.underruns });
    if (asked === null || id <= asked || levels.agent <= AUDIBLE) return;
    measures.replyMs = record.now - record.turns.get(asked).end;
    asked = null;
  });
  call.on("audio", (frame) => {
    const ms = call.stats.round_trip_ms + frame.queue_ms + frame.compute_ms;
    measures.frameMs = 0.9 * (measures.frameMs ?? ms) + 0.1 * ms;
  });
  return measures;
}
