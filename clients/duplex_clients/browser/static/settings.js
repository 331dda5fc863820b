// The form that sets a call up. The browser remembers it between visits, and the key until the tab is closed.

import { languageName } from "./problems.js";
import { CallError } from "./v1/js/duplex.js";

const PERSONAS = {
  Assistant: "You are a friendly voice assistant. Answer in one or two short sentences.",
  Teacher: "You are a wise and friendly teacher. Answer questions or provide advice in a clear and engaging way.",
  "Bike shop": "You work for a bicycle shop. It is open from nine to six, Monday to Saturday. A tune-up costs 60 dollars and takes a day. Keep your answers short.",
  "Small talk": "You enjoy having a good conversation. Talk casually about food and travel.",
  "My own": "",
};
const AGENTS_OWN = "The agent's own";
const MODES = {
  duplex: ["Full duplex", "The model listens while it talks, and decides when to speak.", { mode: "duplex" }],
  turn: ["Take turns", "It answers when you pause. Talk over it to interrupt.", { mode: "turn" }],
  push: ["Push to talk", "Hold the button, or the space bar, while you speak. A recording holds it for you.", { mode: "turn", endpointing: "manual" }],
};
const LANGUAGES = ["en", "de", "es", "fr", "it", "nl", "pl", "pt", "sv", "uk"];
const CHOICES = ["preset", "voice", "mode", "language", "lora", "source"];
const STORE = "duplex-settings-v1", UPLOAD = "/upload";
const MOST_CLIP_BYTES = 12 * 2 ** 20;

const $ = (id) => document.getElementById(id);
// A browser may be set to refuse storage. The page then works, and forgets.
const attempt = (action) => { try { return action(); } catch { return null; } };
let saved = { choices: {}, prompts: {} }; // `prompts` has the edited personas
let model = null;

// Another tab may have written since, so this comes before every change.
function load() {
  const stored = attempt(() => JSON.parse(localStorage.getItem(STORE))) ?? saved;
  saved = { choices: { ...stored.choices }, prompts: { ...stored.prompts } };
}

// A persona that was chosen for a bare model is not pressed on an agent.
const savedAs = (id) => (id === "preset" && model?.has_agent ? "agentsPreset" : id);

const files = new Promise((resolve) => {
  const request = indexedDB.open(STORE);
  request.onupgradeneeded = () => request.result.createObjectStore("files");
  request.onsuccess = () => resolve(() => request.result.transaction("files", "readwrite").objectStore("files"));
}).catch(() => new Promise(() => {}));

function offer(id, choices) {
  $(id).replaceChildren(...choices.map((choice) => new Option(...choice)));
  const chosen = saved.choices[savedAs(id)];
  if (choices.some(([, value]) => value === chosen)) $(id).value = chosen;
}

function showPersona() {
  const prompt = saved.prompts[$("preset").value] ?? PERSONAS[$("preset").value] ?? "";
  if ($("prompt").value !== prompt) $("prompt").value = prompt;
}

function offerPersonas() {
  offer("preset", [...(model?.has_agent ? [AGENTS_OWN] : []), ...Object.keys(PERSONAS)].map((name) => [name, name]));
  showPersona();
}

function show() {
  const preset = PERSONAS[$("preset").value];
  $("prompt").hidden = $("preset").value === AGENTS_OWN;
  $("reset").hidden = !preset || $("prompt").value === preset;
  $("clip-field").hidden = $("voice").value !== UPLOAD;
  $("file-field").hidden = $("source").value !== "file";
  $("lora-field").hidden = $("lora").length < 2;
  $("talk").hidden = $("mode").value !== "push";
  $("mode-hint").textContent = MODES[$("mode").value]?.[1] ?? "";
}

function changed({ target: { id, value, files: chosen } }) {
  load();
  if (CHOICES.includes(id)) saved.choices[savedAs(id)] = value;
  if (id === "prompt") saved.prompts[$("preset").value] = value;
  if (id === "reset") delete saved.prompts[$("preset").value];
  if (id === "preset" || id === "reset") showPersona();
  if (id === "reset") $("prompt").focus(); // the button is about to go
  if (chosen) files.then((store) => store().put(chosen[0], id));
  attempt(() => localStorage.setItem(STORE, JSON.stringify(saved)));
  show();
}

async function chosenVoice() {
  if ($("voice").value !== UPLOAD) return $("voice").value || null;
  const [clip] = $("clip").files;
  if (!clip) throw new CallError("no_file", "Choose a voice clip first.");
  if (!clip.size) throw new CallError("invalid_voice", `${clip.name} is empty.`);
  if (clip.size > MOST_CLIP_BYTES) throw new CallError("invalid_voice", `${clip.name} is over 12 MiB.`);
  const reader = new FileReader();
  await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(clip)).catch(() => {
    throw new CallError("invalid_voice", `${clip.name} could not be read.`);
  });
  return { base64: reader.result.split(",").at(-1) };
}

export const key = () => $("key").value.trim();
export const chosenSource = () => ({ microphone: $("source").value === "microphone", recording: $("source").value === "file" ? $("file").files[0] : null });

// What is left at its default is not sent, so that an agent's own choice overrules nothing.
export async function chosenOptions() {
  const mode = $("mode").value === model.modes[0] ? {} : MODES[$("mode").value][2];
  const named = { language: $("language").value || null, lora: $("lora").value || null, transcribe: model.transcribes || null };
  return { ...mode, ...named, prompt: $("prompt").hidden ? null : $("prompt").value, voice: await chosenVoice() };
}

// It takes the server's list: the model, and then its adapters.
export function offerModels([base, ...adapters]) {
  model = base;
  offerPersonas();
  const upload = model.takes_clips ? [["Upload a clip…", UPLOAD]] : [];
  offer("voice", [["Default", ""], ...model.voices.map((name) => [name, name]), ...upload]);
  offer("mode", [...model.modes, "push"].map((mode) => [MODES[mode][0], mode]));
  offer("lora", [["None", ""], ...adapters.map(({ id }) => [id, id])]);
  show();
}

load();
offerPersonas();
offer("language", [["Default", ""], ["Detect", "auto"], ...LANGUAGES.map((code) => [languageName(code), code])]);
offer("source", [["Microphone", "microphone"], ["A recording", "file"], ["Typing only", "typing"]]);
show();
addEventListener("storage", () => {
  load();
  showPersona();
  show();
});
$("setup").oninput = $("setup").onchange = $("reset").onclick = changed;
$("key").value = attempt(() => sessionStorage.getItem(STORE)) ?? "";
$("key").oninput = () => attempt(() => sessionStorage.setItem(STORE, key()));
for (const id of ["clip", "file"]) {
  files.then((store) => (store().get(id).onsuccess = ({ target: { result } }) => {
    if (!result || $(id).files.length) return;
    const transfer = new DataTransfer();
    transfer.items.add(result);
    $(id).files = transfer.files;
  }));
}
