// Uploads an ad or looks one up, and shows its visual IDs and look-alikes.

import { Refusal, adPath, attempt, call } from "./api.js";
import { byId, element, onSubmit, readFields, say, showFields, showPicture, thumbnail } from "./page.js";
import { offerCandidates } from "./ranks.js";

const LOOK_ALIKES = 8;
const [form, status, file, adId, replace] = ["upload", "upload-status", "file", "ad-id", "replace"].map(byId);
let suggestedId = "";

export function resetCreative(features, refusal) {
  form.querySelector("fieldset").disabled = Boolean(refusal);
  showFields(byId("ad-features"), features, "ad");
  byId("record").hidden = true;
  withdrawOffers();
  say(status, refusal ?? "");
}

// Replacing and deleting are offered for one ad, never for the next ID that is typed.
function withdrawOffers() {
  replace.checked = false;
  byId("replace-row").hidden = byId("delete").hidden = true;
}

function pictureChosen() {
  const [picture] = file.files;
  if (!picture) return;
  byId("file-name").textContent = picture.name;
  showPicture(byId("preview"), picture);
  if (adId.value === "" || adId.value === suggestedId) {
    adId.value = suggestedId = `console-${Date.now().toString(36)}`;
    withdrawOffers();
  }
}

function visualIds(ids, own = ids) {
  return ids.map((id, index) => element("span", { className: id === own[index] ? "shared" : "" }, id));
}

async function show(record) {
  const ids = record.visual_ids;
  const path = `${adPath(record.ad_id)}/similar?limit=${LOOK_ALIKES}`;
  const similar = ids ? (await call("GET", path)).similar : [];
  const cards = similar.map((ad) =>
    element(
      "li",
      {},
      element("div", { className: "frame" }, thumbnail(ad.ad_id)),
      element("strong", { title: ad.ad_id }, ad.ad_id),
      element("span", { className: "ids" }, ...visualIds(ad.visual_ids, ids)),
      element("small", {}, `${ad.shared_ids} shared · ${ad.similarity.toFixed(2)}`),
    ),
  );
  const none = record.image_sha256 ? "None: the live model gives pictures no IDs." : "None: it has no picture.";
  byId("visual-ids").replaceChildren(...(ids?.length ? visualIds(ids) : [none]));
  byId("similar").replaceChildren(...(cards.length ? cards : [element("li", { className: "none" }, "None.")]));
  byId("record").hidden = false;
  offerCandidates([record.ad_id, ...similar.slice(0, 3).map((ad) => ad.ad_id)]);
}

const actions = {
  async upload(id) {
    if (!file.files.length) throw new Error("Choose a picture first.");
    const body = new FormData();
    body.set("image", file.files[0]);
    body.set("features", JSON.stringify(readFields(byId("ad-features"))));
    const exists = !((await attempt(adPath(id), 404)) instanceof Refusal);
    if (exists && !replace.checked) {
      byId("replace-row").hidden = false;
      throw new Error(`${id} already exists, and nothing was changed. Choose another ID, or tick Replace.`);
    }
    const record = await call("PUT", adPath(id), body);
    withdrawOffers();
    byId("delete").hidden = exists || adId.value.trim() !== id;
    await show(record);
    return `${id} is in the catalogue, and can be ranked now.`;
  },
  async find(id) {
    await show(await call("GET", adPath(id)));
    return `Showing ${id}.`;
  },
  async delete(id) {
    await call("DELETE", adPath(id));
    withdrawOffers();
    byId("record").hidden = true;
    return `${id} was deleted.`;
  },
};

onSubmit(form, status, (action) => actions[action || "upload"](adId.value.trim()));
adId.addEventListener("input", withdrawOffers);
file.addEventListener("change", pictureChosen);

// The whole page takes the drop: a near miss would open the picture instead, and lose the key.
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  file.files = event.dataTransfer.files;
  pictureChosen();
});
