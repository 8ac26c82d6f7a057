// The clinician's view: picking cases or bringing files, and showing what the address asks for.

import { address, amend, goTo } from "./address.js";
import { handler, part, say } from "./dom.js";
import { clearTicks, markLists, showList, startLists } from "./lists.js";
import { clearResult, showResult } from "./result.js";
import { post } from "./server.js";
import { chosenFiles, droppedFiles, upload } from "./upload.js";

const TYPING_MILLISECONDS = 150;
const CHOICES = ["sequences", "series"];
let setting, working, searching, typing;

// What was asked for last is what is shown, and nothing of the patient before stays on the screen meanwhile.
export function stopClinic() {
  working?.abort();
  working = new AbortController();
  clearResult();
  return working.signal;
}

async function openAddress(signal) {
  const asked = address();
  const [cases, isUpload] = [asked.getAll("case"), asked.has("upload")];
  markLists();
  for (const id of CHOICES) part(id).value = asked.get(id) ?? "";
  part("restate").hidden = !isUpload && cases.length !== 1;
  part("order").hidden = !isUpload;
  if (!isUpload && !cases.length) return;
  say(cases.length > 1 ? `Comparing ${cases.length} visits, which may take a minute…` : "Opening the case…");
  const answer = await post(cases.length > 1 ? "comparisons" : "results", asked, { signal }).catch((error) => {
    if (error.name !== "AbortError") part("restate").open = true;
    throw error;
  });
  say("");
  if (!answer.patients) return showResult(answer, setting, signal);
  showList("uploaded", answer.patients, Object.fromEntries(asked));
  say(`The files hold ${answer.total} cases. Pick one.`);
  part("uploaded").querySelector("button").focus();
}

async function search() {
  clearTimeout(typing);
  searching?.abort();
  searching = new AbortController();
  const body = new Blob([JSON.stringify({ search: part("search").value })], { type: "application/json" });
  const { total, patients } = await post("cases", {}, { body, signal: searching.signal });
  showList("cases", patients);
  const [listed, count] = [patients.flatMap(({ cases }) => cases).length, total === 1 ? "1 case" : `${total} cases`];
  part("found").textContent = total > listed ? `The first ${listed} of ${count}` : count;
  return total;
}

// The list of an upload's cases holds for one way of reading it.
function forgetUploaded() {
  part("uploaded").replaceChildren();
  clearTicks();
}

async function bring(pending) {
  const signal = stopClinic();
  if (location.hash) history.pushState(null, "", location.pathname);
  forgetUploaded();
  part("restate").hidden = true;
  say("Reading your files…");
  const id = await upload(await pending, signal, (share) => say(`Uploading: ${Math.round(100 * share)}%`));
  goTo({ upload: id, model: part("model").value });
}

function segmentAgain() {
  const choices = Object.fromEntries(CHOICES.map((id) => [id, part(id).value]));
  if (!address().has("upload")) return amend(choices);
  forgetUploaded();
  goTo({ upload: address().get("upload"), model: part("model").value, ...choices });
}

export function startClinic(given) {
  setting = given;
  // The sequences tell the built-in tasks apart, but a team's own task may share them.
  part("choose-model").hidden = !setting.has_own_tasks;
  part("model").append(...setting.models.map((name) => new Option(name)));
  part("search").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(handler(search), TYPING_MILLISECONDS);
  };
  part("find").onsubmit = handler(async () => {
    const total = await search();
    part("cases").querySelector("button")?.[total === 1 ? "click" : "focus"]();
  });
  part("restate").onsubmit = handler(segmentAgain);
  startLists();
  for (const id of ["files", "folder"]) {
    part(`choose-${id}`).onclick = () => part(id).click();
    part(id).onchange = handler(() => bring(chosenFiles(part(id))));
  }
  for (const type of ["dragover", "dragleave", "drop"]) {
    const listener = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      // The viewer would take a file that is dropped on it.
      event.stopPropagation();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop" && !part("clinic").hidden) handler(() => bring(droppedFiles(event.dataTransfer)))();
    };
    addEventListener(type, listener, { capture: true });
  }
}

export async function showClinic(signal) {
  // A new list would take the keyboard's place in the old one.
  const isListed = part("cases").children.length && address().size;
  await Promise.all([isListed || search(), openAddress(signal)]);
}
