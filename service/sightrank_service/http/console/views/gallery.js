// The caller's ads, a page at a time.

import { call } from "../api.js";
import { badge, element, note, view } from "../elements.js";
import { counted, rate } from "../formats.js";
import { onSubmit, textInput } from "../forms.js";
import { address, go } from "../navigation.js";
import { tile } from "../pictures.js";

const PAGE_SIZE = 24;
const STATUSES = { "": "All", active: "Active", paused: "Paused" };

export async function galleryView(session, parameters) {
  const filters = { status: parameters.get("status") ?? "", advertiser: parameters.get("advertiser") ?? "" };
  // The API pages only forwards, so the address keeps where each earlier page began.
  const starts = parameters.getAll("after");
  const query = Object.entries({ ...filters, limit: PAGE_SIZE, after: starts.at(-1) }).filter(([, value]) => value);
  const { ads, next } = await call("GET", `ads?${new URLSearchParams(query)}`);

  const pageLink = (text, trail) => {
    const href = address("ads", [...Object.entries(filters), ...trail.map((start) => ["after", start])]);
    return element("a.button.quiet", { href }, text);
  };
  const pages = element(
    "nav.pages",
    { ariaLabel: "Pages of ads", hidden: !starts.length && next === null },
    starts.length > 0 && pageLink("Previous", starts.slice(0, -1)),
    element("span.faint", {}, `Page ${starts.length + 1}`),
    next !== null && pageLink("Next", [...starts, next]),
  );
  const isNarrowed = filters.status || filters.advertiser || starts.length;
  return view(
    "Ads",
    [element("a.button", { href: address("new-ad") }, "New ad")],
    element("div.filters", {}, statusFilter(filters), advertiserFilter(filters)),
    ads.length
      ? element("ul.gallery", {}, ads.map(adTile))
      : note(isNarrowed ? "No ads match." : "There are no ads yet. Choose New ad to add the first."),
    pages,
  );
}

function adTile({ ad_id, image_sha256, status, advertiser, impressions, clicks }) {
  return tile(
    ad_id,
    image_sha256 !== null,
    advertiser !== null && element("small", {}, advertiser),
    element("small", {}, impressions ? counted(impressions, "impression") : "No impressions yet"),
    impressions > 0 && element("small", {}, `${rate(clicks / impressions)} CTR`),
    status === "paused" && badge("Paused", "warning"),
  );
}

function statusFilter(filters) {
  const link = ([status, text]) =>
    element("a", { href: address("ads", { ...filters, status }), ariaCurrent: String(status === filters.status) }, text);
  return element("nav.choices", { ariaLabel: "Status" }, Object.entries(STATUSES).map(link));
}

function advertiserFilter(filters) {
  const input = textInput({ value: filters.advertiser, ariaLabel: "Advertiser", placeholder: "Any advertiser" });
  const form = element("form.inline", {}, element("div.field", {}, input), element("button.quiet", {}, "Filter"));
  return onSubmit(form, () => go(address("ads", { ...filters, advertiser: input.value.trim() })));
}
