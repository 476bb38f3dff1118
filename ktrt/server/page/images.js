// Attached images, by id. They live in IndexedDB, as one photo would fill localStorage.

import { element, newId } from "./dom.js";
import { reportSaving } from "./storage.js";

const SPARED_MS = 10_000;
const urls = new Map();
const unsaved = new Set();
let database;

async function transact(mode, act) {
  database ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("ktrt");
    request.onupgradeneeded = () => request.result.createObjectStore("images");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  const transaction = (await database).transaction("images", mode);
  const request = act(transaction.objectStore("images"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

async function keep(id) {
  try {
    await transact("readwrite", (images) => images.put(urls.get(id), id));
    unsaved.delete(id);
    reportSaving(id, null);
  } catch (error) {
    unsaved.add(id);
    reportSaving(id, error);
  }
}

export async function addImage(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw reader.error;
  const id = newId();
  urls.set(id, reader.result);
  await keep(id);
  return id;
}

// It is undefined for an image that the browser did not keep.
export async function imageUrl(id) {
  if (!urls.has(id))
    urls.set(id, await transact("readonly", (images) => images.get(id)).catch(() => {}));
  return urls.get(id);
}

export function picture(id) {
  const image = element("img", { alt: "An attached image" });
  imageUrl(id).then((url) => (url ? (image.src = url) : (image.alt = "This image was not saved")));
  return image;
}

export async function deleteImagesExcept(inUse) {
  for (const id of await transact("readonly", (images) => images.getAllKeys()).catch(() => [])) {
    // Another tab may be about to put a new image in its draft.
    if (inUse.has(id) || Date.now() - parseInt(id) < SPARED_MS) continue;
    await transact("readwrite", (images) => images.delete(id));
  }
  for (const id of [...unsaved]) {
    if (inUse.has(id)) await keep(id);
    else if (unsaved.delete(id)) reportSaving(id, null);
  }
}
