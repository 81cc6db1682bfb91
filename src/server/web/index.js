// The page at /. This file watches the server, and shows the controls that suit its model.
import "./index.css";
import { request, root, target } from "./api.js";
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
let loadedModels = "";

async function showModel() {
  const models = (await (await get("/v1/models")).json()).data;
  const model = models.find(({ id }) => id === saved.model) ?? models[0];
  const label = ({ id, status }) => (status === "loaded" ? id : `${id} (${status})`);
  $("models").replaceChildren(...models.map((one) => new Option(label(one), one.id, false, one === model)));
  $("models").hidden = models.length < 2;
  target.model = models.length < 2 ? "" : model.id;
  const chats = model.supported_tasks.includes("generate");
  const facts = model.max_model_len
    ? `${count(model.max_model_len)} tokens of context`
    : "cannot be loaded; the server's log has the cause";
  $("model").textContent = target.model ? facts : `${model.id} · ${facts}`;
  $("chat").hidden = !chats;
  $("task").hidden = chats;
  $("attach").hidden = !model.input_modalities.includes("image");
  showTasks(model.supported_tasks);
  showClients(model, Boolean(target.model));
  modelIsKnown = true;
}

async function sample() {
  const now = {};
  const text = await (await get("/metrics")).text();
  for (const [, name, value] of text.matchAll(/^(?:\w+:)?(\w+)(?:\{.*\})? (\S+)$/gm)) {
    // The plots show the sum over all models, and the fullest cache.
    const before = now[name] ?? 0;
    now[name] = name.endsWith("_perc") ? Math.max(before, Number(value)) : before + Number(value);
  }
  const loaded = text.match(/^sluice:model_loaded.*$/gm)?.join();
  if (loaded !== loadedModels) modelIsKnown = false;
  loadedModels = loaded;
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
  else if (now.model_waiting_requests) showProgress("The model is loading.");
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
$("models").onchange = () => {
  saved.model = target.model = $("models").value;
  save();
  modelIsKnown = false;
  refresh();
};
$("panel").onclick = () => $("panel").setAttribute("aria-pressed", document.body.classList.toggle("server"));
poll();
