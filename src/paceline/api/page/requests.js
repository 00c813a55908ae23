// The table of recent requests.

import { badge, count, duration, element, find } from "./dom.js";

const SHOWN = 50;
const STATES = { stop: "done", length: "done", abort: "cancelled" };
let shown;

export function showRequests(requests) {
  const latest = requests.slice(0, SHOWN);
  if (shown === (shown = JSON.stringify(latest))) return; // which keeps a selected id selected
  find("#no-requests").hidden = latest.length > 0;
  find("#requests").hidden = !latest.length;
  find("#requests tbody").replaceChildren(...latest.map(row));
}

function row(it) {
  const cell = (content, className = "") => element("td", { className }, content);
  return element(
    "tr",
    { title: it.route },
    cell(new Date(it.time * 1000).toLocaleTimeString([], { hour12: false })),
    cell(it.id, "id"),
    cell(it.model, "name"),
    cell(badge(STATES[it.state] ?? it.state)),
    cell(it.migrations.join(" → ") || it.replica, it.migrations.length ? "moved" : ""),
    cell(it.prompt_tokens ? count(it.prompt_tokens) : "", "number"),
    element("td", {}, ...(it.first_token_seconds ? sources(it) : [])),
    cell(it.output_tokens ? count(it.output_tokens) : "", "number"),
    cell(it.first_token_seconds && duration(it.first_token_seconds), "number"),
    cell(duration(it.seconds), "number"),
  );
}

function sources(it) {
  const tokens = {
    local: it.cached_tokens - it.pulled_tokens,
    peer: it.pulled_tokens - it.disk_tokens,
    disk: it.disk_tokens,
    computed: it.prompt_tokens - Math.max(it.cached_tokens, it.pulled_tokens),
  };
  return Object.entries(tokens)
    .filter(([, number]) => number > 0)
    .map(([name, number]) => element("span", { className: `key ${name}` }, `${count(number)} ${name}`));
}
