// The saved chats. A chat has turns and a draft, and a turn is a question with its reply.

import { newId } from "./dom.js";
import { browserStore, onChangeInAnotherTab, tabStore } from "./storage.js";

const nameOf = (id) => `chat.${id}`;
const isMessage = (value) => typeof value?.text === "string" && Array.isArray(value.images);

export const hasContent = ({ text, images }) => Boolean(text.trim() || images.length);
export const emptyDraft = () => ({ text: "", images: [] });

export function load(id = newId()) {
  const chat = browserStore.read(nameOf(id));
  const sound = isMessage(chat?.draft) && Array.isArray(chat.turns) && chat.turns.every(isMessage);
  return sound ? chat : { id, revision: chat?.revision, turns: [], draft: emptyDraft() };
}

export const openInThisTab = () => tabStore.read("open");
export const lastOpen = () => load(openInThisTab() ?? browserStore.read("open") ?? undefined);

export function markOpen(chat) {
  for (const store of [tabStore, browserStore]) store.write("open", chat.id, false);
}

export function remove(id) {
  browserStore.remove(nameOf(id));
}

// A tab never writes over what it has not seen. It saves a copy instead, and returns true.
export function save(chat) {
  const copied = browserStore.read(nameOf(chat.id))?.revision !== chat.revision;
  if (copied) chat.id = newId();
  if (chat.turns.length || hasContent(chat.draft)) {
    Object.assign(chat, { revision: newId(), saved: Date.now() });
    browserStore.write(nameOf(chat.id), chat);
  } else {
    chat.revision = undefined;
    remove(chat.id);
  }
  markOpen(chat);
  return copied;
}

export function list() {
  const names = browserStore.names().filter((name) => name.startsWith(nameOf("")));
  const chats = names.map((name) => load(name.slice(nameOf("").length)));
  return chats.filter((chat) => chat.saved).sort((a, b) => b.saved - a.saved);
}

export function imagesInUse() {
  return new Set(
    list().flatMap(({ turns, draft }) => [...turns, draft].flatMap(({ images }) => images)),
  );
}

// The listener is told whether this tab held changes that the storage had refused.
export function watch(currentChat, listener) {
  onChangeInAnotherTab((name) => {
    if (name === nameOf(currentChat().id)) listener(browserStore.forgetUnsaved(name));
  });
}
