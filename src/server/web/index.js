// The page at /. This file watches the server, and shows the controls that suit its model.
import "./index.css";
import { request, root } from "./api.js";
import { showProgress } from "./chat.js";
import { showClients } from "./clients.js";
import { $, tell } from "./dom.js";
import { addSample, prefillRate } from "./plots.js";
import { save, saved } from "./storage.js";
import { showTasks } from "./tasks.js";

// A frozen server keeps its connections open, so only a clock can tell.
const get = (path) => request(path, null, AbortSignal.timeout(4000));
const count = (number) => Math.round(number).toLocaleString("en");

let modelIsKnown = false;
let startTime = 0;

async function showModel() {
  const [model] = (await (await get("/v1/models")).json()).data;
  const chats = model.supported_tasks.includes("generate");
  $("model").textContent = `${model.id} · ${count(model.max_model_len)} tokens of context`;
  $("chat").hidden = !chats;
  $("task").hidden = chats;
  $("attach").hidden = !model.input_modalities.includes("image");
  showTasks(model.supported_tasks);
  showClients(model);
  modelIsKnown = true;
}

async function sample() {
  const now = {};
  const text = await (await get("/metrics")).text();
  for (const [, name, value] of text.matchAll(/^(?:\w+:)?(\w+)(?:\{.*\})? (\S+)$/gm)) {
    now[name] = Number(value);
  }
  // A restart, perhaps with another model, can take less time than there is between two samples.
  if (now.process_start_time_seconds !== startTime) {
    addSample(null);
    modelIsKnown = false;
  }
  startTime = now.process_start_time_seconds;
  addSample(now);
  const speed = prefillRate() ? `, at ${count(prefillRate())} a second` : "";
  if (now.prompt_tokens_pending)
    showProgress(`${count(now.prompt_tokens_pending)} prompt tokens are left${speed}.`);
  else showProgress(now.num_requests_waiting ? `${count(now.num_requests_waiting)} in the queue.` : "");
}

async function refresh() {
  try {
    await sample().catch((error) => {
      addSample(null);
      showProgress("");
      throw error;
    });
    if (!modelIsKnown) await showModel();
    tell($("notice"), "");
  } catch (error) {
    modelIsKnown = false;
    if (error.status === 401) $("key").hidden = false;
    const cause = error.status === undefined ? "The server does not answer." : error.message;
    tell($("notice"), error.status === 401 ? cause : `${cause} This page keeps trying.`);
  }
}

async function poll() {
  await refresh();
  setTimeout(poll, 1000);
}

$("docs").href = `${root}/docs`;
$("key").value = saved.key;
$("key").hidden = !saved.key;
$("key").oninput = () => {
  saved.key = $("key").value.trim();
  save();
  modelIsKnown = false;
};
$("panel").onclick = () => $("panel").setAttribute("aria-pressed", document.body.classList.toggle("server"));
poll();
