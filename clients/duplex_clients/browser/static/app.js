// The page. Whatever a user, a model or the server wrote is set as `textContent`, and never as HTML.

import { Call } from "./call.js";
import { CallError, authorization } from "./connection.js";
import { NAMES, Record } from "./record.js";
import { drawTimeline } from "./timeline.js";

const PERSONAS = {
  Assistant: "You are a friendly voice assistant. Answer in one or two short sentences.",
  Teacher: "You are a wise and friendly teacher. Answer questions or provide advice in a clear and engaging way.",
  "Bike shop": "You work for a bicycle shop. It is open from nine to six, Monday to Saturday. A tune-up costs 60 dollars and takes a day. Keep your answers short.",
  "Small talk": "You enjoy having a good conversation. Talk casually about food and travel.",
  "My own": "",
};
const MODES = {
  duplex: ["Full duplex", "The model listens while it talks, and decides when to speak.", { mode: "duplex" }],
  turn: ["Take turns", "It answers when you pause. Talk over it to interrupt.", { mode: "turn" }],
  push: ["Push to talk", "Hold the button, or the space bar, while you speak.", { mode: "turn", endpointing: "manual" }],
};
const STATES = {
  off: "Not connected", connecting: "Connecting…", resuming: "Reconnecting…", idle: "Listening",
  user: "You are speaking", waiting: "Thinking…", agent: "The agent is speaking", both: "Both are speaking",
};
const PROBLEMS = {
  insecure: "Browsers allow live audio only on https or localhost. Start the server with --ssl DIR, or open it as localhost.",
  microphone_refused: "The microphone was refused. Allow it in the address bar, or set “Your side” to a recording.",
  no_microphone: "No microphone could be opened. Connect one, or set “Your side” to a recording.",
  unauthorized: "This server needs an API key. Enter a valid one below.",
  server_full: "The server is full. Try again in a few seconds.",
  connection_failed: "The server could not be reached, or does not take calls from this address (see --allow-origin).",
  resume_failed: "The connection was lost, and the call could not be resumed. Start a new one.",
};
const UPLOAD = "/upload";
const MOST_CLIP_BYTES = 12 * 2 ** 20;

const $ = (id) => document.getElementById(id);
const rows = new WeakMap();
let call = null, record = new Record(48_000), model = null;

function showProblem(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error ? (PROBLEMS[error.code] ?? error.message) : "";
  if (error?.code === "unauthorized") {
    $("key-field").hidden = false;
    $("model").textContent = "";
    $("key").focus();
  }
}

async function get(path) {
  let response, body;
  try {
    response = await fetch(path, { headers: authorization($("key").value.trim()) });
    body = response.status === 503 ? await response.json().catch(() => ({ code: "server_full" })) : await response.json();
  } catch {
    throw new CallError("connection_failed");
  }
  if (!response.ok) throw new CallError(body.code, body.message);
  return body;
}

async function findModel() {
  const [found] = (await get("v1/models")).data;
  const { device, notice } = await get("health");
  if (found.id === model?.id) return;
  model = found;
  $("model").textContent = `${model.id} on ${device}`;
  Object.assign($("notice"), { textContent: notice ?? "", hidden: !notice });
  const voices = [["Default", ""], ...model.voices.map((name) => [name, name]), ...(model.takes_clips ? [["Upload a clip…", UPLOAD]] : [])];
  $("voice").replaceChildren(...voices.map((voice) => new Option(...voice)));
  $("mode").replaceChildren(...[...model.modes, "push"].map((mode) => new Option(MODES[mode][0], mode)));
  showSettings();
}

function showSettings() {
  $("clip-field").hidden = $("voice").value !== UPLOAD;
  $("file-field").hidden = $("source").value !== "file";
  $("talk").hidden = $("mode").value !== "push";
  $("mode-hint").textContent = MODES[$("mode").value]?.[1] ?? "";
}

function chosenFile(id, what) {
  if ($(`${id}-field`).hidden) return null;
  if (!$(id).files.length) throw new CallError("no_file", `Choose ${what} first.`);
  return $(id).files[0];
}

async function chosenVoice() {
  const clip = chosenFile("clip", "a voice clip");
  if (!clip) return $("voice").value || null;
  if (clip.size > MOST_CLIP_BYTES) throw new CallError("invalid_voice", "The voice clip is over 12 MiB. Use a shorter one.");
  const reader = new FileReader();
  await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(clip));
  return { base64: reader.result.split(",").at(-1) };
}

