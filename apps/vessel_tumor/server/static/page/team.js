// The team lead's view: training, versions, curves and cases.

import { chart } from "./chart.js";
import { handler, make, part, say, table } from "./dom.js";
import { get, post } from "./server.js";

const POLL_MILLISECONDS = 2000;
const MOST_LISTED = 100;
const NOBODY = "(no name)";
let watching;

export function hideTeam() {
  watching?.abort();
}

export async function showTeam(mayChange) {
  const { signal } = (watching = new AbortController());
  async function refresh() {
    const { states, cases, models } = await get("team", {}, signal);
    part("models").replaceChildren(...models.map((model) => modelSection(model, mayChange && refresh)));
    showCases(states, cases);
  }
  // Versions change when a run ends. A server that restarts is asked again.
  let ended;
  const poll = handler(async () => {
    const runs = await get("training", {}, signal);
    showRuns(runs);
    const now = JSON.stringify(runs.filter((run) => !run.running));
    if (now !== ended) await refresh();
    ended = now;
  });
  while (!signal.aborted) {
    await poll();
    await new Promise((wake) => setTimeout(wake, POLL_MILLISECONDS));
  }
}

function showRuns(runs) {
  function paragraph({ model, running, progress, line }) {
    if (!running) return make("p", {}, make("small", {}, `Last ${model} run: ${line}`));
    const bar = make("progress", { value: progress, ariaLabel: `Training ${model}` });
    return make("p", {}, bar, `${model}, ${Math.round(100 * progress)}%: ${line}`);
  }
  const idle = runs.some((run) => run.running) ? [] : [make("p", {}, "No training is running.")];
  part("runs").replaceChildren(...idle, ...runs.map(paragraph));
}

// Without `refresh`, the account may only look.
function modelSection({ name, classes, served, previous, versions, effort }, refresh) {
  function change(text, action, version) {
    const onclick = handler(async () => {
      if (!confirm(`Serve ${name} version ${version} to everyone${served ? `, in place of ${served}` : ""}?`)) return;
      button.disabled = true;
      try {
        await post(`models/${name}/${action}`, { version, served: served ?? "" });
        say(`The ${name} model now serves ${version}.`);
      } finally {
        await refresh();
        part(`model-${name}`).focus();
      }
    });
    const button = make("button", { onclick }, text);
    return button;
  }
  const row = (one) => [
    make("span", { title: one.notes.join(" ") }, one.id),
    one.created?.slice(0, 10) ?? "unreadable",
    one.labels ?? "",
    one.held_out ?? "",
    ...Object.keys(classes).map((key) => one.scores[key]?.toFixed(3) ?? "–"),
    one.id === served ? make("strong", {}, "Served") : refresh ? change(`Promote ${one.id}`, "promote", one.id) : "",
  ];
  const headings = ["Version", "Made", "Labels", "Held out", ...Object.values(classes), "Serving"];
  const points = (key) =>
    versions
      .filter(({ scores }) => scores[key] != null)
      .map(({ id, labels, scores }) => [labels, scores[key], `${id}: ${scores[key].toFixed(3)}`])
      .sort(([first], [second]) => first - second);
  const learning = Object.fromEntries(Object.entries(classes).map(([key, title]) => [title, points(key)]));
  const changed = effort.map((share, index) => [index + 1, share, `${Math.round(100 * share)}%`]);
  return make(
    "section",
    {},
    make("h2", { id: `model-${name}`, tabIndex: -1 }, `The ${name} model`),
    make("div", { className: "wide" }, table("Versions, with held-out Dice", headings, versions.map(row).reverse())),
    refresh && previous ? change(`Roll back to ${previous}`, "roll-back", previous) : "",
    make(
      "div",
      { className: "columns" },
      chart("Learning curve: held-out Dice", "Labels trained on", learning),
      chart("Effort: how much of each draft was changed", "Labels, in order", { "Share changed": changed }),
    ),
  );
}

function showCases(states, cases) {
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
