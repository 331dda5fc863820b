/** A call to a Duplex server. Make it in a click's handler: browsers allow sound only after one. */
export class Call {
  constructor(setup?: Setup);

  readonly state: State;
  /** While it is true, the agent hears silence. */
  muted: boolean;
  /** In push to talk, whether the user is being heard. */
  readonly talking: boolean;
  /** Samples a second, in both directions. */
  readonly rate: number;
  readonly stats: { round_trip_ms: number; buffer_ms: number; underruns: number };
  /** Resolves when the call has ended and its last transcript has come. */
  readonly closed: Promise<void>;

  /** Returns a function that stops the listening. */
  on<Type extends keyof Events>(type: Type, listener: (event: Events[Type] & { type: Type }) => void): () => void;
  /** Connects, once. `ready` follows, or else `ended` with the reason. */
  start(options?: Options): void;

  // These four wait while the call connects or resumes. They give false if the message may not have got through.

  /** Takes a turn in writing. */
  sendText(text: string): Promise<boolean>;
  /** Presses a key of the keypad: 0 to 9, * or #. */
  press(digit: string | number): Promise<boolean>;
  /** Silences the agent. */
  interrupt(): Promise<boolean>;
  /** Has the agent stop, and say these words. */
  say(text: string): Promise<boolean>;

  /** Plays an audio file as the user's speech. Rejects if it is not audio. */
  play(file: Blob): Promise<void>;
  /** The push-to-talk button, in a call with `endpointing: "manual"`. Letting go ends the user's turn. */
  hold(down: boolean): void;
  /** Ends the call. The transcript of the user's last turn may follow, within 10 s. */
  hangUp(): void;
  /** Ends the call, and waits for nothing. */
  close(): void;
}

export interface Setup {
  /** The server's address. The default is the page's own. */
  url?: string | URL;
  /** A client secret or an API key. A function is asked each time that the call connects or resumes. */
  key?: string | (() => string | Promise<string>);
  /** False for a typed call. */
  microphone?: boolean;
  /** An audio file to `play` as soon as the call is ready. */
  recording?: Blob | null;
  tools?: Tool[];
}

/** The session's options, by their names in Python. */
export interface Options {
  prompt?: string | null;
  voice?: string | { base64: string } | null;
  language?: string | null;
  mode?: "duplex" | "turn" | null;
  endpointing?: "semantic" | "vad" | "manual" | null;
  greeting?: boolean | string;
  transcribe?: boolean | null;
  metadata?: Record<string, string>;
  [name: string]: unknown;
}

export interface Tool {
  name: string;
  description?: string;
  /** A JSON Schema. Nothing checks the arguments against it. */
  parameters?: object;
  /** What the agent says while it runs. */
  filler?: string;
  timeout_s?: number;
  /** What it returns or resolves to goes to the chat model, as text or as JSON. */
  run(args: any): unknown;
}

export type State =
  | "new" | "connecting" | "microphone" | "resuming" | "ended"
  | "listening" | "user" | "thinking" | "tool" | "agent" | "both";

export interface Events {
  ready: { session_id: string; model: string; mode: "duplex" | "turn"; transcribes: boolean };
  state: { state: State };
  /** The words of a whole turn. A later one for the same turn replaces it. */
  transcript: { role: "user" | "agent"; text: string; turn_id: number; final: boolean; private: boolean };
  /** A piece of what the agent is saying. Pieces join with no separator. */
  text: { text: string; turn_id: number | null; at_ms: number };
  turn: {
    kind: "user_started" | "user_ended" | "agent_started" | "agent_ended" | "interrupted" | "backchannel" | "user_idle";
    turn_id: number;
    at_ms: number;
    /** How much of the user's audio the server has had since the boundary. */
    ago_ms: number;
    reason: string;
    text: string | null;
  };
  tool_started: { id: string; name: string; arguments: Record<string, unknown> };
  tool: { id: string; name: string; arguments: Record<string, unknown>; result: string | null; error: string | null };
  timing: { turn_id: number; total_ms: number; stages: Record<string, number> };
  dtmf: { digit: string; at_ms: number };
  /** 80 ms of the agent's voice, as it arrives. The call plays it. */
  audio: { samples: Int16Array; turn_id: number | null; queue_ms: number; compute_ms: number };
  /** 20 ms of both sides, as they were heard. Levels are from 0 to 1. `played_ms` is how far into `turn_id` playback is. */
  sound: { user: Int16Array; agent: Int16Array; levels: { user: number; agent: number }; turn_id: number | null; played_ms: number };
  warning: { code: string; message: string };
  /** A request failed, and the call goes on. */
  error: { code: string; message: string };
  /** It comes once, however the call ends or fails to start. */
  ended: { by: "user" | "agent" | "error"; error: CallError | null };
}

export class CallError extends Error {
  constructor(code: string, message?: string, retryAfter?: number | null);
  readonly code: string;
  /** Seconds after which trying again may help. */
  readonly retry_after: number | null;
}

/** Throw it in a tool to tell the model what went wrong. No other error's text leaves the page. */
export class ToolError extends Error {}
