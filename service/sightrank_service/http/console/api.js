// Calls to the service. The key lives only in this module.

const TIMEOUT_MS = 60_000;
const REASONS = {
  0: "The server did not answer. Check that it is running, and try again.",
  401: "This key is not valid here. It may be mistyped, or revoked.",
  403: "This key may not do that.",
  409: "No model is live yet. Train one with “sightrank train”.",
  413: "That is more than the server accepts.",
  429: "This key is making changes too quickly. Wait a moment, and try again.",
  503: "The server is busy, or cannot reach its stores. Try again in a moment.",
};

let key = "";
let onRevoked = () => {};

/** An answer other than success. `message` is for people; `detail` and `field` are the API's own. */
export class Refusal extends Error {
  constructor(status, { error = `status ${status}`, field = null } = {}) {
    super(REASONS[status] ?? `The server could not do that (${error}).`);
    Object.assign(this, { status, field, detail: error });
  }
}

/** Sends this key from now on. `revoked` is called if the server stops accepting it. */
export function useKey(secret, revoked = () => {}) {
  [key, onRevoked] = [secret, revoked];
}

/** Sends a form as it is, and any other body as JSON. Gives JSON decoded, and anything else as a blob. */
export async function call(method, path, content) {
  const sentKey = key;
  if (!/^[!-~]+$/.test(sentKey)) throw new Refusal(401);
  // The path is relative, so that the console also works below a gateway's prefix.
  const response = await fetch(`v1/${path}`, {
    method,
    body: content instanceof FormData ? content : JSON.stringify(content),
    headers: { authorization: `Bearer ${sentKey}` },
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new Refusal(0);
  });
  if (response.ok) {
    return response.headers.get("content-type")?.startsWith("application/json") ? response.json() : response.blob();
  }
  const refusal = new Refusal(response.status, await response.json().catch(() => ({})));
  if (refusal.status === 401 && sentKey === key) onRevoked(refusal);
  throw refusal;
}

/** The answer to a GET, or null if it is refused with this status. */
export function getUnless(status, path) {
  return call("GET", path).catch((error) => {
    if (error.status === status) return null;
    throw error;
  });
}

export const adPath = (adId) => `ads/${encodeURIComponent(adId)}`;
