// The canary against the live model.

import { getUnless } from "../api.js";
import { badge, bar, element, fill, note, table } from "../elements.js";
import { change, count, moment, money, rate, share } from "../formats.js";

const VERDICTS = {
  better: ["Better", "good"],
  worse: ["Worse", "bad"],
  same: ["No different", "plain"],
  undecided: ["Too early to tell", "plain"],
  uneven_split: ["Uneven split", "warning"],
};

/** The card fills in later, since the report reads all of the test's traffic. */
export function canaryCard() {
  const node = element("section.card.canary", {}, note("Judging the canary…"));
  getUnless(409, "models/canary").then(
    (report) => (report ? fill(node, ...contents(report)) : node.remove()),
    (error) => fill(node, element("p.mistake", {}, `The canary could not be judged. ${error.message}`)),
  );
  return node;
}

function contents(report) {
  const row = (title, write) => [title, write(report.live), write(report.canary)];
  const arms = table(
    ["Arm", "Live", "Canary"],
    [
      row("Share", (arm) => share(arm.share)),
      row("Users", (arm) => count(arm.users)),
      row("Requests", (arm) => count(arm.requests)),
      row("Showed an ad", (arm) => share(arm.fill_rate)),
      row("Clicks", (arm) => count(arm.clicks)),
      row("CTR", (arm) => withInterval(arm.ctr, rate)),
      row("Revenue per request", (arm) => withInterval(arm.revenue_per_request, money)),
    ],
  );
  const since = report.since === null ? "" : `Traffic since ${moment(report.since)}. `;
  const remarks = [`${since}The intervals stay valid however often you look.`, ...report.notes].map((text) => note(text));
  return [
    element("div.heading", {}, element("h2", {}, "Is the canary winning?"), badge(...VERDICTS[report.verdict])),
    element("p.verdict", {}, report.summary),
    element("div.columns", {}, arms, element("div", {}, changes(report), remarks)),
  ];
}

function changes(report) {
  const known = [
    ["CTR", report.ctr_change],
    ["Revenue per request", report.revenue_per_request_change],
  ].filter(([, estimate]) => estimate);
  const reach = Math.max(...known.flatMap(([, { low, high }]) => [-low, high]), 0.01);
  const plot = ({ low, high }) => (low === null ? "" : bar(low, high, reach, low > 0 ? "good" : high < 0 ? "bad" : "plain"));
  const row = ([title, estimate]) => [title, plot(estimate), withInterval(estimate, change)];
  return known.length > 0 && table(["Canary against live", "", "Change"], known.map(row));
}

function withInterval(estimate, write) {
  const interval = Number.isFinite(estimate?.low) && element("small", {}, `${write(estimate.low)} to ${write(estimate.high)}`);
  return element("span", {}, write(estimate?.value), interval);
}
