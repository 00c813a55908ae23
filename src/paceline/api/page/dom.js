// Builds elements. Strings only ever become text nodes.

export const find = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export const badge = (state, text = state) => element("span", { className: `badge ${state}` }, text);

export const count = (number) => Math.round(number).toLocaleString("en");

export function duration(seconds) {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

export function size(bytes) {
  return bytes < 2 ** 30 ? `${count(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

/** The fields that are filled in. */
export function filled(form) {
  const entries = [...new FormData(form)].filter(([, value]) => value !== "" && value.size !== 0);
  return Object.fromEntries(entries);
}

export function parsed(text, what) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${what}: ${error.message}`);
  }
}

/** Run `work` with the form's main button off, and show why it failed. It has a signal to stop by. */
export async function attempt(form, work) {
  const [button, halt] = [find("button:not([type])", form), form.elements.halt];
  if (button.disabled) return;
  const stopper = new AbortController();
  find(".error", form).textContent = "";
  button.disabled = true;
  if (halt) Object.assign(halt, { hidden: false, onclick: () => stopper.abort() });
  try {
    await work(stopper.signal);
  } catch (error) {
    if (!stopper.signal.aborted) find(".error", form).textContent = error.message;
  } finally {
    button.disabled = false;
    if (halt) halt.hidden = true;
  }
}

export function onSubmit(form, work) {
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(form, work);
  };
}

/** Keep the choice, and an open list, while the names stay the same. */
export function offer(select, names, ifNone) {
  const [chosen, wanted] = [select.value, names.length ? names : [""]];
  if (JSON.stringify([...select.options].map((it) => it.value)) === JSON.stringify(wanted)) return;
  select.replaceChildren(...wanted.map((it) => new Option(it || ifNone, it, false, it === chosen)));
}
