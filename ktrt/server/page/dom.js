// Small helpers that every part of the page uses.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Writing the same text again would end a selection in it, and make a screen reader repeat it.
export function say(target, text) {
  if (target.textContent !== text) target.textContent = text;
  target.hidden = !text;
}

// It starts with the time. crypto.randomUUID is missing where the page comes over plain HTTP.
export const newId = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;
