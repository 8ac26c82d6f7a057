// One result: its notices, measures and downloads, round the pictures.

import { handler, legendItem, make, part, table } from "./dom.js";
import { showPlanes } from "./planes.js";
import { ask } from "./server.js";

const SAVING_MILLISECONDS = 60000;

export function clearResult() {
  part("result").hidden = true;
  part("welcome").hidden = false;
}

export function showResult(result) {
  const series = Object.entries(result.series).map(
    ([name, one]) => `${result.shown[name]} is series ${one.SeriesNumber ?? ""} ${one.SeriesDescription ?? ""}`,
  );
  const notes = [...result.notes, ...(series.length ? [`The ${series.join("; ")}.`] : [])];
  const source = result.uploaded ? "Your files, segmented" : "Segmented";
  part("case").textContent = result.case;
  part("made").textContent = `${source} by the ${result.model} model, version ${result.model_version}`;
  part("notices").replaceChildren(
    ...result.notices.map(({ kind, text }) => make("p", { className: `notice ${kind}` }, text)),
  );
  part("legend").replaceChildren(...Object.entries(result.legend).map((entry) => legendItem(...entry)));
  part("tables").replaceChildren(...Object.entries(result.tables).map(([caption, rows]) => table(caption, [], rows)));
  part("downloads").replaceChildren(...result.downloads.map((one) => downloadItem(result, one)));
  part("notes").replaceChildren(...notes.map((note) => make("li", {}, note)));
  showPlanes(result);
  part("welcome").hidden = true;
  part("result").hidden = false;
  part("case").focus();
}

// Fetched first, so that a refusal is shown and not saved.
function downloadItem(result, { title, file, saved_as: savedAs, why_not: whyNot }) {
  if (whyNot) return make("li", { className: "absent" }, make("small", {}, `${title} is not available. ${whyNot}`));
  const onclick = handler(async () => {
    const href = URL.createObjectURL(await (await ask(`results/${result.id}/files/${file}`)).blob());
    make("a", { href, download: savedAs }).click();
    setTimeout(() => URL.revokeObjectURL(href), SAVING_MILLISECONDS);
  });
  return make("li", {}, make("button", { onclick }, title));
}
