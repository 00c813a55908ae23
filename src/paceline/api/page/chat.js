// The chat playground.

import { duration, element, filled, find, offer, onSubmit, parsed } from "./dom.js";
import { events } from "./server.js";

const [settings, say, transcript] = ["#chat-settings", "#say", "#transcript"].map((it) => find(it));
let messages = [];
let openCalls = []; // each with the field for its result

export function offerChatModels(models) {
  offer(settings.elements.model, models.map((it) => it.id), "No model can chat");
  const chosen = models.find((it) => it.id === settings.elements.model.value);
  say.elements.images.disabled = !chosen?.model_ability.includes("vision");
}

onSubmit(say, async (signal) => {
  const { text, images } = say.elements;
  const urls = await Promise.all([...(images.disabled ? [] : images.files)].map(dataUrl));
  const added = openCalls.map(({ id, field }) => ({ role: "tool", tool_call_id: id, content: field.value }));
  const question = bubble("user", ...urls.map((src) => element("img", { src })), text.value);
  if (text.value || urls.length) {
    const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
    const content = parts.length ? [...parts, { type: "text", text: text.value }] : text.value;
    added.push({ role: "user", content });
  } else if (!added.length) return;

  const body = request([...messages, ...added]);
  const answer = new Answer();
  transcript.append(...(added.at(-1).role === "user" ? [question] : []), answer.view);
  const typed = text.value;
  text.value = "";
  try {
    for await (const event of events("v1/chat/completions", body, signal)) answer.take(event);
  } finally {
    if (answer.hasBegun && answer.view.isConnected) {
      for (const { field } of openCalls) field.disabled = true;
      messages.push(...added, answer.message());
      openCalls = answer.calls;
      images.value = "";
    } else if (!answer.hasBegun) {
      question.remove();
      answer.view.remove();
      text.value ||= typed;
    }
  }
});

function request(chat) {
  const { system, tools, tool_choice, ...fields } = filled(settings);
  return {
    ...fields,
    ...(tools && { tools: parsed(tools, "Tools"), tool_choice }),
    messages: [...(system ? [{ role: "system", content: system }] : []), ...chat],
    stream: true,
    stream_options: { include_usage: true },
  };
}

class Answer {
  calls = [];
  asked = performance.now();
  reasoning = element("div");
  thinking = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"), this.reasoning);
  content = element("div", { className: "content" });
  view = bubble("assistant", this.thinking, this.content);

  get hasBegun() {
    return this.first !== undefined;
  }

  take({ choices, usage }) {
    const isAtEnd = transcript.scrollHeight - transcript.scrollTop < transcript.clientHeight + 200;
    this.first ??= performance.now();
    for (const { delta } of choices) {
      this.reasoning.append(delta.reasoning_content ?? "");
      this.thinking.hidden &&= !delta.reasoning_content;
      this.content.append(delta.content ?? "");
      for (const call of delta.tool_calls ?? []) {
        this.calls[call.index] ??= this.newCall(call);
        this.calls[call.index].arguments.append(call.function.arguments ?? "");
      }
    }
    if (usage) this.view.append(element("div", { className: "hint" }, this.speed(usage.completion_tokens)));
    if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
  }

  newCall({ id, function: { name } }) {
    const field = element("input", { placeholder: "Its result, to go with your next Send", ariaLabel: "Result" });
    const call = { id, name, field, arguments: element("code") };
    this.view.append(element("div", { className: "call" }, element("b", {}, name), call.arguments, field));
    return call;
  }

  speed(tokens) {
    const rate = (1000 * (tokens - 1)) / Math.max(1, performance.now() - this.first);
    return `${tokens} tokens, ${rate.toFixed(1)} tokens/s, the first in ${duration((this.first - this.asked) / 1000)}`;
  }

  message() {
    const calls = this.calls.map((it) => ({
      id: it.id,
      type: "function",
      function: { name: it.name, arguments: it.arguments.textContent },
    }));
    return {
      role: "assistant",
      content: this.content.textContent,
      ...(this.reasoning.textContent && { reasoning_content: this.reasoning.textContent }),
      ...(calls.length && { tool_calls: calls }),
    };
  }
}

const bubble = (role, ...children) => element("div", { className: `bubble ${role}` }, ...children);

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

settings.onsubmit = (event) => event.preventDefault();
say.elements.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  say.requestSubmit();
};
say.elements.clear.onclick = () => {
  say.elements.halt.click();
  [messages, openCalls] = [[], []];
  transcript.replaceChildren();
};
