// Commands that connect clients to this server. The manual ones set what `sluice launch` sets.
import { root } from "./api.js";
import { $, add, addCode, addDetails } from "./dom.js";
import { saved } from "./storage.js";

const quoted = (value) =>
  /^[\w./:=@-]+$/.test(value) ? value : `'${String(value).replaceAll("'", "'\\''")}'`;
const assignments = (variables) =>
  Object.entries(variables).map(([name, value]) => `${name}=${quoted(value)}`);
const command = (...lines) => lines.join(" \\\n  ");

function agents({ id, max_model_len: context }, key) {
  const output = Math.min(Math.floor(context / 4), 32000);
  const models = ["MODEL", "DEFAULT_HAIKU_MODEL", "DEFAULT_SONNET_MODEL", "DEFAULT_OPUS_MODEL"];
  const claude = {
    ANTHROPIC_BASE_URL: root,
    ANTHROPIC_AUTH_TOKEN: key,
    ANTHROPIC_API_KEY: "",
    ...Object.fromEntries(models.map((name) => [`ANTHROPIC_${name}`, id])),
    CLAUDE_CODE_SUBAGENT_MODEL: id,
    CLAUDE_CODE_MAX_CONTEXT_TOKENS: context,
    CLAUDE_CODE_MAX_OUTPUT_TOKENS: output,
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1,
  };
  const codex = Object.entries({
    model: id,
    model_provider: "sluice",
    model_context_window: context,
    "model_providers.sluice.name": "sluice",
    "model_providers.sluice.base_url": `${root}/v1`,
    "model_providers.sluice.env_key": "SLUICE_API_KEY",
    "model_providers.sluice.wire_api": "responses",
  }).map(([name, value]) => `-c ${quoted(`${name}=${JSON.stringify(value)}`)}`);
  const provider = {
    npm: "@ai-sdk/openai-compatible",
    options: { baseURL: `${root}/v1`, apiKey: key },
    models: { [id]: { limit: { context, output } } },
  };
  const config = { model: `sluice/${id}`, small_model: `sluice/${id}`, provider: { sluice: provider } };
  const opencode = { OPENCODE_CONFIG_CONTENT: JSON.stringify(config), OPENCODE_DISABLE_MODELS_FETCH: 1 };
  return [
    ["Claude Code", "claude", command(...assignments(claude), "claude")],
    ["Codex", "codex", command(`SLUICE_API_KEY=${quoted(key)} codex`, ...codex)],
    ["OpenCode", "opencode", command(...assignments(opencode), "opencode")],
  ];
}

function curl({ id: model, supported_tasks: tasks }) {
  const json = (body) => [
    "-H 'Content-Type: application/json'",
    `-d ${quoted(JSON.stringify({ model, ...body }))}`,
  ];
  const examples = {
    generate: ["/v1/chat/completions", ...json({ messages: [{ role: "user", content: "Hello" }] })],
    render: ["/v1/chat/completions/render", ...json({ messages: [{ role: "user", content: "Hello" }] })],
    embed: ["/v1/embeddings", ...json({ input: "Hello" })],
    score: ["/v1/rerank", ...json({ query: "Hello", documents: ["Hi", "Goodbye"] })],
    transcription: [
      "/v1/audio/transcriptions",
      "-F file=@speech.wav",
      `--form-string ${quoted(`model=${model}`)}`,
    ],
  };
  const task = Object.keys(examples).find((name) => tasks.includes(name));
  const [path, ...options] = examples[task] ?? ["/pooling", ...json({ input: "Hello" })];
  const key = saved.key ? [`-H ${quoted(`Authorization: Bearer ${saved.key}`)}`] : [];
  return command(`curl ${quoted(root + path)}`, ...key, ...options);
}

/** `model` is an entry of /v1/models. `mustName` is true if that lists others too. */
export function showClients(model, mustName) {
  const choice = mustName ? ` --model=${quoted(model.id)}` : "";
  const key = saved.key || "unused";
  $("clients").replaceChildren();
  for (const [title, name, manual] of model.supported_tasks.includes("generate") ? agents(model, key) : []) {
    const details = addDetails($("clients"), title);
    addCode(
      details,
      `sluice launch ${name} --url ${quoted(root)}${choice}${saved.key ? ` --api-key=${quoted(key)}` : ""}`,
    );
    add(details, "small", "Or, on a machine without sluice:");
    addCode(details, manual);
  }
  const openai = addDetails($("clients"), "OpenAI's SDKs, Open WebUI and others");
  addCode(
    openai,
    assignments({ OPENAI_BASE_URL: `${root}/v1`, OPENAI_API_KEY: key })
      .map((line) => `export ${line}`)
      .join("\n"),
  );
  add(openai, "small", "The model's name:");
  addCode(openai, model.id);
  addCode(addDetails($("clients"), "curl"), curl(model));
}
