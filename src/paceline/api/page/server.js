// Calls the API. Paths are relative, so that the page works under a proxy's prefix.

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value),
};

export async function call(path, { method = "GET", body, signal } = {}) {
  const headers = key.get() ? { authorization: `Bearer ${key.get()}` } : {};
  const sent = body instanceof FormData ? body : JSON.stringify(body);
  const response = await fetch(path, { method, headers, body: sent, signal });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const message = answer.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = async (path) => (await call(path)).json();

export const modelPath = (name) => `v1/models/${encodeURIComponent(name)}`;

export async function* events(path, body, signal) {
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = part.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
