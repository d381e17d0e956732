// One ad: its picture, results, features and look-alikes, and what can be done to it.

import { adPath, call, getUnless } from "../api.js";
import { badge, button, card, element, figures, fill, note, poll, view } from "../elements.js";
import { FeatureFields } from "../features.js";
import { count, factor, rate } from "../formats.js";
import { Mistake, idFault, onSubmit } from "../forms.js";
import { address, go } from "../navigation.js";
import { picture, pictureField, tile } from "../pictures.js";

const LOOK_ALIKES = 12;
const RIVALS = 3;

export async function adView(session, parameters) {
  const adId = (parameters.get("id") ?? "").trim();
  const record = idFault(adId) ? null : await getUnless(404, adPath(adId));
  return record ? new AdPage(session, record).node : noSuchAd(adId);
}

function noSuchAd(adId) {
  const create = element("a", { href: address("new-ad", { id: adId }) }, "create it");
  const advice = ["None of your ads has the ID ", element("strong", {}, adId), ". Check its spelling, or ", create, "."];
  return view("No such ad", [], !idFault(adId) && element("p", {}, advice));
}

class AdPage {
  #record = {};
  #writes = 0;
  #features;
  #status = element("span.state");
  #toggle = element("button.quiet");
  #rank = element("a.button.quiet", {}, "Rank it");
  #picture = element("div.portrait");
  #results = element("div.lines");
  #lookAlikes = element("div");

  constructor(session, record) {
    this.path = adPath(record.ad_id);
    this.#features = new FeatureFields(session.featureTypes("ad"));
    const actions = [session.scores && this.#rank, this.#pauseForm(), ...this.#deleteControls(record.ad_id)];
    this.node = view(
      record.ad_id,
      [this.#status, element("div.actions", {}, actions)],
      element(
        "div.columns",
        {},
        card("Picture", this.#picture, this.#pictureForm()),
        element("div.stack", {}, card("Results", this.#results), card("Features", this.#featuresForm())),
      ),
      card("Look-alikes", this.#lookAlikes),
    );
    this.#show(record);
    poll(
      () => this.node.isConnected,
      () => this.#refresh(),
    );
  }

  /** Keeps the figures current. An answer that a write overtook is dropped. */
  async #refresh() {
    const writes = this.#writes;
    const record = await getUnless(404, this.path);
    if (writes !== this.#writes || !this.node.isConnected) return;
    if (record) this.#show(record);
    else go(location.hash);
  }

  async #write(method, path, body) {
    this.#writes += 1;
    const record = await call(method, path, body).finally(() => (this.#writes += 1));
    this.#show(record);
    return record;
  }

  #show(record) {
    const { ad_id, status, advertiser, impressions, clicks, correction, image_sha256, codebook } = record;
    const before = this.#record;
    this.#record = record;
    if (JSON.stringify(record) === JSON.stringify(before)) return;
    const isPaused = status === "paused";
    fill(this.#status, isPaused ? badge("Paused", "warning") : badge("Active", "good"), advertiser !== null && badge(advertiser));
    fill(this.#toggle, isPaused ? "Resume" : "Pause");
    fill(
      this.#results,
      figures([
        ["Impressions", count(impressions)],
        ["Clicks", count(clicks)],
        ["CTR", rate(clicks / impressions)],
        ["Live correction", factor(correction)],
      ]),
      note("The live correction multiplies the model's pCTR. It is above 1 when the ad gets more clicks than expected."),
    );
    if (!this.#features.edited.length) this.#features.show(record.features);
    if (image_sha256 !== before.image_sha256 || codebook !== before.codebook) {
      fill(this.#picture, picture(ad_id, image_sha256 !== null, `The picture of ${ad_id}`));
      this.#showLookAlikes(record);
    }
  }

  async #showLookAlikes({ ad_id, image_sha256, visual_ids }) {
    const rankWith = (others) => (this.#rank.href = address("ranking", [ad_id, ...others].map((id) => ["ad", id])));
    const shown = element("div.lines");
    fill(this.#lookAlikes, shown);
    rankWith([]);
    if (!visual_ids?.length) {
      return fill(shown, note(image_sha256 ? "None: the live model gives pictures no visual IDs." : "None: this ad has no picture."));
    }
    try {
      const { similar } = await call("GET", `${this.path}/similar?limit=${LOOK_ALIKES}`);
      const lookAlike = (ad) =>
        tile(ad.ad_id, true, visualIds(ad.visual_ids, visual_ids), element("small", {}, `Similarity ${ad.similarity.toFixed(2)}`));
      fill(
        shown,
        element("p.own-ids", {}, element("span.faint", {}, "This ad's visual IDs"), visualIds(visual_ids, visual_ids)),
        similar.length ? element("ul.gallery", {}, similar.map(lookAlike)) : note("None of your other ads shares one."),
      );
      if (shown.isConnected) rankWith(similar.slice(0, RIVALS).map((ad) => ad.ad_id));
    } catch (error) {
      fill(shown, element("p.mistake", {}, error.message));
    }
  }

  #pauseForm() {
    return onSubmit(element("form", {}, this.#toggle), async () => {
      await this.#write("PATCH", this.path, { status: this.#record.status === "paused" ? "active" : "paused" });
    });
  }

  #deleteControls(adId) {
    const dialog = element("dialog", { ariaLabel: "Delete this ad?" });
    const form = element(
      "form",
      {},
      element("h2", {}, `Delete ${adId}?`),
      element("p", {}, "It will no longer be ranked or listed. To stop it only for a while, pause it instead."),
      element("div.actions", {}, button("Keep it", () => dialog.close()), element("button.danger", {}, "Delete the ad")),
    );
    onSubmit(form, async () => {
      this.#writes += 1;
      await call("DELETE", this.path);
      if (form.isConnected) go(address("ads"), `${adId} was deleted.`);
    });
    return [element("button.quiet.danger", { onclick: () => dialog.showModal() }, "Delete"), fill(dialog, form)];
  }

  #pictureForm() {
    const chosen = pictureField("Another picture");
    const form = element(
      "form",
      {},
      chosen.node,
      element("div.actions", {}, element("button.quiet", {}, "Save the picture")),
      note("The ID and the features stay. With a new picture, the model treats the ad as new."),
    );
    return onSubmit(form, async () => {
      if (!chosen.read()) throw new Mistake(chosen.input, "Choose a picture first.");
      const body = new FormData();
      body.set("image", chosen.read());
      await this.#write("PUT", `${this.path}/image`, body);
      form.reset();
      chosen.input.dispatchEvent(new Event("input"));
      return "The picture was saved.";
    });
  }

  #featuresForm() {
    const fields = this.#features;
    const save = element("div.actions", {}, element("button", {}, "Save the features"));
    return onSubmit(element("form", {}, fields.node, fields.adder(), save), async () => {
      const features = fields.changes();
      if (!Object.keys(features).length) return "Nothing has changed.";
      fields.show((await this.#write("PATCH", this.path, { features })).features);
      return "The features were saved.";
    });
  }
}

function visualIds(ids, own) {
  return element("span.ids", {}, ids.map((id, place) => element(id === own[place] ? "mark" : "span", {}, id)));
}
