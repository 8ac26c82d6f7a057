// The team lead's view: training, what to review, versions and cases. It follows the server while it is open.

import { bullets, complain, handler, make, part, say, table } from "./dom.js";
import { get, post } from "./server.js";
import { modelSection } from "./versions.js";

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 30_000;
// An open view keeps the server busy for at most one part in this many of the time.
const REST_FACTOR = 10;
const MOST_LISTED = 100;
const NOBODY = "(no name)";
const ENDINGS = { DONE: "finished", STOPPED: "was stopped", ERROR: "failed" };
let watching;

export function hideTeam() {
  watching?.abort();
}

export async function showTeam(mayChange) {
  const { signal } = (watching = new AbortController());
  const drawn = new Map();
  let [asked, outage] = [0, ""];

  // Drawing a part anew would close its menus and drop the reader's selection.
  function drawIfChanged(draw, data) {
    const text = JSON.stringify(data);
    if (drawn.get(draw) !== text) keepingPlace(() => draw(data));
    drawn.set(draw, text);
  }
  function showModels(models) {
    const section = (model) => modelSection(model, mayChange && changeButton(model, refresh));
    part("models").replaceChildren(...models.map(section));
  }
  async function refresh() {
    const turn = ++asked;
    const patient = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MILLISECONDS)]);
    try {
      const [runs, team] = await Promise.all(["training", "team"].map((path) => get(path, {}, patient)));
      // A promotion's refresh may have overtaken this one.
      if (turn !== asked) return;
      drawIfChanged(showRuns, runs);
      drawIfChanged(showUnsettled, team.to_settle);
      drawIfChanged(showModels, team.models);
      drawIfChanged(showCases, [team.states, team.cases]);
      if (outage) say((outage = ""));
    } catch (error) {
      if (signal.aborted) return;
      outage = `${error.message} What is shown may be out of date.`;
      if (part("fault").textContent !== outage) complain(new Error(outage));
    }
  }
  while (!signal.aborted) {
    const started = performance.now();
    if (!document.hidden) await refresh();
    const rest = outage ? 0 : Math.min(PATIENCE_MILLISECONDS, REST_FACTOR * (performance.now() - started));
    await new Promise((wake) => setTimeout(wake, Math.max(POLL_MILLISECONDS, rest)));
  }
}

// Keeps the keyboard's focus, and which details are open, across a drawing.
function keepingPlace(draw) {
  const focused = document.activeElement.id;
  const details = [...part("team").querySelectorAll("details")].map(({ id, open }) => [id, open]);
  draw();
  for (const [id, open] of details) part(id)?.toggleAttribute("open", open);
  part(focused)?.focus({ preventScroll: true });
}

function showRuns(runs) {
  function entry({ model, status, progress, line, notes }) {
    if (status === "QUEUED") return make("p", {}, `A ${model} run waits for its turn.`);
    const bar = make("progress", { value: progress, ariaLabel: `Training ${model}` });
    const words =
      status === "RUNNING"
        ? [bar, `${model}, ${Math.round(100 * progress)}%: ${line}`]
        : [make("strong", {}, `The last ${model} run ${ENDINGS[status]}. `), line];
    const className = status === "ERROR" ? "notice fault" : "";
    return make("div", { className }, make("p", {}, ...words), bullets(notes));
  }
  const idle = runs.some(({ status }) => status === "RUNNING") ? [] : [make("p", {}, "No training is running.")];
  part("runs").replaceChildren(...idle, ...runs.map(entry));
}

function showUnsettled(labels) {
  const rows = labels.map((one) => [one.case, one.tag, one.annotator, one.reason]);
  const list = table(`${rows.length} to settle, in Slicer's Reviewer`, ["Case", "Label", "Annotator", "Why"], rows);
  part("unsettled").replaceChildren(rows.length ? list : "No label waits for a reviewer.");
}

function changeButton({ name, served }, refresh) {
  return (text, action, version) => {
    const onclick = handler(async () => {
      if (!confirm(`Serve ${name} version ${version} to everyone${served ? `, in place of ${served}` : ""}?`)) return;
      button.disabled = true;
      try {
        await post(`models/${name}/${action}`, { version, served: served ?? "" });
        say(`You changed the ${name} model to ${version} at ${new Date().toLocaleTimeString()}.`);
      } finally {
        button.disabled = false;
        await refresh();
        part(`model-${name}`).focus();
      }
    });
    const button = make("button", { id: `${action}-${name}-${version}`, onclick }, text);
    return button;
  };
}

function showCases([states, cases]) {
  const byAnnotator = Map.groupBy(cases, (one) => one.annotator || NOBODY);
  const annotators = [...byAnnotator.keys()].sort();
  const counts = (some) => [...states.map((state) => some.filter((one) => one.state === state).length), some.length];
  const rows = [...annotators.map((name) => [name, ...counts(byAnnotator.get(name))]), ["All", ...counts(cases)]];
  part("counts").replaceChildren(table("By annotator and state", ["Annotator", ...states, "all"], rows));
  for (const [id, values] of [["state", states], ["annotator", annotators]]) {
    const option = (value) => new Option(value || "any", value, false, value === part(id).value);
    part(id).replaceChildren(...["", ...values].map(option));
  }
  part("filters").onsubmit = (event) => event.preventDefault();
  part("filters").oninput = () => {
    const [state, annotator, named] = ["state", "annotator", "named"].map((id) => part(id).value);
    const found = (annotator ? byAnnotator.get(annotator) : cases).filter(
      (one) => (!state || one.state === state) && one.case.toLowerCase().includes(named.toLowerCase()),
    );
    const listed = found.slice(0, MOST_LISTED).map((one) => [one.case, one.model, one.state, one.annotator]);
    const caption = `${listed.length} of ${found.length} shown`;
    part("filtered").replaceChildren(table(caption, ["Case", "Model", "State", "Annotator"], listed));
  };
  part("filters").oninput();
}
