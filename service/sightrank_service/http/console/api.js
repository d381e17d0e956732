// Calls to the service. The key lives only in this module.

const TIMEOUT_MS = 60_000;
let key = "";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function useKey(secret) {
  key = secret.trim();
  if (!/^[!-~]+$/.test(key)) throw new Refusal(401, "That is not a key.");
}

// Paths are relative, so that the console also works below a gateway's prefix.
export async function call(method, path, body) {
  const options = { method, body, headers: { authorization: `Bearer ${key}` }, cache: "no-store" };
  const response = await fetch(`v1/${path}`, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new Refusal(0, "The server did not answer.");
  });
  if (!response.ok) {
    const problem = await response.json().catch(() => ({}));
    throw new Refusal(response.status, problem.error ?? `The server answered ${response.status}.`);
  }
  return response.headers.get("content-type")?.startsWith("image/") ? response.blob() : response.json();
}

// The answer, or the refusal if it has one of the expected statuses.
export function attempt(path, ...statuses) {
  return call("GET", path).catch((error) => {
    if (statuses.includes(error.status)) return error;
    throw error;
  });
}

export function adPath(adId) {
  if (adId === "." || adId === "..") throw new Refusal(422, "A browser cannot send this ID.");
  return `ads/${encodeURIComponent(adId)}`;
}
