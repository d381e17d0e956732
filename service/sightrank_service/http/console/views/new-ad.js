// Creates an ad. It never replaces one: that is done on the ad's own page.

import { adPath, call, getUnless } from "../api.js";
import { element, note, view } from "../elements.js";
import { FeatureFields } from "../features.js";
import { Mistake, field, onSubmit, readId, textInput } from "../forms.js";
import { address, go } from "../navigation.js";
import { pictureField } from "../pictures.js";

export function newAdView(session, parameters) {
  const explain = ({ status }) =>
    status === 403 ? "This ID belongs to someone else. Choose another." : "This ID has a character that is not allowed.";
  const id = textInput({ name: "ad_id", value: parameters.get("id") ?? "", explain });
  const [picture, features] = [pictureField("Picture"), new FeatureFields(session.featureTypes("ad"))];
  // Enter in a field presses a form's first button. That one only looks up, so no ad is made by accident.
  const lookUp = element("button.quiet", {}, "Check the ID");
  const create = element("button", {}, "Create the ad");

  picture.input.addEventListener("input", () => {
    id.value ||= picture.input.files[0]?.name.replace(/\.[^.]*$/, "") ?? "";
  });

  const form = element(
    "form.card.narrow",
    {},
    picture.node,
    element("div.adder", {}, field("Ad ID", id), lookUp),
    element("h2", {}, "Features"),
    features.node,
    features.adder(),
    element("div.actions", {}, create),
  );
  onSubmit(form, async (pressed) => {
    const adId = readId(id);
    if (await getUnless(404, adPath(adId))) {
      const link = element("a", { href: address("ad", { id: adId }) }, "open it");
      throw new Mistake(id, ["An ad has this ID already, and was left as it is. Choose another ID, or ", link, "."]);
    }
    if (pressed === lookUp) return "None of your ads has this ID. Nothing is saved until you choose Create the ad.";
    const body = new FormData();
    body.set("features", JSON.stringify(features.changes()));
    if (picture.read()) body.set("image", picture.read());
    await call("PUT", adPath(adId), body);
    if (form.isConnected) go(address("ad", { id: adId }), "The ad was created, and can be ranked now.");
  });
  return view("New ad", [], note("This makes a real ad, which your ad servers can rank at once."), form);
}
