// What a call can end with. The server's errors bring their own words, and these are the client's.

const MESSAGES = {
  insecure: "Browsers allow live audio only on https or localhost. Start the server with --ssl DIR, or open it as localhost.",
  microphone_refused: "The microphone was refused, so this call is typed. To speak, allow it in the address bar and call again.",
  no_microphone: "There is no working microphone, so this call is typed. To speak, connect one and call again.",
  no_speakers: "The browser could not start its audio. Connect speakers or headphones, and try again.",
  connection_failed: "The server could not be reached, or does not take calls from this page's address (see --allow-origin).",
  server_silent: "The server is not answering. Check that it is running and not stuck, and try again.",
  start_timeout: "The server took the call, and was not ready after three minutes. It may be loading a model: see its log, and try again.",
  server_full: "The server is full. Try again in a few seconds.",
  connection_lost: "The connection was lost, and the call could not be resumed. Start a new one.",
};

export class CallError extends Error {
  name = "CallError";

  constructor(code, message = MESSAGES[code], retryAfter = null) {
    super(message);
    Object.assign(this, { code, retry_after: retryAfter });
  }
}
