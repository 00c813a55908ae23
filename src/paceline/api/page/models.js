// The models and their replicas, and the forms that launch, scale and stop them.

import { attempt, badge, count, element, filled, find, onSubmit, parsed, size } from "./dom.js";
import { call, modelPath } from "./server.js";

const cards = new Map(); // kept from one refresh to the next, since they hold inputs

export function showModels({ models, replicas }) {
  for (const [name, card] of cards) {
    if (!models.some((it) => it.id === name)) cards.delete(name) && card.remove();
  }
  for (const model of models) {
    if (!cards.has(model.id)) cards.set(model.id, find("#models").appendChild(newCard(model.id)));
    fill(cards.get(model.id), model, replicas.filter((it) => it.model === model.id));
  }
  find("#no-models").hidden = models.length > 0;
}

function newCard(name) {
  const field = (label) =>
    element("label", {}, label, element("input", { name: label.toLowerCase(), type: "number", min: 0 }));
  const stop = element("button", { type: "button", className: "quiet danger" }, "Stop");
  const scale = element("button", { className: "quiet" }, "Scale");
  const fields = ["Replicas", "Prefill", "Decode"].map(field);
  const form = element(
    "form",
    { className: "admin" },
    element("div", { className: "row" }, ...fields, scale, stop),
    element("p", { className: "error", role: "alert" }),
  );
  onSubmit(form, async () => {
    await call(`${modelPath(name)}/scale`, { method: "POST", body: filled(form) });
    form.reset();
  });
  stop.onclick = () => {
    if (!confirm(`Stop ${name}?`)) return;
    scale.disabled = false; // stopping ends any scaling
    attempt(form, () => call(modelPath(name), { method: "DELETE" }));
  };
  const head = element("div", { className: "head" }, element("div", { className: "title" }), form);
  return element("article", { className: "card" }, head, element("div", { className: "replicas" }));
}

function fill(card, model, replicas) {
  find(".title", card).replaceChildren(
    element("h3", {}, model.id),
    badge(model.state),
    element("span", { className: "hint" }, model.model_type),
  );
  if (model.total_bytes) {
    const sizes = `${size(model.done_bytes)} of ${size(model.total_bytes)}`;
    find(".title", card).append(element("progress", { value: model.progress }), sizes);
  }
  const failure = model.error ? [element("p", { className: "error" }, model.error)] : [];
  find(".replicas", card).replaceChildren(...failure, ...replicas.map(replicaTile));
}

function replicaTile(it) {
  const ranks = it.tensor_parallel_size * it.pipeline_parallel_size;
  const facts = [
    `${it.running} running`,
    `${it.waiting} waiting`,
    ranks > 1 && `tp ${it.tensor_parallel_size}, pp ${it.pipeline_parallel_size}`,
    it.threads && `${it.threads} ${it.threads > 1 ? "threads" : "thread"}`,
    it.restarts && `${it.restarts} restarted`,
  ];
  const cache = `${count(it.blocks_in_use)} of ${count(it.blocks_total)} cache blocks in use`;
  return element(
    "div",
    { className: "replica", title: it.last_error ?? "" },
    element("div", { className: "title" }, element("b", {}, it.id), badge("role", it.role), badge(it.state)),
    element("div", { className: "hint" }, facts.filter(Boolean).join(" · ")),
    it.blocks_total > 0 && element("progress", { value: it.blocks_in_use / it.blocks_total }),
    it.blocks_total > 0 && element("div", { className: "hint" }, cache),
  );
}

const launch = find("#launch");
onSubmit(launch, async () => {
  const { more = "{}", ...fields } = filled(launch);
  const body = { ...parsed(more, "More options"), ...fields };
  // Not awaited: a download must not hold up the next launch.
  call("v1/models", { method: "POST", body }).catch((error) => {
    find(".error", launch).textContent = `${body.model}: ${error.message}`;
  });
  launch.reset();
});
