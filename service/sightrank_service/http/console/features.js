// The fields for an ad's, a request's or a candidate's features.

import { button, element } from "./elements.js";
import { Mistake, clearMistakes, field, readNumber, showMistake, textInput } from "./forms.js";

const TEXT = { read: (input) => input.value.trim(), fault: "This text is too long." };
const LIST = {
  read: (input) => input.value.split("|").map((item) => item.trim()).filter(Boolean),
  fault: "This list has too many items, or one that is too long.",
};
const TYPES = new Map([
  ["category", TEXT],
  ["words", { ...TEXT, isLong: true }],
  ["sentence", { ...TEXT, isLong: true }],
  ["number", { read: readNumber, fault: "This number is too large." }],
  ["tags", { ...LIST, hint: "one|two|three" }],
  ["ads", { ...LIST, hint: "ad1|ad2" }],
  ["time", { ...TEXT, hint: "2027-01-31T09:00", fault: "Enter a time, such as 2027-01-31T09:00. It is read as UTC." }],
]);
// The API reads every type from text, so that is how a feature of an unknown type is sent.
const UNKNOWN = { ...TEXT, fault: "This value does not suit the feature. It may need a number, a time, or less text." };

const written = (value) => (Array.isArray(value) ? value.join("|") : String(value ?? ""));

export class FeatureFields {
  node = element("div.fields");
  #fields = new Map();

  /** `types` maps names to types. */
  constructor(types = new Map()) {
    this.declare(types);
  }

  /** Adds a field for each name that has none. */
  declare(types) {
    types.forEach((type, name) => this.#fields.has(name) || this.#add(name, type));
  }

  /** Shows an ad's stored features, which may have other names than those declared. */
  show(values) {
    const stored = new Map(Object.entries(values));
    const typeOf = (value) => (Array.isArray(value) ? "tags" : typeof value);
    this.declare(new Map([...stored].map(([name, value]) => [name, typeOf(value)])));
    for (const [name, each] of this.#fields) {
      each.input.value = written(stored.get(name));
      each.stored = each.input.value;
    }
  }

  /** The names and fields whose text differs from the stored value. */
  get edited() {
    return [...this.#fields].filter(([, { input, stored }]) => input.value.trim() !== stored.trim());
  }

  /** The values that differ from the stored ones, with null for one that was cleared. `path` is the API's for them. */
  changes(path = "features") {
    this.#fields.forEach(({ input }, name) => (input.name = `${path}.${name}`));
    const change = ([name, { input, read }]) => [name, input.value.trim() ? read(input) : null];
    return Object.fromEntries(this.edited.map(change));
  }

  /** A control that adds a feature by its name, which the key may not be allowed to list. */
  adder() {
    const input = textInput();
    const add = () => {
      const name = input.value.trim();
      if (!name) return showMistake(new Mistake(input, "Enter the feature's name."));
      this.declare(new Map([[name, null]]));
      clearMistakes(adder);
      input.value = "";
      this.#fields.get(name).input.focus();
    };
    input.addEventListener("keydown", (event) => event.key === "Enter" && (event.preventDefault(), add()));
    const adder = element("div.adder", {}, field("Another feature's name", input), button("Add", add));
    return adder;
  }

  #add(name, type) {
    const { read, fault, hint = "", isLong = false } = TYPES.get(type) ?? UNKNOWN;
    const explain = ({ detail }) =>
      detail.startsWith("no model has") ? "No model has a feature of this name here. Clear it, and check its spelling." : fault;
    const input = textInput({ placeholder: hint, explain });
    this.#fields.set(name, { input, read, stored: "" });
    this.node.appendChild(field(name, input)).classList.toggle("wide", isLong);
  }
}
