// The list of what was said and done. Whatever a user, a model or the server wrote is set as text, and never as HTML.

import { NAMES } from "./record.js";

const MOST_ROWS = 500;
const STAGES = {
  endpointing: "end of turn", queue: "queue", transcription: "transcription", floor: "earlier speech", app: "app",
  knowledge: "knowledge", chat: "chat model", tools: "tools", voice: "voice",
};

export class Transcript {
  #list; #rows = new WeakMap(); #entries = new WeakMap();

  constructor(list) {
    this.#list = list;
  }

  clear() {
    this.#list.replaceChildren();
  }

  // `entry` is one of a record's turns or notes. It has a row for as long as it has words.
  show(entry) {
    const list = this.#list, following = list.scrollTop + list.clientHeight > list.scrollHeight - 40;
    if (!entry.text.trim()) return this.#rows.get(entry)?.remove();
    const [name, words, stages] = this.#row(entry).children;
    name.textContent = NAMES[entry.role] + (entry.interrupted ? ", interrupted" : "");
    words.textContent = entry.text.trim();
    stages.textContent = Object.entries(entry.stages ?? {})
      .filter(([, ms]) => ms >= 1)
      .map(([stage, ms]) => `${STAGES[stage] ?? stage} ${Math.round(ms)} ms`)
      .join(" · ");
    if (following) list.scrollTop = list.scrollHeight;
  }

  #row(entry) {
    if (this.#rows.get(entry)?.isConnected) return this.#rows.get(entry);
    const row = Object.assign(document.createElement("li"), { className: entry.role });
    row.append(...["b", "span", "small"].map((tag) => document.createElement(tag)));
    // A user's words can arrive after the agent has begun its answer.
    const later = [...this.#list.children].find((other) => this.#entries.get(other).order > entry.order);
    this.#list.insertBefore(row, later ?? null);
    this.#rows.set(entry, row);
    this.#entries.set(row, entry);
    if (this.#list.children.length > MOST_ROWS) this.#list.firstChild.remove();
    return row;
  }
}
