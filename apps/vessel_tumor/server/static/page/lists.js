// The lists of cases, by patient, and the visits that are ticked in them.

import { address, goTo } from "./address.js";
import { make, part } from "./dom.js";

// Each has the case's `key`, its `name`, and the `source` of its list: nothing, or an upload and how to read it.
let ticked = [];

// An upload's keys are numbers, which another way of reading it may give to other patients.
const listOf = ({ upload, model, sequences, series }) => (upload ? [upload, model, sequences, series].join("\n") : "");
const isSame = (one, key, source) => one.key === key && listOf(one.source) === listOf(source);

function tick(entry, isTicked) {
  const others = ticked.filter((one) => listOf(one.source) === listOf(entry.source) && one.key !== entry.key);
  ticked = isTicked ? [...others, entry] : others;
  markLists();
}

export function clearTicks() {
  ticked = [];
  markLists();
}

// The marks follow from the address alone, so no case is marked while another is shown.
export function markLists() {
  const [shown, source] = [address().getAll("case"), Object.fromEntries(address())];
  for (const row of document.querySelectorAll(".cases .case")) {
    row.querySelector("button").ariaCurrent = shown.some((key) => isSame(row.entry, key, source));
    const box = row.querySelector("input");
    if (box) box.checked = ticked.some((one) => isSame(row.entry, one.key, one.source));
  }
  part("ticks").hidden = !ticked.length;
  part("ticked").replaceChildren(...ticked.map(({ name }) => make("li", {}, name)));
  part("compare").disabled = ticked.length < 2;
}

export function showList(id, patients, source = {}) {
  function row(person, { key, title, details, comparable }) {
    const entry = { key, source, name: [person, title].filter(Boolean).join(" · ") };
    const open = make("button", { onclick: () => goTo({ ...source, case: key }) }, title, make("small", {}, details));
    const onchange = (event) => tick(entry, event.target.checked);
    const label = `Compare ${entry.name}`;
    const box = make("input", { type: "checkbox", ariaLabel: label, title: label, onchange });
    return make("li", { className: "case", entry }, open, ...(comparable ? [box] : []));
  }
  const patient = ({ person, cases }) =>
    make(
      "li",
      { className: person || cases.length > 1 ? "patient" : "" },
      ...(person ? [make("h3", {}, person)] : []),
      make("ul", {}, ...cases.map((one) => row(person, one))),
    );
  part(id).replaceChildren(...patients.map(patient));
  makeTabStop(part(id), part(id).querySelector(".case"));
  markLists();
}

// Tab stops at one row of a list. The arrow keys move within it.
function makeTabStop(list, row) {
  for (const control of list.querySelectorAll("button, input")) control.tabIndex = row.contains(control) ? 0 : -1;
}

function stepThrough(event) {
  const rows = [...event.currentTarget.querySelectorAll(".case")];
  const next = rows[rows.indexOf(event.target.closest(".case")) + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  makeTabStop(event.currentTarget, next);
  (next.querySelector(event.target.tagName) ?? next.firstChild).focus();
}

export function startLists() {
  part("cases").onkeydown = part("uploaded").onkeydown = stepThrough;
  part("compare").onclick = () => goTo({ ...ticked[0].source, case: ticked.map(({ key }) => key) });
  part("untick").onclick = clearTicks;
}
