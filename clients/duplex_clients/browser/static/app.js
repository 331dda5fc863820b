// The page: its buttons and keys, and the call that they act on.

import { saveAudio, saveTranscript } from "./files.js";
import { measure } from "./measures.js";
import { explain } from "./problems.js";
import { Record } from "./record.js";
import * as settings from "./settings.js";
import { drawTimeline } from "./timeline.js";
import { Transcript } from "./transcript.js";
import { Call, CallError } from "./v1/js/duplex.js";
import { ask } from "./v1/js/http.js";

const STATES = {
  new: "Connecting…", connecting: "Connecting…", microphone: "Allow the microphone…", resuming: "Reconnecting…", listening: "Listening",
  user: "You are speaking", thinking: "Thinking…", tool: "Running a tool…", agent: "The agent is speaking", both: "Both are speaking",
};
const NO_CALL = "Not connected";
const ENDINGS = { user: "You hung up", agent: "The agent hung up", error: "The call was cut off" };
const UNREMARKABLE = ["silence_skipped", "nothing_to_commit", "unknown_turn"];

const $ = (id) => document.getElementById(id);
const transcript = new Transcript($("transcript"));
let call = null, ending = NO_CALL, models = null; // `call` is null between calls
let shown = { call: null, record: new Record(), measures: {} }; // the latest call that connected

function showProblem(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error ? explain(error, settings.key()) : "";
  if (error?.code === "unauthorized") {
    $("key-field").hidden = false;
    $("key").focus();
  }
}

async function findModels() {
  try {
    const [{ data }, { device, notice }] = [await ask("v1/models", settings.key()), await ask("health")];
    $("model").textContent = `${data[0].id} on ${device}`;
    Object.assign($("notice"), { textContent: notice ?? "", hidden: !notice });
    if (JSON.stringify(data) !== JSON.stringify(models)) settings.offerModels((models = data));
  } catch (error) {
    $("model").textContent = "";
    throw error;
  }
}

async function start() {
  showProblem(null);
  shown.call?.close();
  const source = settings.chosenSource();
  // It is made in the click, as audio must be.
  const mine = (call = new Call({ url: new URL(".", location.href), key: settings.key(), ...source }));
  follow(mine, !source.microphone && !source.recording);
  try {
    await findModels();
    mine.start(await settings.chosenOptions());
  } catch (error) {
    if (call !== mine) return;
    mine.close();
    showProblem(error);
  }
}

function follow(mine, isTyped) {
  const record = new Record().follow(mine), view = { call: mine, record, measures: measure(mine, record) };
  let hasFailed = false;
  mine.on("ready", () => { // until now, the last call was still there to be saved
    shown = view;
    showProblem(null);
    transcript.follow(record);
    render();
    if (!$("talk").hidden) $("talk").focus(); // so that the space bar talks, and does not press Hang up
    else if (isTyped) $("message").focus();
  });
  mine.on("ended", ({ by, error }) => {
    [call, ending] = [null, shown === view ? ENDINGS[by] : NO_CALL];
    showProblem(error);
  });

  // A warning stays, in its place in the transcript. A failure is shown through its apology, until the agent next speaks.
  function trouble(event) {
    if (UNREMARKABLE.includes(event.code)) return;
    if (event.code === "slow_start") return showProblem(event);
    isTyped ||= event.code.includes("microphone");
    if (event.type === "warning" && event.code !== "no_response") return record.add("note", explain(event));
    if (event.type === "error" || !hasFailed) showProblem(event); // an error says why there was no response
    hasFailed = true;
  }
  mine.on("warning", trouble);
  mine.on("error", trouble);
  mine.on("turn", ({ kind }) => {
    if (kind === "agent_started" && !hasFailed) showProblem(null);
    if (kind.endsWith("_started")) hasFailed = false;
  });
}

function render() {
  const set = (id, text) => $(id).textContent !== text && ($(id).textContent = text);
  const ms = (value) => (Number.isFinite(value) ? `${Math.round(value)} ms` : "–");
  const { record, measures } = shown, focused = document.activeElement;
  set("state", call ? STATES[call.state] : ending);
  set("call", call ? "Hang up" : "Start call");
  $("state").dataset.state = call?.state ?? "ended";
  $("call").classList.toggle("live", Boolean(call));
  $("mute").ariaPressed = String(Boolean(call?.muted));
  $("talk").ariaPressed = String(Boolean(call?.talking));
  $("settings").disabled = Boolean(call);
  $("controls").disabled = !call || call !== shown.call;
  $("downloads").disabled = !shown.call;
  // Someone who is still typing must not press Start call with their next space.
  if (focused?.matches(":disabled")) $(focused.matches("#message, #say") ? "transcript" : "call").focus();
  for (const name of ["reply", "frame", "buffer"]) set(`${name}-ms`, ms(measures[`${name}Ms`]));
  set("underruns", String(measures.underruns ?? "–"));
  drawTimeline($("timeline"), record);
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    action();
    render();
  };
}

// Words that `send` could not deliver go back into their field.
function onText(id, send) {
  onSubmit(`${id}-form`, async () => {
    const text = $(id).value;
    if (!call || !text.trim()) return;
    $(id).value = "";
    if (!(await send(text))) $(id).value ||= text;
  });
}

async function sendMessage(text) {
  const { record } = shown, entry = record.addTyped(text);
  return (await call.sendText(text)) || !record.undelivered(entry);
}

// Space talks unless the focus is on something that has its own use for it. On the button itself, Enter talks too.
function talkByKey(event) {
  if (!call || $("talk").hidden) return;
  const onButton = event.target === $("talk"), free = !event.target.matches("input, textarea, select, button, summary");
  if (!(event.key === " " && (onButton || free)) && !(event.key === "Enter" && onButton)) return;
  event.preventDefault();
  call.hold(event.type === "keydown");
}

onSubmit("setup", () => (call ? call.hangUp() : start()));
onText("say", (text) => call.say(text));
onText("message", sendMessage);
$("call").onclick = (event) => { if (event.detail > 1) event.preventDefault(); }; // a double click must not undo itself
$("key").onkeydown = (event) => { if (call && event.key === "Enter") event.preventDefault(); };
$("key").onchange = () => {
  showProblem(null);
  findModels().catch(showProblem);
};
$("interrupt").onclick = () => call?.interrupt();
$("mute").onclick = () => call && (call.muted = !call.muted);
$("play").onclick = () => $("another").click();
$("another").onchange = async () => {
  const [file] = $("another").files;
  if (file) await call?.play(file).catch(showProblem);
  $("another").value = ""; // so that the same file can be chosen again
};
$("keys").append(...[..."123456789*0#"].map((digit) => (
  Object.assign(document.createElement("button"), { textContent: digit, onclick: () => call?.press(digit) })
)));
$("save-audio").onclick = () => saveAudio(shown.record);
$("save-text").onclick = async () => {
  const { call: saved, record } = shown;
  if (saved !== call) await saved.closed; // its last words may still be on their way
  saveTranscript(record);
};
$("talk").onpointerdown = () => call?.hold(true);
$("talk").onblur = () => call?.hold(false);
for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => call?.hold(false));
for (const type of ["keydown", "keyup"]) addEventListener(type, talkByKey);
addEventListener("pagehide", () => (call ?? shown.call)?.close());

if (!isSecureContext) showProblem(new CallError("insecure"));
findModels().catch(showProblem);
render();
setInterval(render, 50);
