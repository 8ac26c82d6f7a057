// Which slices are worth checking, and which a person has checked. A slice is an index along the grid's last axis.

import { element, part, say } from "./panel.js";

const ascending = (slices) => [...new Set(slices)].sort((a, b) => a - b);

export const counted = ({ length }, kind) => `${length} ${kind} slice${length === 1 ? "" : "s"}`;

export class Checklist {
  #canvas;
  // The slice that the tick box stands for, or null.
  #shown = null;
  #suggested = [];
  // Checked and saved, as they are on the screen.
  #stored = [];
  ticked = [];
  // Once it is, only the person's word makes the whole volume count.
  inUse = false;
  // Why no slice of this series can be saved alone, or "".
  obstacle = "";

  constructor(canvas, changed) {
    this.#canvas = canvas;
    part("tick").onchange = ({ target }) => {
      const others = this.ticked.filter((slice) => slice !== this.#shown);
      this.ticked = target.checked ? ascending([...others, this.#shown]) : others;
      this.inUse = true;
      say("");
      changed();
    };
  }

  get checked() {
    return ascending([...this.#stored, ...this.ticked]);
  }

  get state() {
    return { suggested: this.#suggested, stored: this.#stored, ticked: this.ticked, inUse: this.inUse };
  }

  /** For a mask that has just been put on the screen. */
  restart({ suggested = [], stored = [], ticked = [], inUse = this.inUse } = {}) {
    [this.#suggested, this.#stored, this.ticked, this.inUse] = [suggested, stored, ticked, inUse];
  }

  suggest(slices) {
    this.#suggested = slices;
    this.inUse = true;
  }

  noteSaved() {
    this.restart({ suggested: this.#suggested, stored: this.checked });
  }

  /** Takes the tick off these slices. Returns those that had one, as "3, 7-9". */
  untick(slices) {
    const lost = this.ticked.filter((slice) => slices.includes(slice));
    this.ticked = this.ticked.filter((slice) => !lost.includes(slice));
    return this.#inWords(lost);
  }

  /** Of these edited slices, those that a save would leave out, as "3, 7-9". Empty if there are none. */
  leftOut(edited) {
    return this.#inWords(this.inUse && !this.obstacle ? edited.filter((slice) => !this.ticked.includes(slice)) : []);
  }

  #inWords(slices) {
    const runs = [];
    for (const number of ascending(slices.map((slice) => this.#canvas.numberOf(slice)))) {
      if (runs.at(-1)?.at(-1) === number - 1) runs.at(-1)[1] = number;
      else runs.push([number]);
    }
    return runs.map((run) => run.join("-")).join(", ");
  }

  show(edited) {
    const listed = ascending([...this.#suggested, ...this.checked]);
    listed.sort((a, b) => this.#canvas.numberOf(a) - this.#canvas.numberOf(b));
    part("slices").replaceChildren(...listed.map((slice) => this.#buttonOf(slice, edited.includes(slice))));
    const leftOut = this.leftOut(edited);
    part("unticked").textContent = leftOut && `Edited but not ticked: ${leftOut}`;
    part("save").textContent = this.inUse ? `Save ${counted(this.ticked, "ticked")}` : "Save label";
    part("whole").hidden = !this.inUse;
    this.followViewport();
  }

  #buttonOf(slice, isEdited) {
    const number = this.#canvas.numberOf(slice);
    const isSaved = this.#stored.includes(slice) && !isEdited;
    const state = this.ticked.includes(slice) ? "ticked" : isSaved ? "saved" : "unchecked";
    const title = `Slice ${number}, ${state}`;
    const onclick = () => this.#canvas.showSlice(slice);
    const text = state === "unchecked" ? `${number}` : `${number} ✓`;
    return element("button", { className: state, title, ariaLabel: title, value: slice, onclick }, text);
  }

  followViewport() {
    this.#shown = this.obstacle ? null : this.#canvas.shownSlice;
    const isShown = this.#shown !== null;
    Object.assign(part("tick"), { disabled: !isShown, checked: this.ticked.includes(this.#shown) });
    part("ticking").textContent = `Slice ${isShown ? `${this.#canvas.numberOf(this.#shown)} ` : ""}checked`;
    for (const button of part("slices").children) button.ariaCurrent = String(Number(button.value) === this.#shown);
  }
}
