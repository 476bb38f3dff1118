// The message box and its images.

import { byId, element, say } from "./dom.js";
import { addImage, picture } from "./images.js";

const box = byId("message");
let images = [];
let listeners;

const changed = () => listeners.change({ text: box.value, images });

function showImages(ids) {
  if (String(ids) === String(images)) return;
  images = ids;
  const buttons = ids.map((id) => {
    const onclick = () => {
      showImages(images.filter((other) => other !== id));
      changed();
      box.focus();
      listeners.removeImage();
    };
    const title = "Remove this image";
    return element("button", { type: "button", title, ariaLabel: title, onclick }, picture(id));
  });
  byId("attached").replaceChildren(...buttons);
}

async function attach(files) {
  say(byId("file-problem"), "");
  for (const file of [...files]) {
    try {
      const id = await addImage(file);
      showImages([...images, id]);
      changed();
    } catch {
      say(byId("file-problem"), `${file.name} cannot be read.`);
    }
  }
}

function takeFiles(event, files) {
  if (!files.length) return;
  event.preventDefault();
  const pictures = [...files].filter((file) => file.type.startsWith("image/"));
  if (byId("attach").hidden) say(byId("file-problem"), "This model reads only text.");
  else if (!pictures.length) say(byId("file-problem"), "Only images can be attached.");
  else attach(pictures);
}

function sendOnEnter(event) {
  // While an input method composes, Enter picks a character. Safari tells that only by the code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  // A phone has no Shift+Enter for a new line.
  if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  listeners.send();
}

export function showDraft(draft) {
  if (box.value !== draft.text) box.value = draft.text;
  showImages(draft.images);
  say(byId("file-problem"), "");
}

// Send and Stop never share a place, so a second or a late click cannot hit the other one.
export function showBusy(busy) {
  if (!busy && document.activeElement === byId("stop")) box.focus();
  byId("stop").hidden = !busy;
  byId("send").ariaDisabled = busy;
}

export function onCompose(given) {
  listeners = given;
  box.oninput = changed;
  box.onkeydown = sendOnEnter;
  // Office programs copy a picture of the text along with it.
  box.onpaste = (event) => {
    if (!event.clipboardData.getData("text")) takeFiles(event, event.clipboardData.files);
  };
  document.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  document.ondrop = (event) => takeFiles(event, event.dataTransfer.files);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    listeners.send();
    box.focus();
  };
  byId("composer").onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) listeners.stop();
  };
  // A click beside the buttons, as the second one on Stop is, leaves the focus in the box.
  byId("composer").onmousedown = (event) => {
    if (event.target === box) return;
    event.preventDefault();
    box.focus();
  };
  byId("stop").onclick = () => listeners.stop();
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = () => {
    attach(byId("files").files);
    byId("files").value = "";
  };
}
