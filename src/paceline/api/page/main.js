// Switches between views, asks for a key, and keeps everything up to date.

import { offerChatModels } from "./chat.js";
import { find, onSubmit } from "./dom.js";
import { showModels } from "./models.js";
import { offerImageModels } from "./pictures.js";
import { plot } from "./plots.js";
import { showRequests } from "./requests.js";
import { call, get, key } from "./server.js";

const signIn = find("#sign-in");

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((it) => it.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    find(link.hash).hidden = link !== current || !signIn.hidden;
  }
}

async function refresh() {
  const [cluster, recent, metrics, listed] = await Promise.all([
    get("v1/cluster"),
    get("v1/cluster/requests"),
    call("metrics").then((response) => response.text()),
    get("v1/models").catch(() => ({ data: [] })), // a 503 while the first model loads
  ]);
  document.body.classList.toggle("is-admin", recent.admin);
  showModels(cluster);
  showRequests(recent.requests);
  plot(metrics);
  const able = (...abilities) =>
    listed.data.filter((it) => abilities.some((own) => it.model_ability.includes(own)));
  offerChatModels(able("chat"));
  offerImageModels(able("text2image", "image2image"));
}

function askForKey() {
  signIn.hidden = false;
  showView();
  signIn.elements.key.focus();
}

async function keepFresh() {
  const status = find("#connection");
  find("#change-key").hidden = !key.get() || !signIn.hidden;
  try {
    if (signIn.hidden && !document.hidden) await refresh();
    status.textContent = "";
  } catch (error) {
    if (error.status === 401) askForKey();
    else status.textContent = error.status ? error.message : "The server is not answering";
  }
  setTimeout(keepFresh, 1000);
}

onSubmit(signIn, async () => {
  const given = signIn.elements.key.value.trim();
  if (!/^[ -~]+$/.test(given)) throw new Error("A key has only ASCII characters.");
  key.set(given);
  await get("v1/cluster");
  location.reload(); // which leaves nothing of the last key's chats and pictures
});
find("#change-key").onclick = askForKey;
window.onhashchange = showView;
showView();
keepFresh();
