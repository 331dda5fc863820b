// What went wrong, and what to do next. The server writes for programmers, so some of its messages are put into the page's words.

const INSTEAD = {
  server_full: "The server is full. Try again in a few seconds.",
  server_stopping: "The server is shutting down. Wait until it is running again, and start a new call.",
  forbidden_origin: `The server does not take calls from this address. Start it with --allow-origin ${location.origin}`,
  no_response: "The agent did not answer. Ask again. If it stays silent, look at the server's log.",
  text_unsupported: "This model only listens, so it cannot read a message. Speak, or start the server with --llm-url.",
  prompt_ignored: "This model takes no persona, so yours has no effect.",
  history_trimmed: "The call has grown long, so the agent has forgotten how it began.",
  speech_dropped: "The server fell behind, and missed some of what you said.",
  idle_timeout: "The server ended the call, since it had heard nothing for a long time.",
};
const NEXT_STEP = {
  transcription_failed: "Say it again.",
  invalid_audio: "Choose a WAV, MP3, FLAC or Ogg file.",
  invalid_voice: "Choose another clip, or one of the listed voices.",
};
const SETTINGS = { prompt: "persona", lora: "adapter", endpointing: "mode" };
const COMMANDS = { Say: "put words in its mouth", Interrupt: "interrupt it" };

const languageNames = new Intl.DisplayNames("en", { type: "language" });
export const languageName = (code) => languageNames.of(code);

const withLanguageNames = (message) => message
  .replace(/(?:the language |(?<=so one for ))'([a-z]{2,3})'/g, (_, code) => languageName(code))
  .replace(/(?<=It knows )[a-z]{2,3}(, [a-z]{2,3})*(?=\.)/, (codes) => codes.split(", ").map(languageName).sort().join(", "));

function aboutKey(key) {
  if (!key) return "This server needs an API key. Enter it below.";
  const odd = key.match(/[^ -~]|["']/u)?.[0];
  return `The server did not accept that key.${odd ? ` It has the character ${odd}, which may have come from copying it.` : " Check it, and enter it again."}`;
}

function afterFailedAnswer(message) {
  if (/too long|context_(length|size)/.test(message)) return "Hang up, and shorten the persona.";
  return message.includes("chat server") ? "Ask again. If that fails too, check the chat server." : "Ask again.";
}

export function explain({ code, message }, key) {
  switch (code) {
    case "unauthorized":
      return aboutKey(key);
    case "answer_failed":
      return `${message} ${afterFailedAnswer(message)}`;
    case "option_overruled": {
      const names = message.split(": ").at(-1).match(/[\w.]*\w/g).map((name) => SETTINGS[name] ?? name);
      return `This server's agent chooses the ${new Intl.ListFormat("en").format(new Set(names))}, so your choice was not used.`;
    }
    case "not_allowed": {
      const action = COMMANDS[message.match(/may not send (\w+)/)?.[1]];
      return action ? `This agent does not let callers ${action}.` : message;
    }
    default:
      return INSTEAD[code] ?? `${withLanguageNames(message)} ${NEXT_STEP[code] ?? ""}`.trim();
  }
}
