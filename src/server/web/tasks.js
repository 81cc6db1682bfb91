// The controls for a model that does not chat: embedding, reranking, classifying and transcribing.
import { post } from "./api.js";
import { $, add } from "./dom.js";

function texts() {
  const lines = $("texts")
    .value.split("\n")
    .filter((line) => line.trim());
  if (!lines.length) throw new Error("Type at least one text.");
  return lines;
}

const dot = (first, second) => first.reduce((sum, value, at) => sum + value * second[at], 0);
const cosine = (first, second) => dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second));

// Each `run` gives a table, with its headings first.
const TASKS = {
  embed: {
    title: "Embed",
    fields: ["texts"],
    async run(input = texts()) {
      const vectors = (await post("/v1/embeddings", { input })).data.map((item) => item.embedding);
      const start = (vector) =>
        `${vector
          .slice(0, 3)
          .map((value) => value.toFixed(3))
          .join(", ")}, …`;
      const rows = vectors.map((vector, at) => [
        input[at],
        cosine(vectors[0], vector).toFixed(3),
        start(vector),
      ]);
      return [["Text", "Cosine with the first", `Vector of ${vectors[0].length}`], ...rows];
    },
  },
  score: {
    title: "Rerank",
    fields: ["query", "texts"],
    async run(documents = texts()) {
      const { results } = await post("/v1/rerank", { query: $("query").value, documents });
      return [
        ["Text", "Score"],
        ...results.map((one) => [documents[one.index], one.relevance_score.toFixed(4)]),
      ];
    },
  },
  classify: {
    title: "Classify",
    fields: ["texts"],
    async run(input = texts()) {
      const { data } = await post("/classify", { input });
      const rows = data.map(({ label, probs }, at) => [input[at], label, Math.max(...probs).toFixed(4)]);
      return [["Text", "Label", "Probability"], ...rows];
    },
  },
  transcription: {
    title: "Transcribe",
    fields: ["audio"],
    async run() {
      if (!$("audio").files.length) throw new Error("Choose a recording.");
      const form = new FormData();
      form.append("file", $("audio").files[0]);
      return [["Text"], [(await post("/v1/audio/transcriptions", form)).text]];
    },
  },
};

function showFields() {
  const fields = TASKS[$("task-name").value]?.fields ?? [];
  for (const name of ["query", "texts", "audio"]) $(`${name}-label`).hidden = !fields.includes(name);
}

export function showTasks(supported) {
  const names = Object.keys(TASKS).filter((name) => supported.includes(name));
  const chosen = $("task-name").value;
  $("task-name").replaceChildren(
    ...names.map((name) => new Option(TASKS[name].title, name, false, name === chosen)),
  );
  $("run").disabled = !names.length;
  showFields();
}

$("task-name").onchange = showFields;
$("task-form").onsubmit = async (event) => {
  event.preventDefault();
  $("results").textContent = "Running…";
  try {
    const rows = await TASKS[$("task-name").value].run();
    $("results").replaceChildren();
    const table = add($("results"), "table");
    rows.forEach((cells, index) => {
      const row = add(table, "tr");
      for (const cell of cells) add(row, index === 0 ? "th" : "td", cell);
    });
  } catch (error) {
    $("results").replaceChildren();
    add($("results"), "p", error.message, "error");
  }
};