function showTurn(turn) {
  const list = $("transcript"), following = list.scrollTop + list.clientHeight > list.scrollHeight - 40;
  if (!rows.has(turn)) {
    if (!turn.text) return;
    const row = Object.assign(document.createElement("li"), { className: turn.role });
    row.append(document.createElement("b"), document.createElement("span"));
    // A user's words can arrive after the agent has begun its answer.
    const later = [...record.turns.values()].find((other) => other.start > turn.start && rows.get(other)?.isConnected);
    list.insertBefore(row, later ? rows.get(later) : null);
    rows.set(turn, row);
    if (list.children.length > 500) list.firstChild.remove();
  }
  const [name, words] = rows.get(turn).children;
  name.textContent = NAMES[turn.role] + (turn.interrupted ? ", interrupted" : "");
  words.textContent = turn.text.trim();
  if (following) list.scrollTop = list.scrollHeight;
}

async function start() {
  showProblem(null);
  if (!isSecureContext) return showProblem({ code: "insecure" });
  const mine = (call = new Call({ turn: showTurn, problem: showProblem, ended: hangUp })); // in the click, as audio must be
  try {
    await findModel();
    const options = { ...MODES[$("mode").value][2], prompt: $("prompt").value, voice: await chosenVoice() };
    if (model.transcribes) options.transcribe = true;
    const file = chosenFile("file", "a recording");
    if (call !== mine) return;
    record = mine.record;
    $("transcript").replaceChildren();
    await mine.start(options, $("key").value.trim(), file);
  } catch (error) {
    if (call === mine) hangUp(error);
  }
}

async function hangUp(error) {
  call?.stop();
  call = null;
  // A browser hides why a socket was refused, so ask.
  showProblem(error?.code === "connection_failed" ? await get("ready").then(() => error, (reason) => reason) : error);
}

function render() {
  const set = (id, text) => $(id).textContent !== text && ($(id).textContent = text);
  const state = call?.state ?? "off", ms = (value) => (Number.isFinite(value) ? `${Math.round(value)} ms` : "–");
  set("state", STATES[state]);
  set("call", call ? "Hang up" : "Start call");
  $("state").dataset.state = state;
  $("call").classList.toggle("live", Boolean(call));
  $("mute").ariaPressed = String(Boolean(call?.muted));
  $("settings").disabled = Boolean(call);
  $("controls").disabled = state === "off" || state === "connecting";
  $("downloads").disabled = !record.blocks.length;
  if (call) {
    for (const name of ["reply", "frame", "buffer"]) set(`${name}-ms`, ms(call.measures[`${name}Ms`]));
    set("underruns", String(call.measures.underruns ?? "–"));
  }
  drawTimeline($("timeline"), record);
}

function talk(down) {
  $("talk").ariaPressed = String(down);
  call?.talk(down);
}

function save(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    action();
    render();
  };
}

onSubmit("setup", () => (call ? hangUp(null) : start()));
onSubmit("say-form", () => {
  call?.say($("say").value);
  $("say").value = "";
});
$("setup").onchange = showSettings;
$("preset").onchange = () => ($("prompt").value = PERSONAS[$("preset").value]);
$("prompt").oninput = () => ($("preset").value = "My own");
$("key").onchange = () => {
  showProblem(null);
  findModel().catch(showProblem);
};
$("interrupt").onclick = () => call?.interrupt();
$("mute").onclick = () => call && (call.muted = !call.muted);
$("save-audio").onclick = () => save(record.wav(), "duplex-call.wav");
$("save-text").onclick = () => save(record.text(), "duplex-call.txt");
$("talk").onpointerdown = () => talk(true);
for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => talk(false));
for (const type of ["keydown", "keyup"]) {
  addEventListener(type, (event) => {
    if (event.code !== "Space" || !call || $("talk").hidden || event.target.matches("input, textarea")) return;
    event.preventDefault();
    talk(type === "keydown");
  });
}
addEventListener("pagehide", () => call && hangUp(null));

$("preset").replaceChildren(...Object.keys(PERSONAS).map((name) => new Option(name)));
$("prompt").value = PERSONAS.Assistant;
if (!isSecureContext) showProblem({ code: "insecure" });
findModel().catch(showProblem);
render();
setInterval(render, 50);
