// Who has the floor, as the person at the page hears it.

import { AUDIBLE, BLOCK_MS } from "./audio.js";

const PAUSE_MS = 1000; // an agent that is silent for longer, in its own turn, is waiting for something

export class Floor {
  userHasTurn = false;
  awaitsReply = false;
  #agentHasTurn = false; #takesTurns = false; #quietMs = 0; #tools = 0;

  get state() {
    if (this.#agentHasTurn && this.#quietMs < PAUSE_MS) return this.userHasTurn ? "both" : "agent";
    if (this.userHasTurn) return "user";
    if (this.#tools) return "tool";
    return this.#agentHasTurn || this.awaitsReply ? "thinking" : "listening";
  }

  take(event) {
    switch (event.kind ?? event.type) {
      case "ready":
        this.#takesTurns = event.mode === "turn";
        break;
      case "sound":
        this.#quietMs = event.levels.agent > AUDIBLE ? 0 : this.#quietMs + BLOCK_MS;
        break;
      case "user_started":
      case "user_ended":
        this.userHasTurn = event.kind === "user_started";
        this.awaitsReply = this.#takesTurns && !this.userHasTurn && event.reason !== "cleared";
        break;
      case "agent_started":
        [this.#agentHasTurn, this.awaitsReply, this.#quietMs] = [true, false, 0];
        break;
      case "agent_ended":
        this.#agentHasTurn = false;
        break;
      case "tool_started":
      case "tool":
        this.#tools += event.type === "tool" ? -1 : 1;
        break;
      case "warning":
        if (event.code === "no_response") this.awaitsReply = false;
    }
  }
}
