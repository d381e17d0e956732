// Takes a key, and shows the view that the address names.

import { useKey } from "./api.js";
import { button, element, fill, note, poll, view } from "./elements.js";
import { Mistake, clearMistakes, onSubmit, readId, showMistake } from "./forms.js";
import { address, currentAddress, go } from "./navigation.js";
import { takeDrops } from "./pictures.js";
import { Session } from "./session.js";
import { adView } from "./views/ad.js";
import { galleryView } from "./views/gallery.js";
import { modelsView } from "./views/models.js";
import { newAdView } from "./views/new-ad.js";
import { rankingView } from "./views/ranking.js";
import { reportView } from "./views/report.js";

// Each view is a function of the session and the address's parameters. It belongs to one tab of the menu.
const VIEWS = new Map([
  ["ads", { build: galleryView, tab: "ads" }],
  ["ad", { build: adView, tab: "ads" }],
  ["new-ad", { build: newAdView, tab: "ads" }],
  ["ranking", { build: rankingView, tab: "ranking" }],
  ["models", { build: modelsView, tab: "models" }],
  ["report", { build: reportView, tab: "models" }],
]);

const [main, connect, key, lookUp] = ["main", "#connect", "#key", "#look-up"].map((each) => document.querySelector(each));
let session = null;

function welcome() {
  const command = element("code", {}, "sightrank keys create --scope admin");
  return view(
    "Connect with a key",
    [],
    element("p", {}, "Enter an API key above. To make one that opens every page, run ", command, "."),
    note("The key stays in this tab's memory, so a reload forgets it."),
  );
}

async function build({ build, tab }, parameters) {
  if (!session) return welcome();
  const [isAllowed, scope] = tab === "ads" ? [session.managesAds, "upload"] : [session.scores, "score"];
  if (!isAllowed) return view("Not for this key", [], note(`This page needs a key with scope ${scope} or admin.`));
  try {
    return await build(session, parameters);
  } catch (error) {
    const again = element("p", {}, button("Try again", () => show()));
    return view("This page did not load", [], element("p.mistake", { role: "alert" }, error.message), again);
  }
}

/** Clears the page at once, so that nothing old looks current, and then shows the view. */
async function show(notice = "") {
  const { view: name, parameters } = currentAddress();
  const wanted = VIEWS.get(name) ?? VIEWS.get(session?.managesAds === false ? "ranking" : "ads");
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = session && link.hash === address(wanted.tab) ? "page" : null;
  }
  lookUp.hidden = !session?.managesAds;
  const loading = note("Loading…");
  fill(main, loading);
  const focused = document.activeElement;
  const shown = await build(wanted, parameters);
  if (!loading.isConnected) return;
  fill(main, notice ? element("p.notice", { role: "status" }, notice) : null, shown);
  const heading = shown.querySelector("h1");
  document.title = `${heading.textContent} · Sightrank`;
  if (session && document.activeElement === focused && !focused.ariaInvalid) heading.focus();
}

function disconnect() {
  useKey("");
  session = null;
  clearMistakes(lookUp).reset();
  connect.querySelector(".status").replaceChildren();
  show();
}

function revoked(refusal) {
  disconnect();
  showMistake(new Mistake(key, refusal.message));
}

onSubmit(connect, async () => {
  const secret = key.value.trim();
  disconnect();
  if (!secret) throw new Mistake(key, "Enter a key.");
  useKey(secret);
  const opened = await Session.open().catch((error) => {
    throw new Mistake(key, error.message);
  });
  if (key.value.trim() !== secret) return null;
  session = opened;
  useKey(secret, revoked);
  poll(
    () => session === opened,
    async () => (await opened.readModels()) && main.querySelector(".view")?.dispatchEvent(new Event("modelchange")),
  );
  show();
  return "Connected";
});

onSubmit(lookUp, () => {
  const input = lookUp.elements.ad_id;
  // The view changes first, so that even a refused ID clears the last ad away.
  go(address("ad", { id: input.value.trim() }));
  readId(input);
});

key.addEventListener("input", () => session && disconnect());
addEventListener("hashchange", (event) => {
  clearMistakes(lookUp);
  if (currentAddress().parameters.get("id") !== lookUp.elements.ad_id.value.trim()) lookUp.reset();
  show(event.detail);
});
// A link to the present view changes no address, but should still show it afresh.
document.addEventListener("click", (event) => event.target.closest("a")?.href === location.href && show());
takeDrops();
show();
