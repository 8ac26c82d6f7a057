// The clinician's view: picking a case or bringing files.

import { handler, make, part, say } from "./dom.js";
import { clearResult, showResult } from "./result.js";
import { get, post } from "./server.js";
import { chosenFiles, droppedFiles, upload } from "./upload.js";

const TYPING_MILLISECONDS = 150;
let working, searching, typing, uploadId;

// What was asked for last is what is shown, and nothing of the patient before stays on the screen meanwhile.
function begin(text, keepAddress = false) {
  working?.abort();
  working = new AbortController();
  clearResult();
  if (location.hash.startsWith("#result=") && !keepAddress) history.replaceState(null, "", location.pathname);
  say(text);
  return working.signal;
}

async function segment(query, signal = begin("")) {
  say(`Segmenting ${query.case ?? "your files"}…`);
  const answer = await post("results", query, { signal });
  if (answer.cases) {
    list("uploaded", answer.cases, query);
    say(`The files hold ${answer.cases.length} cases. Pick one.`);
    part("uploaded").querySelector("button").focus();
    return;
  }
  say("");
  history.replaceState(null, "", `#result=${answer.id}`);
  showResult(answer);
}

// The list is one stop for Tab. The arrow keys move within it.
function list(id, cases, query) {
  const item = (one, index) => {
    const details = make("small", {}, [one.sequences, one.folder].filter(Boolean).join(" · "));
    const onclick = handler(() => {
      for (const other of document.querySelectorAll(".cases button")) other.ariaCurrent = other === button;
      return segment({ ...query, case: one.id });
    });
    const button = make("button", { onclick, tabIndex: index ? -1 : 0 }, one.id, details);
    return make("li", {}, button);
  };
  part(id).replaceChildren(...cases.map(item));
}

function stepThrough(event) {
  const item = event.target.closest("li");
  const next = { ArrowDown: item?.nextElementSibling, ArrowUp: item?.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  [event.target.tabIndex, next.firstChild.tabIndex] = [-1, 0];
  next.firstChild.focus();
}

async function search() {
  clearTimeout(typing);
  searching?.abort();
  searching = new AbortController();
  const { total, cases } = await get("cases", { search: part("search").value }, searching.signal);
  list("cases", cases, {});
  const count = total === 1 ? "1 case" : `${total} cases`;
  part("found").textContent = total > cases.length ? `The first ${cases.length} of ${count}` : count;
  return total;
}

async function bring(pending) {
  const signal = begin("Reading your files…");
  part("restate").hidden = true;
  part("restate").reset();
  part("uploaded").replaceChildren();
  for (const button of part("cases").querySelectorAll("button")) button.ariaCurrent = null;
  uploadId = await upload(await pending, signal, (share) => say(`Uploading: ${Math.round(100 * share)}%`));
  part("restate").hidden = false;
  await segment({ upload: uploadId, model: part("model").value }, signal);
}

function segmentAgain() {
  part("uploaded").replaceChildren();
  const [model, sequences, series] = ["model", "sequences", "series"].map((id) => part(id).value);
  return segment({ upload: uploadId, model, sequences, series });
}

export function startClinic(models) {
  part("choose-model").hidden = !models.length;
  part("model").append(...models.map((name) => new Option(name)));
  part("search").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(handler(search), TYPING_MILLISECONDS);
  };
  part("find").onsubmit = handler(async () => {
    const total = await search();
    part("cases").querySelector("button")?.[total === 1 ? "click" : "focus"]();
  });
  part("cases").onkeydown = part("uploaded").onkeydown = stepThrough;
  part("restate").onsubmit = handler(segmentAgain);
  for (const id of ["files", "folder"]) {
    part(`choose-${id}`).onclick = () => part(id).click();
    part(id).onchange = handler(() => bring(chosenFiles(part(id))));
  }
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop" && !part("clinic").hidden) handler(() => bring(droppedFiles(event.dataTransfer)))();
    });
  }
  addEventListener("hashchange", () => working?.abort());
}

export async function showCases(resultId) {
  const signal = begin("", true);
  const reopened = resultId && get(`results/${resultId}`, {}, signal).then(showResult);
  await Promise.all([search(), reopened]);
}
