// The playground for image models.

import { element, filled, find, offer, onSubmit } from "./dom.js";
import { events } from "./server.js";

const form = find("#paint");

export function offerImageModels(models) {
  offer(form.elements.model, models.map((it) => it.id), "No image model is served");
}

onSubmit(form, async (signal) => {
  const fields = { ...filled(form), stream: true, response_format: "url" };
  const upload = new FormData();
  for (const [name, value] of Object.entries(fields)) upload.set(name, value);
  const [route, body] = fields.image ? ["edits", upload] : ["generations", fields];
  const bar = Object.assign(find("progress", form), { hidden: false, value: 0 });
  try {
    for await (const event of events(`v1/images/${route}`, body, signal)) {
      if (event.url) find("#gallery").prepend(framed(event, fields.prompt));
      else bar.value = event.step / (event.steps || 1);
    }
  } finally {
    bar.hidden = true;
  }
});

function framed({ url, seed, size, warnings = [] }, prompt) {
  const caption = [prompt, size, `seed ${seed}`, ...warnings].join(" · ");
  return element(
    "figure",
    {},
    element("img", { src: url, alt: prompt }),
    element("figcaption", { className: "hint" }, caption),
  );
}
