// Addresses of the console's views, such as `#ad?id=a1`. They follow the `#`, so no server sees them.

/** `parameters` is anything that URLSearchParams takes. Empty values are left out. */
export function address(view, parameters = {}) {
  const query = new URLSearchParams([...new URLSearchParams(parameters)].filter(([, value]) => value));
  return query.size ? `#${view}?${query}` : `#${view}`;
}

export function currentAddress() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { view, parameters: new URLSearchParams(query.join("?")) };
}

/** Shows a view afresh, even if it is the present one, with a notice above it. */
export function go(hash, notice = "") {
  if (hash !== location.hash) history.pushState(null, "", hash);
  dispatchEvent(new CustomEvent("hashchange", { detail: notice }));
}
