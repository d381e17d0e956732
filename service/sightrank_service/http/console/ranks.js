// Ranks candidates for a user.

import { call } from "./api.js";
import { byId, element, onSubmit, readFields, row, say, showFields, thumbnail } from "./page.js";

const [form, status, list, table] = ["score", "score-status", "candidates", "ranks"].map(byId);
let features = {};
let seesPictures = false;

export function resetRanks(declared, refusal, mayReadAds) {
  [features, seesPictures] = [declared ?? {}, mayReadAds];
  form.querySelector("fieldset").disabled = Boolean(refusal);
  showFields(byId("request-features"), features, "request");
  list.replaceChildren();
  addCandidate();
  table.hidden = true;
  say(status, refusal ?? "");
}

function addCandidate(adId = "") {
  const candidate = byId("candidate").content.firstElementChild.cloneNode(true);
  const fields = candidate.querySelector(".fields");
  showFields(fields, features, "candidate");
  candidate.querySelector("details").hidden = !fields.children.length;
  candidate.querySelector(".ad").value = adId;
  candidate.querySelector("button").addEventListener("click", () => candidate.remove());
  return list.appendChild(candidate);
}

const adOf = (candidate) => candidate.querySelector(".ad").value.trim();

export function offerCandidates(adIds) {
  [...list.children].filter((candidate) => !adOf(candidate)).forEach((candidate) => candidate.remove());
  const listed = [...list.children].map(adOf);
  adIds.filter((adId) => !listed.includes(adId)).forEach((adId) => addCandidate(adId));
}

onSubmit(form, status, async () => {
  table.hidden = true;
  const candidates = [...list.children].filter(adOf).map((candidate) => ({
    ad_id: adOf(candidate),
    bid: candidate.querySelector(".bid").valueAsNumber,
    bid_type: candidate.querySelector("select").value,
    features: readFields(candidate.querySelector(".fields")),
  }));
  if (!candidates.length) throw new Error("Enter at least one ad's ID.");
  const request = {
    user_id: byId("user-id").value.trim() || null,
    features: readFields(byId("request-features")),
    candidates,
  };
  const answer = await call("POST", "score", JSON.stringify(request));
  const rows = answer.results.map(({ rank, ad_id, pctr, ecpm }) => {
    const picture = seesPictures && !answer.unknown_ads.includes(ad_id) ? thumbnail(ad_id) : "";
    const ad = element("span", { className: "named" }, picture, ad_id);
    return row([rank, ad, `${(100 * pctr).toPrecision(3)}%`, ecpm.toFixed(2)], "td", 1);
  });
  table.tBodies[0].replaceChildren(...rows);
  table.hidden = !rows.length;
  const remark = (title, adIds) => (adIds.length ? ` ${title}: ${adIds.join(", ")}.` : "");
  const unknown = remark("Not in the catalogue, so scored as new", answer.unknown_ads);
  return `Ranked by ${answer.model}.${unknown}${remark("Deleted", answer.deleted_ads)}`;
});
byId("add").addEventListener("click", () => addCandidate().querySelector(".ad").focus());
