// Draws a record's latest seconds as two lanes: each speaker's loudness, inside the turns that the server declared.

import { NAMES } from "./record.js";
import { BLOCK_MS } from "./v1/js/audio.js";

const GUTTER = 60, MARGIN = 12, BAR_MS = 80;

export function drawTimeline(canvas, record) {
  const { clientWidth: width, clientHeight: height } = canvas, scale = devicePixelRatio;
  Object.assign(canvas, { width: width * scale, height: height * scale });
  const pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
  const use = (name, alpha = 1) => Object.assign(pen, { fillStyle: style.getPropertyValue(`--${name}`), globalAlpha: alpha });
  pen.scale(scale, scale);
  pen.textBaseline = "middle";

  const span = width > 500 ? 20_000 : 10_000, first = Math.max(0, record.now - span);
  const x = (ms) => GUTTER + ((Math.max(ms, first) - first) / span) * (width - GUTTER - MARGIN);
  const lane = (height - 40) / 2, top = { user: 10, agent: 16 + lane };

  pen.font = "11px system-ui, sans-serif";
  for (let second = Math.ceil(first / 5000) * 5; second * 1000 < first + span - 500; second += 5) {
    use("line").fillRect(x(second * 1000), 10, 1, height - 20);
    use("soft").fillText(`${second} s`, x(second * 1000) + 5, height - 12);
  }
  pen.font = "600 12px system-ui, sans-serif";
  for (const role of ["user", "agent"]) {
    use(role).fillText(NAMES[role], 9, top[role] + lane / 2);
    use("line").fillRect(GUTTER, top[role] + lane / 2, width - GUTTER - MARGIN, 1);
  }

  for (const { role, start, end, interrupted, backchannels } of record.turns.values()) {
    if ((end ?? record.now) < first) continue;
    const left = x(start), right = x(end ?? record.now);
    use(role, 0.14).fillRect(left, top[role], right - left, lane);
    if (start >= first) use(role).fillRect(left, top[role], 1, lane);
    if (end !== null) use(interrupted ? "alarm" : role).fillRect(right, top[role], interrupted ? 2 : 1, lane);
    for (const at of backchannels.filter((at) => at >= first)) use("user").fillText("mm", x(at), top.user + 6);
  }

  const barWidth = Math.max(1, x(first + BAR_MS) - x(first) - 1);
  for (const { at, levels } of record.blocks.slice(-span / BLOCK_MS)) {
    for (const role of ["user", "agent"]) {
      const size = Math.min(1, Math.sqrt(levels[role]) * 1.5) * (lane - 8);
      if (size > 3) use(role).fillRect(x(at - (at % BAR_MS)), top[role] + (lane - size) / 2, barWidth, size);
    }
  }
}
