// A ranking: each candidate with its bid, its score, and the lines that explain the score.

import { badge, bar, element, figures, note, table } from "../elements.js";
import { bid, factor, money, rate } from "../formats.js";
import { address } from "../navigation.js";
import { picture } from "../pictures.js";

const TITLES = { base: "Knowing nothing", correction: "Live correction", position: "Position" };

export function rankingResults(request, answer, seesAds) {
  const unranked = [...request.candidates];

  function row(candidate, result) {
    const adId = candidate.ad_id;
    const [isUnknown, isPaused, isDeleted] = [answer.unknown_ads, answer.paused_ads, answer.deleted_ads].map((ids) =>
      ids.includes(adId),
    );
    const hasPage = seesAds && !isUnknown && !isDeleted;
    const name = element(
      "div.name",
      {},
      hasPage ? element("a", { href: address("ad", { id: adId }) }, adId) : element("strong", {}, adId),
      isUnknown && badge("Unknown ad, scored as new", "warning"),
      isPaused && badge("Paused, so not ranked", "warning"),
      isDeleted && badge("Deleted, so not ranked", "bad"),
    );
    const offer = `${bid(candidate.bid)} ${candidate.bid_type === "cpm" ? "CPM" : "per click"}`;
    return element(
      "li.ranked",
      {},
      element("div.who", {}, element("span.rank", {}, result?.rank ?? "–"), hasPage && picture(adId), name),
      figures([["Bid", offer], ["pCTR", rate(result?.pctr)], ["eCPM", money(result?.ecpm)]]),
      result ? explanation(result, request.positions?.[0]) : null,
    );
  }

  const ranked = answer.results.map((result) => row(takeCandidate(unranked, result), result));
  return [
    note(`Scored by ${answer.model} at ${new Date().toLocaleTimeString()}.`),
    answer.profile === "unavailable" && note("The user's stored features could not be read in time, and were left out."),
    element("ol.ranking", {}, ranked, unranked.map((candidate) => row(candidate, null))),
  ];
}

/** Removes a result's candidate from the list. An ad may have several bids, and its eCPM tells which this is. */
function takeCandidate(candidates, { ad_id, pctr, ecpm }) {
  const gap = (each) => Math.abs((each.bid_type === "cpm" ? each.bid : 1000 * pctr * each.bid) - ecpm);
  const [nearest] = candidates.filter((each) => each.ad_id === ad_id).sort((one, other) => gap(one) - gap(other));
  return candidates.splice(candidates.indexOf(nearest), 1)[0];
}

function explanation({ rank, lines }, position) {
  const [base, ...steps] = lines;
  const isShown = ({ kind, effect }) => kind in TITLES || effect !== 0;
  const reach = Math.max(...steps.map(({ effect }) => Math.abs(effect)), 0.1);
  const title = ({ kind, name }) => (kind === "position" ? `Position: ${position ?? "average"}` : (TITLES[kind] ?? name));
  const step = (line) => [
    title(line),
    bar(0, line.effect, reach, line.effect > 0 ? "good" : "bad"),
    factor(Math.exp(line.effect)),
    rate(line.pctr),
  ];
  const idle = steps.filter((line) => !isShown(line)).map(title);
  return element(
    "details.explanation",
    { open: rank === 1 },
    element("summary", {}, "Why this score?"),
    table(["Step", "", "Odds", "pCTR so far"], [[title(base), "", "", rate(base.pctr)], ...steps.filter(isShown).map(step)]),
    idle.length > 0 && note(`Missing, or without effect: ${idle.join(", ")}.`),
  );
}
