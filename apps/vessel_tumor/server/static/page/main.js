// Which view is open.

import { address } from "./address.js";
import { showClinic, startClinic, stopClinic } from "./clinic.js";
import { handler, part, say } from "./dom.js";
import { get } from "./server.js";
import { hideTeam, showTeam } from "./team.js";

async function start() {
  const setting = await get("setting");
  const { name, role } = setting;
  const [labels, leads] = [role !== "clinician", ["reviewer", "admin"].includes(role)];
  Object.assign(part("to-account"), { hidden: !name, textContent: `Account: ${name}` });
  part("to-team").hidden = !leads;
  part("to-ohif").hidden = !labels;
  startClinic({ ...setting, labels });

  async function route() {
    const [team, signal] = [leads && address().has("team"), stopClinic()];
    say("");
    for (const [view, link, open] of [["team", "to-team", team], ["clinic", "to-cases", !team]]) {
      part(view).hidden = !open;
      part(link).ariaCurrent = open ? "page" : null;
    }
    hideTeam();
    await (team ? showTeam(role === "admin") : showClinic(signal));
  }
  addEventListener("hashchange", handler(route));
  await route();
}

handler(start)();
