// The browser's storage. What it refuses stays in memory, and the page says so.

import { byId, say } from "./dom.js";

const PREFIX = "ktrt.";
const failures = new Map();

export function reportSaving(what, error, precious = true) {
  if (error) failures.set(what, { full: error.name === "QuotaExceededError", precious });
  else failures.delete(what);
  const cause = [...failures.values()].some(({ full }) => full)
    ? "The browser's storage is full. Delete some chats to make room. Until then,"
    : "The browser's storage is turned off, so";
  say(
    byId("unsaved"),
    failures.size ? `${cause} what you add here is lost when this tab closes or reloads.` : "",
  );
}

addEventListener("beforeunload", (event) => {
  if ([...failures.values()].some(({ precious }) => precious)) event.preventDefault();
});

class Store {
  #area;
  #refused = new Map();

  // It is given by name, as merely reading window.localStorage throws where it is turned off.
  constructor(area) {
    this.#area = area;
  }

  read(name) {
    try {
      return JSON.parse(this.#refused.get(name)?.text ?? window[this.#area].getItem(PREFIX + name));
    } catch {
      return null;
    }
  }

  // The browser asks before it closes a tab that holds something precious and unsaved.
  write(name, value, precious = true) {
    const text = JSON.stringify(value);
    try {
      window[this.#area].setItem(PREFIX + name, text);
      this.forgetUnsaved(name);
    } catch (error) {
      this.#refused.set(name, { text, precious });
      reportSaving(this.#area + name, error, precious);
    }
  }

  remove(name) {
    this.forgetUnsaved(name);
    try {
      window[this.#area].removeItem(PREFIX + name);
    } catch {
      return;
    }
    for (const [other, { text, precious }] of [...this.#refused])
      this.write(other, JSON.parse(text), precious);
  }

  // It tells whether there was anything to forget.
  forgetUnsaved(name) {
    reportSaving(this.#area + name, null);
    return this.#refused.delete(name);
  }

  names() {
    let keys = [];
    try {
      keys = Object.keys(window[this.#area]).filter((key) => key.startsWith(PREFIX));
    } catch {
      // Only memory holds anything, then.
    }
    return [...new Set([...keys.map((key) => key.slice(PREFIX.length)), ...this.#refused.keys()])];
  }
}

export const browserStore = new Store("localStorage");
export const tabStore = new Store("sessionStorage");

export function onChangeInAnotherTab(listener) {
  addEventListener(
    "storage",
    ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)),
  );
}
