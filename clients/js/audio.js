// The microphone or a recording in, and the speakers out, at the device's own rate. The server resamples.

import { CallError } from "./errors.js";
import { PATIENCE_MS } from "./http.js";

export const BLOCK_MS = 20;
export const AUDIBLE = 0.004;
export const loudness = (samples) => Math.sqrt(samples.reduce((sum, sample) => sum + sample * sample, 0) / samples.length) / 32768;

// Neither loading from a server that hangs, nor Firefox with no output device, ever answers.
const inTime = (promise, code) => new Promise((resolve, reject) => {
  const timer = setTimeout(() => reject(new CallError(code)), PATIENCE_MS);
  promise.then(resolve, reject).finally(() => clearTimeout(timer));
});

export class Audio {
  #context = new AudioContext({ latencyHint: "interactive" });
  #node; #microphone; #recording; #closed = false;
  rate = this.#context.sampleRate;

  async open(onMessage) {
    if (!isSecureContext) throw new CallError("insecure");
    const loaded = this.#context.audioWorklet.addModule(new URL("./worklet.js", import.meta.url));
    await inTime(loaded.catch(() => Promise.reject(new CallError("connection_failed"))), "server_silent");
    this.#node = new AudioWorkletNode(this.#context, "call", { channelCount: 1, channelCountMode: "explicit", outputChannelCount: [1] });
    this.#node.port.onmessage = ({ data }) => onMessage(data);
    this.#node.connect(this.#context.destination);
  }

  // `onTrouble` is told if there is no microphone to be had, now or later.
  async listen(onTrouble) {
    try {
      const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true };
      this.#microphone = await navigator.mediaDevices.getUserMedia({ audio });
    } catch (error) {
      return onTrouble(new CallError(error.name === "NotAllowedError" ? "microphone_refused" : "no_microphone"));
    }
    if (this.#closed) return this.close(); // hung up while the browser was asking
    this.#microphone.getTracks()[0].onended = () => onTrouble(new CallError("no_microphone"));
    this.#context.createMediaStreamSource(this.#microphone).connect(this.#node);
  }

  start() {
    return inTime(this.#context.resume(), "no_speakers");
  }

  async decode(file) {
    try {
      return await this.#context.decodeAudioData(await file.arrayBuffer());
    } catch {
      throw new CallError("invalid_audio", `${file.name ?? "The recording"} is ${file.size ? "not audio that this browser can play" : "empty"}.`);
    }
  }

  // A decoded recording takes the place of one that is still playing.
  play(buffer) {
    if (this.#closed) return;
    this.#recording?.stop();
    const source = (this.#recording = new AudioBufferSourceNode(this.#context, { buffer }));
    source.onended = () => this.#recording === source && (this.#recording = null);
    source.connect(this.#node);
    source.connect(this.#context.destination);
    source.start();
  }

  get playing() {
    return Boolean(this.#recording);
  }

  tell(type, fields = {}) {
    this.#node.port.postMessage({ type, ...fields });
  }

  close() {
    this.#microphone?.getTracks().forEach((track) => track.stop());
    if (this.#node) this.#node.port.onmessage = null;
    if (!this.#closed) this.#context.close();
    this.#closed = true;
  }
}
