// Correcting a label by clicks, each of which the server carries out on the mask as it is on the screen.

import { part, say } from "./panel.js";
import * as server from "./server.js";

/** As [place, from, to], in the values of `sent`: the person may have renamed or renumbered its segments. */
function changesBetween(sent, answer) {
  const values = new Map(Object.entries(sent.names).map(([value, name]) => [name, Number(value)])).set(undefined, 0);
  const changes = [];
  for (let at = 0; at < sent.voxels.length; at++) {
    const [from, given] = [sent.voxels[at], answer.voxels[at]];
    if (!from && !given) continue;
    const name = answer.names[given];
    if (name === sent.names[from]) continue;
    if (!values.has(name)) throw new Error(`The label has no segment named ${name}.`);
    changes.push([at, from, values.get(name)]);
  }
  return changes;
}

export class Clicks {
  #canvas;
  #checklist;
  #history;

  constructor(canvas, checklist, history) {
    this.#canvas = canvas;
    this.#checklist = checklist;
    this.#history = history;
  }

  /** With no `segment`, it removes. */
  async make(task, voxel, segment) {
    const sent = this.#canvas.read();
    if (!sent) throw new Error("There is no label. Press New draft or Start empty.");
    say(segment ? `Adding to ${segment}…` : "Removing…");
    const answer = await server.click(task, this.#canvas, sent, voxel, segment);
    // What was painted meanwhile is a step of its own.
    this.#history.note();
    const changes = this.#carryOut(changesBetween(sent, answer), voxel[2]);
    if (!changes.length) return say("The click changed nothing.");
    this.#history.note(voxel[2]);
    say(`${segment ? "Added" : "Removed"} ${changes.length} voxel${changes.length === 1 ? "" : "s"}.`);
  }

  /** A click reaches into slices that are not on show, and those that a person has checked must stay as checked. */
  #carryOut(changes, ownSlice) {
    const spared = this.#checklist.checked.filter((slice) => slice !== ownSlice);
    return this.#canvas.change(changes, new Set(spared));
  }
}

/**
 * Makes Add and Remove two of OHIF's tools, so that they take turns with the brush. Returns what undoes it.
 * `clicked` is given the point, the viewport's id, and whether to add.
 */
export function addClickTools({ servicesManager, commandsManager }, clicked) {
  const { toolGroupService } = servicesManager.services;
  const buttons = { ClickToAdd: part("add"), ClickToRemove: part("remove") };
  for (const [toolName, button] of Object.entries(buttons)) {
    cornerstoneTools.addTool(
      class extends cornerstoneTools.BaseTool {
        static toolName = toolName;

        constructor(properties) {
          super(properties, { supportedInteractionTypes: ["Mouse"] });
        }

        preMouseDownCallback({ detail }) {
          clicked([...detail.currentPoints.world], detail.viewportId, button === part("add"));
          return true;
        }
      },
    );
    for (const id of toolGroupService.getToolGroupIds()) toolGroupService.getToolGroup(id).addTool(toolName);
    button.onclick = () =>
      commandsManager.runCommand("setToolActiveToolbar", {
        toolName: button.ariaPressed === "true" ? "WindowLevel" : toolName,
      });
  }
  const markActive = () => {
    const active = toolGroupService.getToolGroup("default")?.getActivePrimaryMouseButtonTool();
    for (const [toolName, button] of Object.entries(buttons)) button.ariaPressed = String(toolName === active);
  };
  markActive();
  // OHIF's own event falls silent once a mode has been left.
  const { TOOL_ACTIVATED } = cornerstoneTools.Enums.Events;
  cornerstone.eventTarget.addEventListener(TOOL_ACTIVATED, markActive);
  return () => cornerstone.eventTarget.removeEventListener(TOOL_ACTIVATED, markActive);
}
