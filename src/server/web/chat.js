// Sends the conversation, and streams the reply into it.
import { chunks, post, request } from "./api.js";
import { attached, setAttached } from "./attachments.js";
import { $, tell } from "./dom.js";
import { saveFields, settingFields, systemMessages } from "./settings.js";
import { saved } from "./storage.js";
import { callTitle, drawTurn, followEnd } from "./turns.js";

const WAITING = "Waiting for the first token…";
const ENDINGS = {
  length: "Cut off at the limit of tokens",
  tool_calls: "Ended with tool calls",
  stop: "Done",
};

let running = null; // the reply that is coming: its turn, its article and its AbortController

function toMessage({ role, content, images, callId, reasoning, calls, callsAreWhole }) {
  if (role === "assistant") return { role, content, reasoning, tool_calls: callsAreWhole ? calls : [] };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return {
    role,
    tool_call_id: callId,
    content: parts.length ? [...parts, { type: "text", text: content }] : content,
  };
}

/** The first of the last reply's calls that has no result yet. */
function openCall() {
  const last = saved.turns.findLastIndex(({ role }) => role !== "tool");
  const { calls, callsAreWhole } = saved.turns[last] ?? {};
  const index = saved.turns.length - 1 - last;
  return callsAreWhole && index < calls.length ? { ...calls[index], title: callTitle(calls, index) } : null;
}

function showState() {
  $("send").disabled = $("clear").disabled = running !== null;
  $("stop").disabled = running === null;
  const call = running ? null : openCall();
  tell($("asked"), call ? `Type the result of ${call.title}: ${call.function.arguments}` : "");
  $("text").placeholder = call ? "Tool result" : "Message";
  if (!saveFields())
    tell($("error"), "This chat is too large for the browser to keep if the page is reloaded.");
}

function addDelta(turn, delta) {
  turn.reasoning += delta.reasoning ?? "";
  turn.content += delta.content ?? "";
  for (const { index, id, type, function: part } of delta.tool_calls ?? []) {
    turn.calls[index] ??= { id, type, function: { name: part.name, arguments: "" } };
    turn.calls[index].function.arguments += part.arguments ?? "";
  }
}

/** Fills `turn`, and `tokens` with the ids of the prompt and of the output. */
async function stream(body, turn, tokens) {
  let frame = 0;
  let ending = "";
  try {
    for await (const chunk of chunks(await request("/v1/chat/completions", body, running.stop.signal))) {
      tokens.prompt = chunk.prompt_token_ids ?? tokens.prompt;
      turn.note = "";
      for (const { delta, token_ids, finish_reason } of chunk.choices) {
        addDelta(turn, delta);
        tokens.output.push(...(token_ids ?? []));
        ending = finish_reason ?? ending;
      }
      if (chunk.usage) {
        const cached = chunk.usage.prompt_tokens_details?.cached_tokens ?? 0;
        turn.note = `${ENDINGS[ending] ?? ending} · ${cached} of ${chunk.usage.prompt_tokens} prompt tokens were cached`;
      }
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        drawTurn(turn, running.article);
      });
    }
    turn.callsAreWhole = ending === "tool_calls";
  } finally {
    cancelAnimationFrame(frame);
  }
}

async function transcripts({ prompt, output }) {
  const read = async (title, tokens) => {
    const text = await post("/detokenize", { tokens }, AbortSignal.timeout(3000)).then(
      (reply) => reply.prompt,
      (error) => error.message,
    );
    return [`${title} (${tokens.length} tokens)`, text];
  };
  return Promise.all([read("Rendered prompt", prompt), read("Raw output", output)]);
}

/** Returns false if no reply began, which leaves the conversation as it was. */
async function answer(fields) {
  const messages = [...systemMessages(), ...saved.turns.map(toMessage)];
  const streaming = { stream: true, stream_options: { include_usage: true }, return_token_ids: true };
  const turn = { role: "assistant", content: "", reasoning: "", calls: [], transcripts: [], note: WAITING };
  const tokens = { prompt: [], output: [] };
  running = { turn, article: drawTurn(turn), stop: new AbortController() };
  showState();
  try {
    await stream({ messages, ...fields, ...streaming }, turn, tokens);
  } catch (error) {
    turn.note = running.stop.signal.aborted ? "Stopped" : "";
    turn.error = running.stop.signal.aborted ? "" : error.message;
  }
  const began = tokens.output.length > 0;
  if (began) {
    saved.turns.push(turn);
    drawTurn(turn, running.article);
    turn.transcripts = await transcripts(tokens);
    drawTurn(turn, running.article);
  } else {
    running.article.remove();
    tell($("error"), turn.error);
  }
  running = null;
  return began;
}

async function send() {
  const [content, images, call] = [$("text").value, attached(), openCall()];
  if (running || !(content.trim() || images.length || call)) return;
  const fields = settingFields();
  const role = call
    ? { role: "tool", callId: call.id, title: `The result of ${call.title}` }
    : { role: "user" };
  saved.turns.push({ ...role, content, images });
  const article = drawTurn(saved.turns.at(-1));
  $("text").value = "";
  setAttached([]);
  followEnd();
  if (!openCall() && !(await answer(fields))) {
    saved.turns.pop();
    article.remove();
    $("text").value = [content, $("text").value].filter(Boolean).join("\n");
    setAttached([...images, ...attached()]);
  }
  showState();
}

/** Shows how the server is getting on, while a reply has not begun. */
export function showProgress(text) {
  if (!running?.turn.note?.startsWith(WAITING)) return;
  running.turn.note = `${WAITING} ${text}`;
  drawTurn(running.turn, running.article);
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  tell($("error"), "");
  send().catch((error) => tell($("error"), error.message));
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("stop").onclick = () => running?.stop.abort();
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.stop.abort());
$("clear").onclick = () => {
  saved.turns = [];
  $("turns").replaceChildren();
  tell($("error"), "");
  showState();
};
// A reload ends the request. As after Stop, a reply that has begun is kept, and else the message is not sent.
addEventListener("pagehide", () => {
  const turn = running?.turn;
  if (!turn || saved.turns.includes(turn)) return;
  if (turn.content || turn.reasoning) saved.turns.push({ ...turn, note: "Stopped" });
  else $("text").value = saved.turns.pop().content;
  saveFields();
});

for (const turn of saved.turns) drawTurn(turn);
showState();
