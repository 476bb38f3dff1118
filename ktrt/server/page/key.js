// The API key. Whatever next serves this address can read its storage, so by default only the tab
// keeps the key.

import { byId, say } from "./dom.js";
import { browserStore, tabStore } from "./storage.js";

export const apiKey = () => tabStore.read("key") ?? browserStore.read("key") ?? "";

function forget() {
  for (const store of [tabStore, browserStore]) store.remove("key");
}

export function askForKey(reason) {
  byId("unlock").hidden = false;
  say(byId("key-problem"), reason);
  // Someone who is typing a message must not go on typing it into the key's box.
  if (!byId("message").value) byId("key").select();
}

export function stopAskingForKey() {
  if (byId("unlock").contains(document.activeElement)) byId("message").focus();
  byId("unlock").hidden = true;
  byId("key").value = "";
  byId("forget-key").hidden = !apiKey();
}

export function onKeyChange(listener) {
  byId("unlock").onsubmit = (event) => {
    event.preventDefault();
    forget();
    (byId("remember-key").checked ? browserStore : tabStore).write(
      "key",
      byId("key").value.trim(),
      false,
    );
    say(byId("key-problem"), "Checking the key…");
    listener();
  };
  byId("forget-key").onclick = () => {
    forget();
    byId("forget-key").hidden = true;
    byId("message").focus();
    listener();
  };
}
