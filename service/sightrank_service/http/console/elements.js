// Builds elements. Text is only ever appended as text, so nothing that a user typed becomes markup.

const POLL_MS = 3_000;

/** `tag` may name classes, as in `p.faint`. Children that are null or false are left out. */
export function element(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = Object.assign(document.createElement(name), properties);
  made.classList.add(...classes);
  return fill(made, ...children);
}

export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat().filter((child) => child !== null && child !== false));
  return parent;
}

export const button = (text, onclick, properties = {}) =>
  element("button.quiet", { type: "button", onclick, ...properties }, text);

export const badge = (text, tone = "plain") => element(`span.badge.${tone}`, {}, text);

export const note = (...children) => element("p.faint", {}, ...children);

export const card = (title, ...children) => element("section.card", {}, element("h2", {}, title), ...children);

/** A view's root. Its heading can take the focus, and gives the tab its title. */
export function view(title, actions, ...children) {
  const heading = element("h1", { tabIndex: -1 }, title);
  return element("div.view", {}, element("div.heading", {}, heading, ...actions), ...children);
}

/** Figures in a row, from pairs of a name and a value. */
export function figures(pairs) {
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl.figures", {}, pairs.map(figure));
}

/** The first cell of each row is its heading. */
export function table(headings, rows) {
  const row = ([name, ...cells]) =>
    element("tr", {}, element("th", { scope: "row" }, name), cells.map((cell) => element("td", {}, cell)));
  const head = element("tr", {}, headings.map((heading) => element("th", { scope: "col" }, heading)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, rows.map(row)));
}

/** A bar between two values on an axis from `-reach` to `reach`, with a line at zero. */
export function bar(from, to, reach, tone) {
  const filled = element(`span.${tone}`);
  filled.style.left = `${50 + (50 * Math.min(from, to)) / reach}%`;
  filled.style.width = `${(50 * Math.abs(to - from)) / reach}%`;
  return element("span.bar", { ariaHidden: "true" }, filled);
}

/** Calls `refresh` every few seconds while the tab is in sight, until `isWanted` is false. A failure waits its turn. */
export async function poll(isWanted, refresh) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (!isWanted()) return;
    if (!document.hidden) await refresh().catch(console.warn);
  }
}
