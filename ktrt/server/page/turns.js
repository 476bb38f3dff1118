// Shows the conversation.

import { copy } from "./clipboard.js";
import { byId, element, say } from "./dom.js";
import { picture } from "./images.js";
import { markdownTree } from "./markdown/tree.js";
import { patch } from "./patch.js";
import { isAnswered } from "./reply.js";

const UNFINISHED = "Another tab is writing this reply, or its tab was closed.";
const scroller = document.querySelector("main");
const views = [];
let following = true;
let lastTop = 0;

class TurnView {
  #reply = "";

  constructor(turn) {
    this.id = turn.id;
    this.root = byId("turn").content.firstElementChild.cloneNode(true);
    this.#part(".user").append(
      ...turn.images.map(picture),
      element("div", { dir: "auto" }, turn.text),
    );
    this.#part(".copy-reply").onclick = ({ target }) => copy(this.#reply, target);
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }

  show(turn, isLast, underWay) {
    const unfinished = !underWay && turn.state !== "done";
    const waiting = underWay?.waiting;
    this.#part(".assistant").ariaBusy = Boolean(underWay);
    this.#part("details").hidden = !turn.reasoning;
    patch(this.#part(".reasoning"), [turn.reasoning.trim()]);
    if (turn.reply !== this.#reply) patch(this.#part(".content"), markdownTree(turn.reply));
    this.#reply = turn.reply;
    this.#part(".waiting").hidden = !waiting;
    say(this.#part(".waiting span"), waiting?.text ?? "");
    Object.assign(this.#part("progress"), {
      hidden: waiting?.done === undefined,
      value: waiting?.done || 0,
    });
    this.root.dataset.state = turn.state;
    // A screen reader should not call out the failures of earlier turns.
    this.#part(".cut").role = isLast ? "alert" : null;
    const mark = isAnswered(turn) ? "Cut short. " : "No reply. ";
    say(
      this.#part(".cut"),
      unfinished ? (turn.state === "writing" ? UNFINISHED : mark + turn.note) : "",
    );
    say(this.#part("small"), turn.figures);
    this.#part(".copy-reply").hidden = Boolean(underWay) || !turn.reply;
    this.#part(".retry").hidden = !(isLast && unfinished);
    this.#part(".edit").hidden = !(isLast && unfinished) || isAnswered(turn);
  }
}

function followTheEnd() {
  const selection = getSelection();
  const selecting = !selection.isCollapsed && scroller.contains(selection.anchorNode);
  if (following && !selecting) scrollToEnd();
}

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

export function showTurns(turns, underWay) {
  const stale = views.findIndex((view, index) => view.id !== turns[index]?.id);
  if (stale >= 0) views.splice(stale).forEach((view) => view.root.remove());
  turns.forEach((turn, index) => {
    if (!views[index]) byId("turns").append((views[index] = new TurnView(turn)).root);
    const isLast = index === turns.length - 1;
    views[index].show(turn, isLast, isLast ? underWay : null);
  });
  followTheEnd();
}

export function showLastTurn(turn, underWay) {
  views.at(-1).show(turn, true, underWay);
  followTheEnd();
}

export function onTurnAction({ retry, edit }) {
  byId("turns").onclick = ({ target }) => {
    if (target.matches(".retry")) retry();
    if (target.matches(".edit")) edit();
    if (target.matches(".code .copy"))
      copy(target.closest(".code").querySelector("pre").textContent, target);
  };
}

// The slightest move up stops the following, or a fast reply would pull the reader back down.
scroller.onscroll = () => {
  const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  if (scroller.scrollTop < lastTop && below > 2) following = false;
  else if (below < 40) following = true;
  lastTop = scroller.scrollTop;
};
// Images load late, and the message box grows.
new ResizeObserver(followTheEnd).observe(scroller);
byId("turns").addEventListener("load", followTheEnd, true);
