// The list of what was said and done. Whatever a user, a model or the server wrote is set as text, and never as HTML.

import { NAMES } from "./record.js";

const MOST_ROWS = 500;

export class Transcript {
  #list; #record; #rows = new WeakMap(); #entries = new WeakMap();

  constructor(list) {
    this.#list = list;
    new ResizeObserver(() => (list.scrollTop = list.scrollHeight)).observe(list); // a problem takes some of its room
  }

  follow(record) {
    if (this.#record) this.#record.onChange = () => {};
    this.#list.replaceChildren();
    this.#record = record;
    record.onChange = (entry) => this.#show(entry);
    record.entries.forEach(record.onChange);
  }

  // An entry has a row for as long as it has words.
  #show(entry) {
    const list = this.#list, following = list.scrollTop + list.clientHeight > list.scrollHeight - 40;
    if (!entry.text.trim()) return this.#rows.get(entry)?.remove();
    const [name, words, detail] = this.#row(entry).children;
    name.textContent = NAMES[entry.role] + (entry.remark ? `, ${entry.remark}` : "");
    words.textContent = entry.text.trim();
    detail.textContent = entry.detail ?? "";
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
