// Plain requests to the server.

import { CallError } from "./errors.js";

export const PATIENCE_MS = 8000; // for a server that has been reached, and says nothing

// Gives the answer's JSON, if it has any, or throws the server's refusal.
export async function ask(url, key, method = "GET") {
  // A header holds bytes, and `fetch` throws on any character that is not one.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const request = new AbortController(), timer = setTimeout(() => request.abort(), PATIENCE_MS);
  const response = await fetch(url, { method, headers, signal: request.signal }).catch(() => null);
  const body = await response?.json().catch(() => null);
  clearTimeout(timer);
  if (request.signal.aborted) throw new CallError("server_silent");
  if (response?.ok) return body;
  const refusal = body?.error ?? body;
  if (refusal?.code) throw new CallError(refusal.code, refusal.message, refusal.retry_after);
  throw new CallError(response?.status === 503 ? "server_full" : "connection_failed"); // a load balancer's has no code
}
