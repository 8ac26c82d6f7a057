// One undo and redo history for every edit of a label. An edit is found by comparing, so no tool has to report it.

import { say } from "./panel.js";

const MOST_STEPS = 200;
// At 6 bytes each. The newest step is kept whatever its size.
const MOST_VOXELS = 20_000_000;

/** Where two masks differ, with what each holds there and its segments. Null if they are the same. */
function stepBetween(before, after) {
  const [these, those, found] = [before.voxels, after.voxels, []];
  for (let at = 0; at < these.length; at++) if (these[at] !== those[at]) found.push(at);
  if (!found.length && JSON.stringify(before.names) === JSON.stringify(after.names)) return null;
  const sideOf = ({ voxels, names }) => ({ values: Uint8Array.from(found, (at) => voxels[at]), names });
  return { places: Uint32Array.from(found), before: sideOf(before), after: sideOf(after) };
}

export class History {
  #canvas;
  #checklist;
  #done = [];
  #undone = [];
  // The label after the newest step.
  #last = null;

  constructor(canvas, checklist) {
    this.#canvas = canvas;
    this.#checklist = checklist;
  }

  get canUndo() {
    return this.#done.length > 0;
  }

  get canRedo() {
    return this.#undone.length > 0;
  }

  /** For a mask that has just been put on the screen. */
  restart() {
    [this.#done, this.#undone, this.#last] = [[], [], this.#canvas.read()];
  }

  /** Makes one step of whatever has changed since the last. `slice` is where it was made, if that is known. */
  note(slice = null) {
    const now = this.#last && this.#canvas.read();
    const step = now && stepBetween(this.#last, now);
    if (!step) return;
    [this.#last, this.#undone] = [now, []];
    this.#done.push({ ...step, slice, ticked: this.#checklist.ticked });
    const voxels = () => this.#done.reduce((sum, { places }) => sum + places.length, 0);
    while (this.#done.length > MOST_STEPS || (this.#done.length > 1 && voxels() > MOST_VOXELS)) this.#done.shift();
  }

  undo() {
    this.note();
    if (!this.canUndo) return say("There is nothing to undo.");
    this.#undone.push(this.#restore(this.#done.pop(), "before", "Undone."));
  }

  redo() {
    this.note();
    if (!this.canRedo) return say("There is nothing to redo.");
    this.#done.push(this.#restore(this.#undone.pop(), "after", "Redone."));
  }

  /** Puts one side of a step on the screen, all of it. Returns the step with the ticks that stand for that side. */
  #restore(step, side, outcome) {
    const canvas = this.#canvas;
    const changed = canvas.write(step.places, step[side]);
    this.#last = canvas.read();
    // Such a tick vouched for voxels that are gone.
    const unticked = this.#checklist.untick(changed.filter((slice) => !step.ticked.includes(slice)));
    if (changed.length && !changed.includes(canvas.shownSlice)) {
      canvas.showSlice(step.slice ?? changed[changed.length >> 1]);
    }
    say(unticked ? `${outcome} Changed, and so no longer ticked: ${unticked}.` : outcome);
    return { ...step, ticked: this.#checklist.ticked };
  }
}
