// The chat's settings, as fields of a request.
import { $ } from "./dom.js";
import { save, saved } from "./storage.js";

const NUMBERS = ["temperature", "top_p", "top_k", "max_tokens", "seed"];

function tools() {
  try {
    return JSON.parse($("tools").value.trim() || "[]");
  } catch (error) {
    throw new Error(`The tools in Settings are not valid JSON: ${error.message}`);
  }
}

export const systemMessages = () =>
  $("system").value ? [{ role: "system", content: $("system").value }] : [];

/** Throws an Error that names the setting. The server checks the ranges. */
export function settingFields() {
  const fields = { tools: tools() };
  if ($("thinking").value) fields.chat_template_kwargs = { enable_thinking: $("thinking").value === "on" };
  for (const name of NUMBERS) {
    const text = $(name).value.trim();
    if (!text) continue;
    fields[name] = Number(text.replace(/^(\d),(\d\d?)$/, "$1.$2"));
    if (!Number.isFinite(fields[name]))
      throw new Error(`${name} in Settings must be a number, but is "${text}".`);
  }
  return fields;
}

/** Keeps what is typed in the form, the unsent message too. */
export function saveFields() {
  for (const field of $("form").querySelectorAll("textarea, select, input[inputmode]"))
    saved.fields[field.id] = field.value;
  return save();
}

for (const [id, value] of Object.entries(saved.fields)) $(id).value = value;
$("form").addEventListener("input", saveFields);
