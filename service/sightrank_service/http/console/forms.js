// Fields, and forms that put each mistake beside the field that has it.

import { element } from "./elements.js";

const MAX_ID_LENGTH = 256;
let madeIds = 0;

/** Something wrong with an input. The message is text, or a list of texts and elements. */
export class Mistake {
  constructor(input, message) {
    Object.assign(this, { input, message });
  }
}

export function textInput(properties = {}) {
  return element("input", { autocomplete: "off", autocapitalize: "off", spellcheck: false, ...properties });
}

export function field(label, input) {
  input.id = `field-${++madeIds}`;
  return element("div.field", {}, element("label", { htmlFor: input.id }, label), input);
}

export function showMistake({ input, message }) {
  const shown = element("p.mistake", { id: `mistake-${++madeIds}`, role: "alert" }, message);
  clearMistakes(input.closest(".field")).append(shown);
  input.setAttribute("aria-describedby", shown.id);
  input.ariaInvalid = "true";
  input.closest("details")?.setAttribute("open", "");
  input.focus();
}

export function clearMistakes(container) {
  container.querySelectorAll(".mistake").forEach((shown) => shown.remove());
  for (const input of container.querySelectorAll("[aria-invalid]")) {
    input.removeAttribute("aria-invalid");
    input.removeAttribute("aria-describedby");
  }
  return container;
}

/**
 * Runs one submission at a time, and shows what `act(pressedButton)` returns until a field changes.
 *
 * An input is named as the API names its field. If the API refuses it, its `explain(refusal)` gives the words.
 */
export function onSubmit(form, act) {
  const status = form.appendChild(element("p.status", { role: "status" }));
  form.addEventListener("input", (event) => {
    status.replaceChildren();
    clearMistakes(event.target.closest(".field") ?? status);
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    clearMistakes(form).ariaBusy = "true";
    status.replaceChildren();
    try {
      status.replaceChildren((await act(event.submitter)) ?? "");
    } catch (error) {
      const input = error.input ?? [...form.elements].find((each) => each.explain && each.name === error.field);
      if (input) showMistake(error.input ? error : new Mistake(input, input.explain(error)));
      else status.replaceChildren(element("span.mistake", {}, error.message));
    }
    form.ariaBusy = "false";
  });
  return form;
}

/** Why this cannot be an ID, or null if it can. */
export function idFault(id) {
  if (!id) return "Enter an ID. Spaces alone are not one.";
  if ([...id].length > MAX_ID_LENGTH) return `An ID may have at most ${MAX_ID_LENGTH} characters.`;
  if (id === "." || id === "..") return "A browser cannot send this ID. Use the API for it.";
  return null;
}

export function readId(input) {
  const id = input.value.trim();
  if (idFault(id)) throw new Mistake(input, idFault(id));
  return id;
}

/** Takes a point or a comma before the decimals. `1,500` could mean two numbers, so it is refused. */
export function readNumber(input) {
  const text = input.value.trim();
  if (/^[-+]?[1-9]\d{0,2},\d{3}$/.test(text)) {
    throw new Mistake(input, `Write ${text.replace(",", "")} or ${text.replace(",", ".")}, whichever you mean.`);
  }
  const number = /^[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i.test(text) ? Number(text.replace(",", ".")) : NaN;
  if (!Number.isFinite(number)) throw new Mistake(input, "Enter a number, such as 1.50.");
  return number;
}
