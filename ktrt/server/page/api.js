// Calls to the server. Every failure becomes a sentence for the user.

import { apiKey } from "./key.js";

const WRONG_KEY = "The API key is wrong.";
const LOST = "The connection to the server was lost before the reply ended.";

export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

async function call(route, options = {}) {
  const key = apiKey();
  // The server takes no other characters, and fetch would throw on some.
  if (/[^!-~]/.test(key)) throw new ServerError(WRONG_KEY, 401);
  const headers = {
    "Content-Type": "application/json",
    ...(key && { Authorization: `Bearer ${key}` }),
  };
  const response = await fetch(route, { ...options, headers }).catch(() => {
    throw new ServerError(
      "The server cannot be reached. It may have stopped, or the network is down.",
    );
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 401)
    throw new ServerError(key ? WRONG_KEY : "This server needs an API key.", status);
  const body = await response.json().catch(() => null);
  throw new ServerError(
    body?.error?.message ?? `The server answered with status ${status}.`,
    status,
  );
}

export async function servedModel() {
  return (await (await call("v1/models")).json()).data[0];
}

export async function* chatChunks(request, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    body: JSON.stringify(request),
    signal,
  });
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  let pending = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(LOST);
    const lines = (pending + decoder.decode(value, { stream: true })).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(chunk.error.message);
      yield chunk;
    }
  }
}
