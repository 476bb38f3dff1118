// The dialog that lists the saved chats.

import * as chats from "./chats.js";
import { byId, element } from "./dom.js";

const dialog = byId("chats");

function row(chat, isOpen, { open, remove }) {
  const title =
    (chat.turns[0] ?? chat.draft).text.trim().replace(/\s+/g, " ").slice(0, 80) || "An image";
  const when = new Date(chat.saved).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const opener = element("button", { className: "open quiet", ariaCurrent: isOpen });
  opener.append(element("span", {}, title), element("small", {}, when));
  opener.onclick = () => {
    dialog.close();
    open(chat.id);
  };
  const remover = element("button", { className: "quiet", ariaLabel: `Delete ${title}` }, "Delete");
  remover.onclick = () => {
    if (!confirm(`Delete “${title}” for good?`)) return;
    remove(chat.id);
    remover.parentNode.remove();
    byId("close-chats").focus();
  };
  return element("li", {}, opener, remover);
}

export function onChatChoice(currentChat, listeners) {
  byId("show-chats").onclick = () => {
    const rows = chats.list().map((chat) => row(chat, chat.id === currentChat().id, listeners));
    dialog.querySelector("ul").replaceChildren(...rows);
    dialog.showModal();
  };
  byId("close-chats").onclick = () => dialog.close();
}
