// The live plots, from samples of /metrics.
import uPlot from "uplot";
import { $, add } from "./dom.js";

const SECONDS = 120;
// A long step adds its tokens at once, so a rate over one sample would swing between zero and too much.
const RATE_SAMPLES = 4;

let recent = []; // the latest samples, with no gap between them
let hitRate = null;

function rate(name) {
  const [first, last] = [recent[0], recent.at(-1)];
  return first === last ? null : (last[name] - first[name]) / (last.time - first.time);
}

export const prefillRate = () => rate("prompt_tokens_computed_total");

// Of the latest prompts. It holds until more come.
function recentHitRate() {
  const [before, now] = [recent.at(-2), recent.at(-1)];
  const queries = before ? now.prefix_cache_queries_total - before.prefix_cache_queries_total : 0;
  if (queries > 0) hitRate = (100 * (now.prefix_cache_hits_total - before.prefix_cache_hits_total)) / queries;
  return hitRate;
}

const times = [];
const plots = [
  { id: "generated", title: "Generated tokens/s", measure: () => rate("generation_tokens_total") },
  { id: "prefill", title: "Computed prompt tokens/s", measure: prefillRate },
  { id: "running", title: "Running requests", measure: (now) => now.num_requests_running },
  { id: "waiting", title: "Waiting requests", measure: (now) => now.num_requests_waiting },
  { id: "hits", title: "Prefix cache hits of the latest prompts", measure: recentHitRate, percent: true },
  { id: "usage", title: "KV cache in use", measure: (now) => 100 * now.kv_cache_usage_perc, percent: true },
].map((plot) => {
  const figure = Object.assign(add($("plots"), "figure"), { id: `plot-${plot.id}` });
  const shown = add(add(figure, "figcaption", plot.title), "b", "–");
  const size = () => ({ width: figure.clientWidth, height: 56 });
  const top = (most) => (plot.percent ? 100 : Math.max(1, Math.ceil(most ?? 0)));
  const options = {
    ...size(),
    padding: [7, 0, 7, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { time: false, range: (_, __, last) => [last - SECONDS, last] },
      y: { range: (_, __, most) => [0, top(most)] },
    },
    axes: [
      { show: false },
      {
        size: 44,
        stroke: "#888",
        ticks: { show: false },
        grid: { stroke: "#8883", width: 1 },
        splits: (_, __, least, most) => [least, most],
      },
    ],
    series: [{}, { stroke: "#1f7ab8", fill: "#1f7ab822", width: 2, points: { show: false } }],
  };
  const chart = new uPlot(options, [[], []], figure);
  new ResizeObserver(() => figure.clientWidth && chart.setSize(size())).observe(figure);
  return { ...plot, shown, chart, values: [] };
});

/** `now` has each metric by its name without the prefix. Null leaves a gap. */
export function addSample(now) {
  const time = performance.now() / 1000;
  recent = now ? [...recent.slice(1 - RATE_SAMPLES), { ...now, time }] : [];
  if (!now) hitRate = null;
  times.push(time);
  const expired = times.findIndex((earlier) => earlier >= time - SECONDS);
  times.splice(0, expired);
  for (const { measure, percent, shown, chart, values } of plots) {
    const value = now && measure(now);
    const known = Number.isFinite(value);
    values.push(known ? value : null);
    values.splice(0, expired);
    shown.textContent = known ? `${Math.round(value).toLocaleString("en")}${percent ? "%" : ""}` : "–";
    chart.setData([times, values]);
  }
}
