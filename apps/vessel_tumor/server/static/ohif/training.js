// The panel's training section.

import { options, part } from "./panel.js";
import * as server from "./server.js";

const POLL_MILLISECONDS = 2000;
// A colleague, or the server itself, may start a run at any time.
const IDLE_MILLISECONDS = 10000;
const KINDS = { DONE: "done", ERROR: "fault" };
let timer;

function show(text, kind = "") {
  Object.assign(part("training"), { textContent: text, className: kind });
}

const showFault = (error) => show(error.message, "fault");

/** It is given time to be read, before the next look at the runs replaces it. */
function showRefusal(error) {
  showFault(error);
  clearTimeout(timer);
  timer = setTimeout(keepFollowing, 3 * IDLE_MILLISECONDS);
}

async function follow() {
  const [job, { train_stats: stats }] = await Promise.all([server.training(), server.info()]);
  const running = ["SUBMITTED", "RUNNING"].includes(job?.status);
  // The latest run leads. It may be no job of this server: one from the command line, or from before a restart.
  const [model, run] = Object.entries(stats)[0] ?? [];
  const isLive = run?.status === "RUNNING";
  const share = isLive ? `, ${Math.floor(100 * run.progress)}%` : "";
  // A run that someone asks for takes the place of one that the server started.
  part("train").disabled = running && !job.request.automatic;
  part("stop").disabled = !running;
  if (running) {
    const title = job.request.automatic ? `${job.request.model}, started automatically` : job.request.model;
    show(`${title}${model === job.request.model ? share : ""}: ${job.details.at(-1) ?? "Starting"}`);
  } else {
    show(run?.status ? [`${model}${share}: ${run.message}`, ...run.notes].join(" ") : "", KINDS[run?.status]);
  }
  return running || isLive;
}

async function keepFollowing() {
  const again = await follow().catch((error) => {
    showFault(error);
    return true;
  });
  clearTimeout(timer);
  timer = setTimeout(keepFollowing, again ? POLL_MILLISECONDS : IDLE_MILLISECONDS);
}

export function startTrainingSection(models) {
  part("model").append(...options(models));
  part("train").onclick = () => {
    show("Starting…");
    server.train(part("model").value, part("minutes").value).then(keepFollowing, showRefusal);
  };
  part("stop").onclick = () => server.stopTraining().then(keepFollowing, showRefusal);
  keepFollowing();
}
