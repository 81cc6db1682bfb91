// Requests to the server that gave this page.
import { saved } from "./storage.js";

export const root = location.origin + location.pathname.replace(/\/(docs|redoc)?\/?$/, "");

/** Its message is for the user. `status` is 0 if no reply came. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function causeOf(reply) {
  if (reply.status === 401) {
    return saved.key
      ? "The API key is wrong."
      : "This server needs an API key. Enter it at the top of the page.";
  }
  // A proxy's error is not JSON.
  const message =
    (await reply.json().catch(() => null))?.error?.message ?? `The server answered ${reply.status}`;
  return `${message[0].toUpperCase()}${message.slice(1)}${/[.?!]$/.test(message) ? "" : "."}`;
}

/** The model that requests name. It is empty unless the server lists several. */
export const target = { model: "" };

function encoded(body) {
  if (!(body instanceof FormData)) return JSON.stringify({ model: target.model || undefined, ...body });
  if (target.model) body.set("model", target.model);
  return body;
}

export async function request(path, body, signal) {
  if (/[^ -~]/.test(saved.key))
    throw new ApiError(401, "The API key is wrong: it has a character that is not ASCII.");
  const headers = saved.key ? { authorization: `Bearer ${saved.key}` } : {};
  const sent = body && { method: "POST", body: encoded(body) };
  const reply = await fetch(root + path, { headers, signal, ...sent }).catch(() => {
    throw new ApiError(0, "The server does not answer.");
  });
  if (!reply.ok) throw new ApiError(reply.status, await causeOf(reply));
  return reply;
}

export const post = async (path, body, signal) => (await request(path, body, signal)).json();

/** The JSON of each server-sent event. */
export async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(0, "The connection to the server was lost.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ApiError(500, chunk.error.message);
      yield chunk;
    }
  }
}
