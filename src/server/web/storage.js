// What a reload keeps. It belongs to the tab, so the key goes when the tab is closed.
const NAME = `sluice ${location.pathname.replace(/\/(docs|redoc)?\/?$/, "")}`;

export const saved = {
  key: "",
  model: "",
  turns: [],
  fields: {},
  ...JSON.parse(sessionStorage.getItem(NAME)),
};

/** Returns false if the chat was too large for the browser, and so only the rest was kept. */
export function save() {
  try {
    sessionStorage.setItem(NAME, JSON.stringify(saved));
    return true;
  } catch {
    sessionStorage.setItem(NAME, JSON.stringify({ key: saved.key, model: saved.model }));
    return false;
  }
}
