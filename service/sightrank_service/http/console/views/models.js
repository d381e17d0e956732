// The models, with their results in real traffic and in validation, and the canary's verdict.

import { call } from "../api.js";
import { badge, button, element, figures, fill, note, table, view } from "../elements.js";
import { count, decimals, moment, money, rate, share } from "../formats.js";
import { address, go } from "../navigation.js";
import { canaryCard } from "./canary.js";

const FIRST_SHOWN = 6;
const TONES = { live: "good", canary: "accent", refused: "bad", "rolled back": "warning" };
const MEASURES = [
  ["Rows", "rows", count],
  ["AUC", "auc", decimals(4)],
  ["Grouped AUC", "gauc", decimals(4)],
  ["Log loss", "logloss", decimals(4)],
  ["Predicted / observed", "calibration", decimals(3)],
];

export async function modelsView() {
  const { models } = await call("GET", "models/stored");
  const precedence = (model) => ["canary", "live"].indexOf(model.state);
  const cards = models.sort((one, other) => precedence(other) - precedence(one)).map(modelCard);
  const list = element("div.models", {}, cards.slice(0, FIRST_SHOWN));
  const more = button(`Show all ${count(cards.length)}`, () => {
    fill(list, cards);
    cards[FIRST_SHOWN].querySelector("a").focus();
    more.remove();
  });
  const node = view(
    "Models",
    [button("Refresh", () => go(location.hash))],
    models.some((model) => model.state === "canary") && canaryCard(),
    models.length ? list : note("There are no models yet. Train one with “sightrank train”."),
    cards.length > FIRST_SHOWN && element("p", {}, more),
  );
  node.addEventListener("modelchange", () => go(location.hash, "The deployed models have just changed."));
  return node;
}

function modelCard(model) {
  const { impressions, ctr, charge, calibration } = model.online;
  const groups = Object.keys(model.metrics);
  const measure = ([title, name, write]) => [title, ...groups.map((group) => write(model.metrics[group][name]))];
  const state = model.state[0].toUpperCase() + model.state.slice(1);
  return element(
    "section.card.model",
    {},
    element("div.heading", {}, element("h2", {}, model.id), badge(model.share ? `${state} · ${share(model.share)}` : state, TONES[model.state])),
    note(`${model.kind}, trained ${moment(model.created)}`, model.parent !== null && `, continuing ${model.parent}`),
    element("h3", {}, "Live results"),
    impressions
      ? figures([
          ["Impressions", count(impressions)],
          ["CTR", rate(ctr)],
          ["Revenue", money(charge)],
          ["Predicted / observed", decimals(3)(calibration)],
        ])
      : note("No impression has been reported for this model."),
    element(
      "details",
      { open: model.share > 0 },
      element("summary", {}, "Validation"),
      table(["Ads", ...groups], MEASURES.map(measure)),
    ),
    element("a", { href: address("report", { model: model.id }), ariaLabel: `Training report of ${model.id}` }, "Training report"),
  );
}
