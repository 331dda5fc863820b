// The microphone or a recording in, and the speakers out, at the device's own rate. The server resamples.

import { CallError } from "./connection.js";

export class Audio {
  #context = new AudioContext({ latencyHint: "interactive" });
  #node; #microphone; #recording; #closed = false;
  rate = this.#context.sampleRate;

  async open(file, continuous, onMessage) {
    await this.#context.audioWorklet.addModule("worklet.js");
    const mono = { channelCount: 1, channelCountMode: "explicit", outputChannelCount: [1] };
    this.#node = new AudioWorkletNode(this.#context, "call", { ...mono, processorOptions: { continuous } });
    this.#node.port.onmessage = ({ data }) => onMessage(data);
    this.#node.connect(this.#context.destination);
    await (file ? this.#load(file) : this.#listen());
    await this.#context.resume();
  }

  async #listen() {
    try {
      const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true };
      this.#microphone = await navigator.mediaDevices.getUserMedia({ audio });
    } catch (error) {
      throw new CallError(error.name === "NotAllowedError" ? "microphone_refused" : "no_microphone");
    }
    if (this.#closed) return this.close(); // hung up while the browser was asking
    this.#context.createMediaStreamSource(this.#microphone).connect(this.#node);
  }

  async #load(file) {
    try {
      const buffer = await this.#context.decodeAudioData(await file.arrayBuffer());
      this.#recording = new AudioBufferSourceNode(this.#context, { buffer });
    } catch {
      throw new CallError("invalid_audio", `${file.name} is not audio that this browser can play.`);
    }
    this.#recording.connect(this.#node);
    this.#recording.connect(this.#context.destination);
  }

  startRecording() {
    this.#recording?.start();
  }

  tell(message) {
    this.#node.port.postMessage(message);
  }

  close() {
    this.#microphone?.getTracks().forEach((track) => track.stop());
    if (this.#node) this.#node.port.onmessage = null;
    if (!this.#closed) this.#context.close();
    this.#closed = true;
  }
}
