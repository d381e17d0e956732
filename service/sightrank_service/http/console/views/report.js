// A model's training report. It is fetched by script, since a link cannot send the key.

import { getUnless } from "../api.js";
import { button, element, note, view } from "../elements.js";

export async function reportView(session, parameters) {
  const model = parameters.get("model") ?? "live";
  const report = await getUnless(404, `models/${encodeURIComponent(model)}/report`);
  if (!report) return view("No such report", [], note(`There is no model ${model}. It may have been pruned.`));
  const html = await report.text();
  // The report has inline styles, which the console's policy forbids. The frame's allows those, and no scripts.
  const frame = element("iframe.report", { src: "console/report-frame", title: `Training report of ${model}` });
  frame.sandbox = "allow-same-origin";
  frame.addEventListener("load", () => {
    const root = frame.contentDocument.documentElement;
    root.innerHTML = html;
    new ResizeObserver(() => (frame.style.height = `${root.offsetHeight}px`)).observe(root);
  });
  const download = () => {
    const link = element("a", { href: URL.createObjectURL(report), download: `${model}.html` });
    link.click();
    URL.revokeObjectURL(link.href);
  };
  return view(model, [button("Download", download)], frame);
}
