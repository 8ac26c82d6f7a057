// A model's versions. Each Dice stands beside that of the version which was served then, on the same patients.

import { chart } from "./chart.js";
import { bullets, make, table } from "./dom.js";

// `change(text, action, version)` makes a button. Without it, the account may only look.
export function modelSection({ name, classes, served, previous, versions, effort }, change) {
  function serving({ id, earned }) {
    if (id === served) return make("strong", {}, "Served");
    const button = change ? Object.assign(change("Promote", "promote", id), { ariaLabel: `Promote ${id}` }) : "";
    return make("span", {}, button, earned ? make("small", { className: "better" }, "Earned promotion") : "");
  }
  const row = (one) => [
    make("span", {}, one.id, make("small", {}, one.created?.slice(0, 10) ?? "unreadable")),
    serving(one),
    one.labels ?? "",
    against(one.comparison),
    ...pairCells(one.comparison, classes),
  ];
  const newestFirst = versions.toReversed();
  const headings = ["Version", "Serving", "Labels", "Against", ...pairHeadings(classes)];
  const caption = "Gain in Dice over the version served at the time, on the same patients";
  return make(
    "section",
    {},
    make("h2", { id: `model-${name}`, tabIndex: -1 }, `The ${name} model`),
    make("div", { className: "wide" }, table(caption, headings, newestFirst.map(row))),
    change && previous ? make("p", {}, change(`Roll back to ${previous}`, "roll-back", previous)) : "",
    ...newestFirst.map((one, index) => evidence(name, one, classes, index === 0)),
    charts(classes, versions, effort),
  );
}

function against(comparison) {
  if (!comparison) return "–";
  const { rival, patients } = comparison;
  const better = patients.filter(({ mean }) => mean && gain(mean) > 0).length;
  return make("span", {}, rival, patients.length ? make("small", {}, `better on ${better} of ${patients.length}`) : "");
}

const gain = ([rival, own]) => Math.round(1000 * (own - rival)) / 1000;
const pairHeadings = (classes) => ["Mean", ...Object.values(classes)];
const pairCells = (paired, classes) =>
  [paired?.mean, ...Object.keys(classes).map((key) => paired?.dice[key])].map(pairCell);

function pairCell(pair) {
  if (!pair) return "–";
  const size = gain(pair);
  const [sign, className] = size > 0 ? ["+", "better"] : size < 0 ? ["-", "worse"] : ["", ""];
  const both = make("small", {}, pair.map((dice) => dice.toFixed(3)).join(" → "));
  return make("span", {}, make("span", { className }, sign + Math.abs(size).toFixed(3)), both);
}

// What a version's run noted and concluded, and its patients, the worst change first.
function evidence(model, { id, notes, scores, held_out: heldOut, comparison }, classes, open) {
  const parts = notes.length ? [bullets(notes)] : [];
  const alone = Object.keys(classes).filter((key) => scores[key] != null);
  if (comparison?.patients.length) {
    const change = ({ mean }) => (mean ? gain(mean) : 0);
    const rows = comparison.patients
      .toSorted((first, second) => change(first) - change(second))
      .map((one) => [one.case ?? "(not in these studies)", ...pairCells(one, classes)]);
    const headings = ["Patient", ...pairHeadings(classes)];
    parts.push(make("div", { className: "wide" }, table(`${comparison.rival} → ${id}, by patient`, headings, rows)));
  } else if (!comparison && alone.length) {
    const dice = alone.map((key) => `${classes[key]} ${scores[key].toFixed(3)}`).join(", ");
    parts.push(make("p", {}, `Compared with no other version. Its own Dice (held-out cases: ${heldOut}): ${dice}.`));
  }
  const summary = make("summary", { id: `about-${model}-${id}` }, `${id}: what was found when it was trained`);
  return parts.length ? make("details", { id: `evidence-${model}-${id}`, open }, summary, ...parts) : "";
}

function charts(classes, versions, effort) {
  const points = (key) =>
    versions
      .filter(({ scores }) => scores[key] != null)
      .map(({ id, labels, scores }) => [labels, scores[key], `${id}: ${scores[key].toFixed(3)}`])
      .sort(([first], [second]) => first - second);
  const learning = Object.fromEntries(Object.entries(classes).map(([key, title]) => [title, points(key)]));
  const changed = effort.map((share, index) => [index + 1, share, `${Math.round(100 * share)}%`]);
  return make(
    "div",
    { className: "columns" },
    chart("Learning curve: held-out Dice. Its patients change, so a dip may be no loss", "Labels trained on", learning),
    chart("Effort: how much of each draft was changed", "Labels, in order", { "Share changed": changed }),
  );
}
