// Live plots, from the rise of /metrics' counters between refreshes.

import { count, duration, element, find } from "./dom.js";

const SECONDS = 60;
const SMOOTHED = 3; // refreshes

const rate = (name, label) => (rise, seconds) => rise(name, label) / seconds;
const mean = (name) => (rise) => rise(`${name}_sum`) / rise(`${name}_count`);
const hits = (source) => [source, rate("kv_hit_tokens_total", `source="${source}"`)];
const PLOTS = [
  {
    title: "Throughput, tokens/s",
    spell: count,
    series: [["output", rate("generation_tokens_total")], ["computed", rate("computed_tokens_total")]],
  },
  {
    title: "Mean latency",
    spell: duration,
    series: [
      ["first token", mean("time_to_first_token_seconds")],
      ["next token", mean("inter_token_latency_seconds")],
    ],
  },
  { title: "Cache hits, tokens/s", spell: count, series: ["local", "peer", "disk"].map(hits) },
];

const readings = [];
let points = [];

export function plot(metrics) {
  const now = { time: performance.now() / 1000, values: read(metrics) };
  const before = readings[0] ?? { time: now.time - 1, values: now.values };
  readings.push(now);
  if (readings.length > SMOOTHED) readings.shift();
  // By series, so that a model which comes or goes makes no jump.
  const rise = (name, label = "") =>
    [...now.values]
      .filter(([series]) => series.startsWith(`paceline:${name}{`) && series.includes(label))
      .reduce((sum, [series, value]) => sum + Math.max(0, value - (before.values.get(series) ?? 0)), 0);
  const values = PLOTS.map((it) => it.series.map(([, measure]) => measure(rise, now.time - before.time)));
  points = [...points.filter((it) => it.time > now.time - SECONDS), { time: now.time, values }];
  find("#plots").replaceChildren(...PLOTS.map(figure));
}

function read(metrics) {
  const lines = metrics.split("\n").filter((it) => it.startsWith("paceline:"));
  const halves = (line, at = line.lastIndexOf(" ")) => [line.slice(0, at), Number(line.slice(at))];
  return new Map(lines.map((line) => halves(line)));
}

function figure({ title, spell, series }, index) {
  const lines = series.map((_, own) =>
    points.map((it) => [it.time, it.values[index][own]]).filter(([, value]) => Number.isFinite(value)),
  );
  const top = roundUp(Math.max(...lines.flat().map(([, value]) => value), spell === count ? 10 : 0.01));
  const end = points.at(-1).time;
  const place = ([time, value]) => `${100 - (100 * (end - time)) / SECONDS},${100 - (100 * value) / top}`;
  const chart = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  chart.append(shape("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }));
  const keys = series.map(([name], own) => {
    const [line, style] = [lines[own], name.replace(" ", "-")];
    chart.append(shape("polyline", { class: style, points: line.map(place).join(" ") }));
    const latest = element("b", {}, line.length ? spell(line.at(-1)[1]) : "–");
    return element("span", { className: `key ${style}` }, `${name} `, latest);
  });
  const axis = (...labels) =>
    element("div", { className: "axis hint" }, ...labels.map((it) => element("span", {}, it)));
  return element(
    "figure",
    { className: "card" },
    element("figcaption", {}, title),
    element("div", {}, ...keys),
    axis(spell(top)),
    chart,
    axis("1 min ago", "now"),
  );
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((it) => it * power >= value);
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}
