// Which view is open. The address says so, and a reload or a new login comes back to it.

import { showCases, startClinic } from "./clinic.js";
import { handler, part, say } from "./dom.js";
import { get } from "./server.js";
import { hideTeam, showTeam } from "./team.js";

async function start() {
  const { name, role, archive, models, has_own_tasks: hasOwnTasks } = await get("setting");
  const leads = ["reviewer", "admin"].includes(role);
  Object.assign(part("to-account"), { hidden: !name, textContent: `Account: ${name}` });
  part("to-team").hidden = !leads;
  part("to-ohif").hidden = !archive;
  // The sequences tell the built-in tasks apart, but a team's own task may share them.
  startClinic(hasOwnTasks ? models : []);

  async function route() {
    const team = leads && location.hash === "#team";
    say("");
    for (const [view, link, open] of [["team", "to-team", team], ["clinic", "to-cases", !team]]) {
      part(view).hidden = !open;
      part(link).ariaCurrent = open ? "page" : null;
    }
    hideTeam();
    await (team ? showTeam(role === "admin") : showCases(location.hash.match(/^#result=([\da-f-]+)$/)?.[1]));
  }
  addEventListener("hashchange", handler(route));
  await route();
}

handler(start)();
