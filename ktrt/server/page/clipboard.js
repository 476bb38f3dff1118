// The Copy buttons.

import { byId } from "./dom.js";

// A page from another machine over plain HTTP has no navigator.clipboard.
function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copied = copyByCommand(text);
  }
  const label = button.firstChild;
  label.data = byId("spoken").textContent = copied ? "Copied" : "The browser refused to copy";
  setTimeout(() => {
    label.data = "Copy";
    byId("spoken").textContent = "";
  }, 1500);
}
