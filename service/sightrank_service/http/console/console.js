// Takes a key, finds out what it may do, and shows the deployed models.

import { Refusal, attempt, useKey } from "./api.js";
import { resetCreative } from "./creative.js";
import { byId, element, onSubmit, row, say } from "./page.js";
import { resetRanks } from "./ranks.js";

const MEASURES = { auc: "AUC", gauc: "Grouped AUC", logloss: "Log loss", calibration: "Predicted / observed" };

function describe(model, title) {
  const rows = Object.entries(model.metrics).map(([ads, metrics]) =>
    row([ads, metrics.rows.toLocaleString(), ...Object.keys(MEASURES).map((name) => metrics[name]?.toFixed(4) ?? "–")]),
  );
  const trained = new Date(1000 * model.created).toLocaleString();
  const share = `${+(100 * model.share).toFixed(1)}% of requests`;
  return [
    element("p", {}, element("strong", {}, `${title}${model.id}`), ` · ${model.kind} · trained ${trained} · ${share}`),
    element(
      "table",
      {},
      element("thead", {}, row(["Ads", "Validation rows", ...Object.values(MEASURES)], "th")),
      element("tbody", {}, ...rows),
    ),
  ];
}

function reset({ models, scoreRefusal, uploadRefusal }) {
  const shown = models ? [...describe(models.live, ""), ...(models.canary ? describe(models.canary, "Canary ") : [])] : [];
  byId("models").replaceChildren(...shown);
  say(byId("model-status"), scoreRefusal ?? "");
  resetCreative(models?.live.features, uploadRefusal);
  resetRanks(models?.live.features, scoreRefusal, !uploadRefusal);
}

onSubmit(byId("connect"), byId("connection"), async () => {
  reset({ scoreRefusal: "Connect first.", uploadRefusal: "Connect first." });
  useKey(byId("key").value);
  // No route tells a key's scope, so each is tried with a read.
  const [models, ad] = await Promise.all([attempt("models", 403, 409), attempt("ads/console", 403, 404)]).catch(
    (error) => {
      throw error.status === 401 ? new Error("This key is not valid here.") : error;
    },
  );
  const needs = (answer, scope) => (answer.status === 403 ? `This needs a key with scope ${scope} or admin.` : null);
  const refused = models instanceof Refusal;
  reset({
    models: refused ? null : models,
    scoreRefusal: needs(models, "score") ?? (refused ? models.message : null),
    uploadRefusal: needs(ad, "upload"),
  });
  return "Connected.";
});
