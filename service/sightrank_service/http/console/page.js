// Builds elements. Text is only ever appended as text, so nothing that a user typed becomes markup.

import { adPath, call } from "./api.js";

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function row(cells, tag = "td", textColumn = 0) {
  const made = cells.map((cell, index) => element(tag, { className: index === textColumn ? "text" : "" }, cell));
  return element("tr", {}, ...made);
}

export function say(status, message, isError = false) {
  status.textContent = message;
  status.classList.toggle("error", isError);
}

// Runs one submission at a time, and shows its outcome.
export function onSubmit(form, status, act) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    say(status, "Working…");
    try {
      say(status, await act(event.submitter?.value));
    } catch (error) {
      say(status, error.message, true);
    }
    form.ariaBusy = "false";
  });
}

export function showPicture(image, blob) {
  image.onload = image.onerror = (event) => {
    image.hidden = event.type === "error";
    URL.revokeObjectURL(image.src);
  };
  image.src = URL.createObjectURL(blob);
}

// It stays hidden for an ad that has no picture, or that the key may not see.
export function thumbnail(adId) {
  const image = element("img", { alt: "", hidden: true });
  (async () => showPicture(image, await call("GET", `${adPath(adId)}/thumbnail`)))().catch(() => {});
  return image;
}

const HINTS = { tags: "a|b|c", ads: "ad1|ad2" };

// An input for each of a side's features or, if the key may not list them, one for JSON.
export function showFields(container, features, side) {
  if (!features) {
    const json = element("input", { placeholder: '{"price": 9.5}', spellcheck: false });
    return container.replaceChildren(element("label", {}, "Features, as JSON", json));
  }
  const declared = Object.entries(features).filter(([, feature]) => feature.side === side);
  const labels = declared.map(([name, { type }]) => {
    const input = element("input", { placeholder: HINTS[type] ?? type });
    if (type === "number") Object.assign(input, { type, step: "any" });
    input.dataset.feature = name;
    return element("label", {}, name, input);
  });
  container.replaceChildren(...labels);
}

export function readFields(container) {
  const filled = [...container.querySelectorAll("input")].filter((input) => input.value !== "");
  if (filled.length && !("feature" in filled[0].dataset)) {
    try {
      return JSON.parse(filled[0].value);
    } catch {
      throw new Error('Features must be JSON, such as {"price": 9.5}.');
    }
  }
  const value = (input) => (input.type === "number" ? input.valueAsNumber : input.value);
  return Object.fromEntries(filled.map((input) => [input.dataset.feature, value(input)]));
}
