// The panel's training section.

import { options, part } from "./panel.js";
import * as server from "./server.js";

const POLL_MILLISECONDS = 2000;
let timer;

function show(text, kind = "") {
  Object.assign(part("training"), { textContent: text, className: kind });
}

const showFault = (error) => show(error.message, "fault");

async function follow() {
  const job = await server.training();
  const running = ["SUBMITTED", "RUNNING"].includes(job?.status);
  // A run that someone asks for takes the place of one that the server started.
  part("train").disabled = running && !job.request.automatic;
  part("stop").disabled = !running;
  if (job) {
    const said = job.error ?? job.result?.message ?? job.details.at(-1) ?? "Starting";
    const run = job.request.automatic ? `${job.request.model}, started automatically` : job.request.model;
    const text = [`${run}: ${said}`, ...(job.result?.notes ?? [])].join(" ");
    show(text, { DONE: "done", ERROR: "fault" }[job.status]);
  }
  return running;
}

async function keepFollowing() {
  const again = await follow().catch((error) => {
    showFault(error);
    return true;
  });
  clearTimeout(timer);
  if (again) timer = setTimeout(keepFollowing, POLL_MILLISECONDS);
}

export function startTrainingSection(models) {
  part("model").append(...options(models));
  part("train").onclick = () => {
    show("Starting…");
    server.train(part("model").value, part("minutes").value).then(keepFollowing, showFault);
  };
  part("stop").onclick = () => server.stopTraining().then(keepFollowing, showFault);
  keepFollowing();
}
