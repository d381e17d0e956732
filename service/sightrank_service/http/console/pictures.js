// Ads' pictures, and the field that chooses a new one.

import { adPath, call } from "./api.js";
import { element, fill } from "./elements.js";
import { Mistake, field } from "./forms.js";
import { address } from "./navigation.js";

const MAX_BYTES = 32 << 20;
const FAULTS = {
  413: "This picture is too large. It may have 32 MB, and at most 120 megapixels.",
  415: "This file is not a picture. Choose a JPEG, PNG, GIF, WebP, AVIF, HEIF, TIFF or BMP.",
};

async function draw(frame, loading, alt, failure) {
  try {
    const image = element("img", { alt, src: URL.createObjectURL(await loading) });
    await image.decode().finally(() => URL.revokeObjectURL(image.src));
    fill(frame, image);
  } catch {
    fill(frame, failure);
  }
}

/** A frame that fills with an ad's picture. It is fetched by script, since an `img` cannot send the key. */
export function picture(adId, hasPicture = true, alt = "") {
  const frame = element("span.frame", {}, !hasPicture && "No picture");
  if (hasPicture) draw(frame, call("GET", `${adPath(adId)}/thumbnail`), alt, "No picture");
  return frame;
}

/** A tile in a gallery, which leads to the ad's page. */
export function tile(adId, hasPicture, ...lines) {
  const link = element("a", { href: address("ad", { id: adId }) }, picture(adId, hasPicture), element("strong", {}, adId));
  return element("li.tile", {}, link, ...lines);
}

/** A file input with a preview. Its `read` gives the file, or null if none is chosen. */
export function pictureField(label) {
  const explain = ({ status }) => FAULTS[status] ?? "This picture is damaged or cut short. Save it again, or choose another.";
  const input = element("input", { type: "file", name: "image", accept: "image/*,.heic,.heif", explain });
  const [node, preview] = [field(label, input), element("div.preview")];
  node.classList.add("drop");
  input.after(preview);
  input.addEventListener("input", () => {
    const [file] = input.files;
    const frame = element("span.frame");
    fill(preview, file ? [frame, element("small", {}, "Not saved yet")] : []);
    if (file) draw(frame, file, "The chosen picture", "No preview");
  });
  const read = () => {
    if (input.files[0]?.size > MAX_BYTES) throw new Mistake(input, FAULTS[413]);
    return input.files[0] ?? null;
  };
  return { node, input, read };
}

/** Lets the whole page take a dropped file. A near miss would otherwise open the file, and lose the key. */
export function takeDrops() {
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    const input = document.querySelector("input[type=file]");
    if (!input) return;
    input.files = event.dataTransfer.files;
    input.dispatchEvent(new Event("input", { bubbles: true }));
  });
}
