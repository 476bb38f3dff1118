// The settings, which every chat and tab shares.

import { byId } from "./dom.js";
import { browserStore, onChangeInAnotherTab } from "./storage.js";

for (const name of ["system", "temperature"]) {
  const restore = () => (byId(name).value = browserStore.read(name) ?? "");
  restore();
  onChangeInAnotherTab((changed) => changed === name && restore());
  byId(name).oninput = () => browserStore.write(name, byId(name).value);
}

byId("toggle-settings").onclick = () => {
  byId("settings").hidden = !byId("settings").hidden;
  byId("toggle-settings").ariaExpanded = !byId("settings").hidden;
};

export function settings() {
  const temperature = byId("temperature").value;
  return {
    system: byId("system").value.trim(),
    temperature: temperature ? Number(temperature) : undefined,
  };
}
