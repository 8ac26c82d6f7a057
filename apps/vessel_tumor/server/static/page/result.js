// One result or comparison: whose it is, its notices, measures and downloads, round the pictures.

import { address, amend } from "./address.js";
import { showChanges } from "./changes.js";
import { bullets, handler, legendItem, make, part, say, table } from "./dom.js";
import { showPlanes } from "./planes.js";
import { ask, post } from "./server.js";
import { showSurfaces } from "./surfaces.js";

const SAVING_MILLISECONDS = 60000;

const notice = (text, kind = "") => make("p", { className: `notice ${kind}` }, text);
const button = (title, work) => make("button", { onclick: handler(work) }, title);

export function clearResult() {
  part("result").hidden = true;
  part("welcome").hidden = false;
}

export async function showResult(result, setting, signal) {
  const isComparison = "visits" in result;
  part("case").textContent = result.title;
  part("actions").replaceChildren(...actions(result, setting, isComparison));
  part("legend").replaceChildren(...Object.entries(result.legend).map((entry) => legendItem(...entry)));
  part("downloads").replaceChildren(...result.downloads.map((one) => downloadItem(result, one)));
  const { made, notices, notes, tables } = isComparison ? showChanges(result) : describe(result);
  if (result.has_label && !result.shows_label) notices.unshift("A person's label exists, and this is not it.");
  part("made").textContent = made;
  part("notices").replaceChildren(...notices.map((one) => notice(one.text ?? one, one.kind)));
  part("notes").replaceChildren(...notes.map((note) => make("li", {}, note)));
  part("tables").replaceChildren(...tables);
  part("viewer").hidden = part("solid").hidden = isComparison;
  part("changes").hidden = part("plots").hidden = !isComparison;
  part("welcome").hidden = true;
  part("result").hidden = false;
  part("case").focus();
  if (result.distance) part("tables").lastChild.scrollIntoView({ block: "nearest" });
  if (!isComparison) await Promise.all([showPlanes(result, signal), showSurfaces(result, signal)]);
}

function describe(result) {
  const series = Object.entries(result.series).map(
    ([name, one]) => `${result.shown[name] ?? name} is series ${one.SeriesNumber ?? ""} ${one.SeriesDescription ?? ""}`,
  );
  // What limits a distance stands beside it.
  const limits = result.distance?.notes ?? [];
  const notes = result.remarks.filter((remark) => !limits.includes(remark));
  if (series.length) notes.push(`The ${series.join("; ")}.`);
  if (result.title !== result.case) notes.push(`Case ${result.case}`);
  const tables = Object.entries(result.tables).map(([caption, rows]) => table(caption, [], rows));
  return {
    made: `${result.uploaded ? "Your files: the" : "The"} ${result.origin}`,
    notices: [...result.notices, ...(result.no_vessels ? [result.no_vessels] : [])],
    notes,
    tables: limits.length ? [...tables, bullets(limits)] : tables,
  };
}

function* actions(result, setting, isComparison) {
  if (result.shows_label) {
    yield button("Show the model's mask", () => amend({ use: "model" }));
  } else if (result.has_label && (address().has("use") || address().has("series"))) {
    yield button("Show the person's label", () => amend({ use: "", series: "" }));
  }
  if (isComparison) return;
  if (address().has("vessels")) yield button("Hide the vessels", () => amend({ vessels: "" }));
  else if (result.has_angiogram) yield button("Show with the vessels", () => amend({ vessels: "true" }));
  if (result.uploaded) return;
  const hasSeg = result.downloads.some(({ file, why_not: whyNot }) => file.endsWith(".dcm") && !whyNot);
  if (setting.archive && hasSeg && result.model_version) yield button("Send to the archive", () => send(result));
  if (setting.labels) {
    yield make("a", { href: `../ohif/?case=${encodeURIComponent(result.case)}` }, "Label this case");
  }
}

async function send(result) {
  if (!confirm(`Store the model's mask in the archive, where others will see it?\n\n${result.title}`)) return;
  say("Sending…");
  const { already_there: wasThere } = await post(`results/${result.id}/send`);
  say(`${wasThere ? "The archive already holds" : "The archive now holds"} the mask of ${result.title}.`);
}

// Fetched first, so that a refusal is shown and not saved.
function downloadItem(result, { title, file, saved_as: savedAs, why_not: whyNot }) {
  if (whyNot) return make("li", { className: "absent" }, make("small", {}, `${title} is not available. ${whyNot}`));
  const save = async () => {
    const href = URL.createObjectURL(await (await ask(`results/${result.id}/files/${file}`)).blob());
    make("a", { href, download: savedAs }).click();
    setTimeout(() => URL.revokeObjectURL(href), SAVING_MILLISECONDS);
  };
  return make("li", {}, button(title, save));
}
