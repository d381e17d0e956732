// The form that ranks candidates for a user. It asks for an explanation, which is not recorded as traffic.

import { call } from "../api.js";
import { button, card, element, fill, note, view } from "../elements.js";
import { FeatureFields } from "../features.js";
import { Mistake, field, onSubmit, readId, readNumber, textInput } from "../forms.js";
import { rankingResults } from "./ranking-results.js";

const SUGGESTED_ADS = 3;
const MAX_BID = 1e12;

// What was typed outlasts a visit to another view, but not a change of key.
const pages = new WeakMap();

export async function rankingView(session, parameters) {
  let adIds = parameters.getAll("ad");
  if (!adIds.length && !pages.has(session)) {
    const page = session.managesAds && (await call("GET", `ads?status=active&limit=${SUGGESTED_ADS}`));
    adIds = page?.ads?.length ? page.ads.map((ad) => ad.ad_id) : [""];
  }
  if (!pages.has(session)) pages.set(session, new RankingPage(session));
  return pages.get(session).open(adIds);
}

class RankingPage {
  #session;
  #candidates = [];
  #offered = "";
  #list = element("div.candidates");
  #results = element("div.lines.results");
  #user = textInput({ name: "user_id", placeholder: "optional" });
  #position = textInput({ inputMode: "numeric", placeholder: "average" });
  #features = new FeatureFields();
  #add = button("Add a candidate", () => this.#addCandidate("").id.focus());

  constructor(session) {
    this.#session = session;
    const form = element(
      "form.card",
      { oninput: () => this.#clear() },
      element("h2", {}, "Request"),
      element("div.fields", {}, field("User ID", this.#user), field("Position", this.#position)),
      this.#features.node,
      element("h2", {}, "Candidates"),
      this.#list,
      element("div.actions", {}, element("button", {}, "Rank"), this.#add),
    );
    onSubmit(form, () => this.#rank());
    this.node = view("Ranking", [], element("div.columns", {}, form, card("Results", this.#results)));
    this.node.addEventListener("modelchange", () => {
      this.#declareFeatures();
      this.#clear("The deployed models have changed. Rank again to see the new scores.");
    });
  }

  /** Starts without results, since ads may have changed meanwhile. Other `adIds` than last time replace the candidates. */
  open(adIds) {
    if (adIds.length && JSON.stringify(adIds) !== this.#offered) {
      [this.#offered, this.#candidates] = [JSON.stringify(adIds), []];
      fill(this.#list);
      adIds.forEach((adId) => this.#addCandidate(adId));
    }
    this.#declareFeatures();
    this.#clear();
    return this.node;
  }

  #declareFeatures() {
    this.#features.declare(this.#session.featureTypes("request"));
    this.#candidates.forEach((each) => each.declare(this.#session.featureTypes("candidate")));
  }

  /** Puts a note in place of the results, and returns it. */
  #clear(reason = "Choose Rank to see each ad's score, and why it got it. Nothing here is recorded as traffic.") {
    this.node.querySelector(".status").replaceChildren();
    return fill(this.#results, note(reason)).firstChild;
  }

  #addCandidate(adId) {
    const candidate = new Candidate(adId, () => {
      this.#candidates = this.#candidates.filter((each) => each !== candidate);
      candidate.node.remove();
      this.#add.focus();
      this.#clear();
    });
    candidate.declare(this.#session.featureTypes("candidate"));
    this.#candidates.push(candidate);
    this.#list.append(candidate.node);
    return candidate;
  }

  async #rank() {
    const waiting = this.#clear();
    const request = this.#request();
    const answer = await call("POST", "explain", request);
    // If the results were cleared again meanwhile, this answers a question that is no longer on the page.
    if (!waiting.isConnected) return null;
    fill(this.#results, rankingResults(request, answer, this.#session.managesAds));
    if (this.#results.getBoundingClientRect().top > innerHeight) this.#results.parentNode.scrollIntoView();
    return `Ranked ${answer.results.length} of ${request.candidates.length}.`;
  }

  #request() {
    const position = this.#position.value.trim();
    if (!/^\d{0,6}$/.test(position)) throw new Mistake(this.#position, "Enter a whole number, such as 1 for the first slot.");
    if (!this.#candidates.length) throw new Error("Add a candidate first.");
    const filled = this.#candidates.filter((each) => each.id.value !== "");
    return {
      user_id: this.#user.value.trim() ? readId(this.#user) : null,
      features: this.#features.changes(),
      positions: position ? [Number(position)] : null,
      candidates: (filled.length ? filled : this.#candidates).map((each, index) => each.read(`candidates[${index}]`)),
    };
  }
}

class Candidate {
  #bid = textInput({ inputMode: "decimal", value: "0.50" });
  #bidType = element("select", {}, new Option("per click", "cpc"), new Option("CPM", "cpm"));
  #features = new FeatureFields();
  #details = element("details", {}, element("summary", {}, "Features"), this.#features.node);

  constructor(adId, remove) {
    this.id = textInput({ value: adId });
    this.node = element(
      "div.candidate",
      { role: "group", ariaLabel: "Candidate" },
      field("Ad ID", this.id),
      field("Bid", this.#bid),
      field("Paid", this.#bidType),
      button("×", remove, { ariaLabel: "Remove this candidate" }),
      this.#details,
    );
  }

  declare(types) {
    this.#features.declare(types);
    this.#details.hidden = !this.#features.node.children.length;
  }

  read(path) {
    const [ad_id, bid] = [readId(this.id), readNumber(this.#bid)];
    if (bid < 0 || bid > MAX_BID) throw new Mistake(this.#bid, "Enter a bid from 0 to a trillion.");
    return { ad_id, bid, bid_type: this.#bidType.value, features: this.#features.changes(`${path}.features`) };
  }
}
