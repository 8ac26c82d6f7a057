// The panel's section on cases: who is labelling, which case comes next and why, and whose it is.

import { attempt, options, part, say, showFacts } from "./panel.js";
import * as server from "./server.js";

const NAME = "vt-name";
const PICK = "vt-pick";
// The id of the open case, and the id that it is reserved under if it is this person's.
let open = null;
let reservedAs = null;

export async function showProgress() {
  const info = await server.info();
  const { completed, partly_labelled: partly, total } = info.datastore;
  part("progress").textContent = `${completed - partly} of ${total} labelled${partly ? `, ${partly} partly` : ""}`;
  return info;
}

/** Says why the open case was picked, and warns if someone else holds it. `image` is null once it is closed. */
export async function showStanding(image) {
  const { case: id = null, held } = image ? await server.reservation(image) : {};
  open = id;
  part("open").textContent = id ? `of ${id}` : "";
  const kept = JSON.parse(sessionStorage.getItem(PICK));
  const pick = id && kept?.id === id ? kept : null;
  // A reservation without a name is known by its time.
  const isOwn = held && (held.annotator === server.client.id || held.until === pick?.reserved_until);
  reservedAs = isOwn ? held.annotator : null;
  part("reason").textContent = pick?.reason ? `Why this case: ${pick.reason}` : "";
  part("reserved").textContent = held && !isOwn ? warningOf(held) : "";
}

function warningOf({ annotator, until }) {
  const time = new Date(until).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
  return `This case is reserved for ${annotator || "an unnamed annotator"} until ${time}.`;
}

async function nextCase(work, skipping) {
  const stillAgreed = work.askToDiscard();
  if (!stillAgreed) return say("Your changes are kept.");
  say("Choosing a case…");
  if (skipping && open) await server.skip(open, reservedAs ?? server.client.id);
  // A case that OHIF cannot open must be skippable too, or its holder would be handed it for ever.
  const sample = await server.nextCase(part("strategy").value, part("wanted").value, skipping && !open);
  if (!sample.id) {
    showFacts(Object.entries(sample.skipped ?? {}).map(([id, reason]) => `Skipped ${id}: ${reason}`));
    return say(sample.reason);
  }
  const { reason, reserved_until } = sample;
  const { case: id } = await server.reservation(sample.id);
  const stays = id === open;
  sessionStorage.setItem(PICK, JSON.stringify({ id, reason: stays ? "" : reason, reserved_until }));
  if (stays) {
    await showStanding(open);
    return say(skipping ? "No other case is free." : "This case is still yours. Finish it, or press Skip.");
  }
  if (!stillAgreed()) return say("Your changes are kept.");
  await work.abandon();
  // A new page frees the last study's memory.
  location.assign(`/ohif/?${new URLSearchParams({ case: sample.id })}`);
  await new Promise(() => {});
}

/** Keeps a drop-down's choice from one case to the next. */
function remember(select) {
  const kept = sessionStorage.getItem(select.id);
  if (kept) select.value = kept;
  select.onchange = () => sessionStorage.setItem(select.id, select.value);
}

async function startNameField() {
  const field = part("name");
  const adopt = () => (server.client.id = field.value.trim().split(/\s+/).join(" ") || server.ANONYMOUS);
  // The field is read-only until this answer, which would replace whatever was typed.
  const { name } = await server.me();
  Object.assign(field, { value: name || (localStorage.getItem(NAME) ?? ""), readOnly: Boolean(name) });
  adopt();
  field.onchange = () => {
    localStorage.setItem(NAME, field.value);
    adopt();
    showStanding(open).catch((error) => say(error.message, "fault"));
  };
}

/** `work` has the open study's `askToDiscard`, and `abandon` to let the page go. */
export async function startCasesSection(models, work) {
  await startNameField();
  part("next").onclick = () => attempt(() => nextCase(work, false));
  part("skip").onclick = () => attempt(() => nextCase(work, true));
  part("wanted").append(...options(models));
  part("strategy").append(...options(Object.keys((await showProgress()).strategies)));
  [part("wanted"), part("strategy")].forEach(remember);
}
