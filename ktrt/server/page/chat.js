// The open chat, and what the user can do with it.

import { servedModel } from "./api.js";
import { onChatChoice } from "./chat-list.js";
import * as chats from "./chats.js";
import { onCompose, showBusy, showDraft } from "./composer.js";
import { byId, newId, say } from "./dom.js";
import { deleteImagesExcept } from "./images.js";
import { askForKey, onKeyChange, stopAskingForKey } from "./key.js";
import { receive } from "./reply.js";
import { onTurnAction, scrollToEnd, showLastTurn, showTurns } from "./turns.js";

const SAVE_EVERY_MS = 1000;
const RECONNECT_MS = 3000;

let chat = chats.lastOpen();
// A draft that only mirrors another tab's may be replaced by that tab.
let ownsDraft = chats.openInThisTab() !== null;
let underWay = null;
let reconnection;

const focusBox = () => byId("message").focus();
const tidyImages = () => deleteImagesExcept(chats.imagesInUse());

function notify(text, undo = null) {
  say(byId("notice"), text);
  Object.assign(byId("undo"), { hidden: !undo, onclick: undo });
}

function save() {
  if (chats.save(chat))
    notify("Another tab changed this chat, so this tab goes on with a copy. Chats has both.");
}

function show() {
  showTurns(chat.turns, underWay);
  showDraft(chat.draft);
  showBusy(Boolean(underWay));
}

function end(state, note = "") {
  if (!underWay) return;
  underWay.controller.abort();
  underWay = null;
  Object.assign(chat.turns.at(-1), { state, note });
  save();
  show();
}

const stop = () => end("stopped", "You stopped it.");

// Drawing takes at most a quarter of the time, however long the reply and slow the device.
function redrawer(attempt) {
  let due = false;
  let rested = 0;
  const draw = () => {
    if (underWay !== attempt) return;
    const started = performance.now();
    if (started < rested) return requestAnimationFrame(draw);
    due = false;
    showLastTurn(chat.turns.at(-1), attempt);
    rested = started + 4 * (performance.now() - started);
  };
  return () => {
    if (!due) requestAnimationFrame(draw);
    due = true;
  };
}

async function ask() {
  const attempt = (underWay = {
    controller: new AbortController(),
    waiting: { text: "Waiting for the model" },
  });
  const redraw = redrawer(attempt);
  Object.assign(chat.turns.at(-1), { state: "writing", note: "", figures: "" });
  notify("");
  save();
  show();
  scrollToEnd();
  try {
    await receive(chat.turns, attempt.controller.signal, (waiting) => {
      attempt.waiting = waiting;
      if (Date.now() - chat.saved > SAVE_EVERY_MS) save();
      redraw();
    });
    if (underWay === attempt) end("done");
  } catch (error) {
    if (underWay !== attempt) return;
    // The server would refuse every later message too, if it came with this one.
    const state = { 400: "refused", 413: "refused", 401: "locked" }[error.status] ?? "failed";
    end(state, error.message);
    if (state === "locked") return askForKey(error.message);
  }
  // The server may have gone, come back, or come back with another model.
  connect();
}

function send() {
  if (underWay || !chats.hasContent(chat.draft)) return;
  chat.turns.push({ id: newId(), ...chat.draft, reply: "", reasoning: "" });
  chat.draft = chats.emptyDraft();
  ask();
}

function retry() {
  if (!underWay) ask();
  focusBox();
}

function edit() {
  const { text, images } = chat.turns.pop();
  const { draft } = chat;
  changeDraft({
    text: [text, draft.text].filter(Boolean).join("\n\n"),
    images: [...images, ...draft.images],
  });
  show();
  focusBox();
}

function changeDraft(draft) {
  chat.draft = draft;
  ownsDraft = true;
  save();
}

function open(id) {
  stop();
  chat = chats.load(id);
  ownsDraft = false;
  chats.markOpen(chat);
  notify("");
  show();
  scrollToEnd();
  focusBox();
}

// It returns the id of the chat that it left.
function openWithDraft(id) {
  stop();
  const [left, { draft }] = [chat, chat];
  open(id);
  if (chats.hasContent(draft) && !chats.hasContent(chat.draft)) {
    changeDraft(draft);
    left.draft = chats.emptyDraft();
    chats.save(left);
    chats.markOpen(chat);
    show();
  }
  return left.id;
}

function startNewChat() {
  if (!chat.turns.length) return focusBox();
  const previous = openWithDraft(newId());
  notify("The last chat is kept under Chats.", () => openWithDraft(previous));
}

function remove(id) {
  if (id === chat.id) open(newId());
  chats.remove(id);
  notify("");
  tidyImages();
}

async function connect() {
  clearTimeout(reconnection);
  try {
    const model = await servedModel();
    byId("model").textContent = model.id;
    byId("attach").hidden = !model.input_modalities?.includes("image");
    say(byId("offline"), "");
    stopAskingForKey();
    return true;
  } catch (error) {
    const locked = error.status === 401;
    say(
      byId("offline"),
      locked ? "" : `Not connected. ${error.status ? error.message : "Trying again…"}`,
    );
    if (locked) askForKey(error.message);
    else reconnection = setTimeout(connect, RECONNECT_MS);
    return false;
  }
}

onCompose({ change: changeDraft, send, stop, removeImage: tidyImages });
onTurnAction({ retry, edit });
onChatChoice(() => chat, { open, remove });
onKeyChange(async () => {
  if ((await connect()) && chat.turns.at(-1)?.state === "locked") retry();
});
chats.watch(
  () => chat,
  (unsaved) => {
    if (unsaved || underWay || (ownsDraft && chats.hasContent(chat.draft))) return save();
    chat = chats.load(chat.id);
    ownsDraft = false;
    show();
  },
);
byId("clear").onclick = startNewChat;
addEventListener("pagehide", () => end("failed", "The page was closed or reloaded."));

// On a slow link, someone may have begun to type before this script came.
const early = byId("message").value;
if (early && early !== chat.draft.text) {
  changeDraft({ ...chat.draft, text: [chat.draft.text, early].filter(Boolean).join("\n\n") });
}
chats.markOpen(chat);
show();
connect();
tidyImages();
