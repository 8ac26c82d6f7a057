// The annotator's work on one open study: load or draft a label, keep its changes safe, save it.

import { Canvas, titleOf } from "./canvas.js";
import { part, say, showFacts } from "./panel.js";
import { SeriesList } from "./series.js";
import * as server from "./server.js";

function same(first, second) {
  const [these, those] = [first.voxels, second.voxels];
  for (let at = 0; at < these.length; at++) if (these[at] !== those[at]) return false;
  return JSON.stringify(first.names) === JSON.stringify(second.names);
}

function factsOf({ notes, series, volumes_ml, model_version }) {
  const volumes = Object.entries(volumes_ml).filter(([, ml]) => ml !== null);
  return [
    ...notes,
    ...Object.entries(series).map(([sequence, used]) => `${sequence} is series ${titleOf(used)}`),
    `Draft by ${model_version}: ${volumes.map(([name, ml]) => `${name} ${ml.toFixed(1)} ml`).join(", ")}`,
  ];
}

export class Loop {
  #ohif;
  #tasks;
  #canvas = null;
  // The label as it was last drafted, loaded or saved, and whether that is a model's work.
  #origin = null;

  constructor(ohif, tasks) {
    this.#ohif = ohif;
    this.#tasks = tasks;
    this.list = new SeriesList(
      ohif.servicesManager.services,
      Object.values(tasks).flatMap((task) => task.sequences),
    );
  }

  get #image() {
    if (!this.#canvas) throw new Error("Show a series and press Label this series first.");
    return this.#canvas.series.SeriesInstanceUID;
  }

  /** What `resume` needs, or null if nothing would be lost. */
  get unsaved() {
    const mask = this.#origin && this.#canvas.read();
    return mask && !same(mask, this.#origin.mask) ? { image: this.#image, mask, origin: this.#origin } : null;
  }

  mayDiscard() {
    return !this.unsaved || confirm("The label has unsaved changes. Discard them?");
  }

  async open(uid) {
    const series = this.list.withUid(uid ?? (await server.usualSeries(this.list.all[0].StudyInstanceUID)));
    if (!series) throw new Error("The study has no such series, or OHIF cannot show it.");
    await this.workOn(series);
  }

  #moveTo(series) {
    const canvas = new Canvas(this.#ohif, series);
    this.#canvas?.remove();
    this.#canvas = canvas;
    showFacts([]);
    this.list.show(series);
    part("title").textContent = `on series ${titleOf(series)}`;
    this.refresh();
  }

  async workOn(series) {
    this.#moveTo(series);
    say("Opening the case…");
    const found = await this.#case();
    const stored = await server.labelInfo(this.#image);
    if (!stored) return this.draft();
    const { voxels, grid } = await server.label(this.#image);
    const offered = (name, value) => name in found.label_names || voxels.includes(value);
    await this.#begin({ voxels, grid, names: server.namesByValue(this.#tasks[found.task].names, offered) }, false);
    if (stored.sequence && stored.sequence !== found.sequence) {
      showFacts([`It was drawn on ${stored.sequence}, and is resampled. Saving here replaces it with this copy.`]);
    }
    say("This is the case's saved label.");
  }

  async resume({ image, mask, origin }) {
    this.#moveTo(this.list.withUid(image));
    await this.#canvas.replace(mask);
    this.#origin = origin;
    this.refresh();
    say("Your unsaved changes are back.");
  }

  async #case() {
    const found = await server.caseOf(this.#image);
    part("model").value = found.task;
    part("choose").open ||= found.doubts.length > 0;
    return found;
  }

  async #begin(mask, byModel) {
    await this.#canvas.replace(mask);
    this.#origin = { mask, byModel };
    this.refresh();
  }

  async draft() {
    if (!this.mayDiscard()) return;
    const agreed = this.#canvas?.read();
    const { choices } = this.list;
    say("Drafting…");
    // The server may not know this series until it has the choices.
    const [usedAs] = choices.find(([, uid]) => uid === this.#image) ?? [];
    const chosenTask = Object.keys(this.#tasks).find((name) => this.#tasks[name].sequences.includes(usedAs));
    const task = chosenTask ?? (await this.#case()).task;
    const { result, mask } = await server.draft(task, this.#image, choices.map((pair) => pair.join("=")).join(","));
    // The brush still works while the model runs.
    const now = this.#canvas.read();
    if (now && agreed && !same(now, agreed) && !this.mayDiscard()) return say("Your changes are kept.");
    await this.#begin(mask, true);
    part("model").value = task;
    showFacts(factsOf(result));
    say("This is the model's draft. Correct it, then save.");
  }

  async startEmpty() {
    const names = server.namesByValue((await this.#case()).label_names);
    if (!this.mayDiscard()) return;
    const { grid } = this.#canvas;
    await this.#begin({ voxels: new Uint8Array(grid.shape.reduce((a, b) => a * b)), grid, names }, false);
    showFacts([]);
    say("The label is empty. Draw it, then save.");
  }

  /** Whether it was saved. */
  async save() {
    const mask = this.#canvas?.read();
    if (!mask) throw new Error("There is no label. Press New draft or Start empty.");
    const isEmpty = !mask.voxels.some(Boolean);
    if (isEmpty && !confirm("The label is empty. Save it, to say that there is nothing to mark?")) return false;
    const isDraft = !isEmpty && this.#origin.byModel && !this.unsaved;
    if (isDraft && !confirm("You have not changed the model's draft. Save it as checked and right?")) return false;
    say("Saving…");
    const { note } = await server.save(this.#image, mask);
    this.#origin = { mask, byModel: false };
    showFacts(note ? [note] : []);
    this.refresh();
    return true;
  }

  removeLabel() {
    this.#canvas?.remove();
  }

  async viewportChanged(viewportId) {
    this.refresh();
    await this.list.restorePlace(viewportId);
    await this.#canvas?.overlay(viewportId);
  }

  refresh() {
    const { shown } = this.list;
    this.list.markShown();
    part("unsaved").hidden = !this.unsaved;
    if (!part("unsaved").hidden && part("message").className === "done") say("");
    part("elsewhere").hidden = !shown || shown === this.#canvas?.series;
    part("caution").textContent = shown && this.#canvas ? this.#cautionAbout(shown) : "";
  }

  #cautionAbout(shown) {
    const own = `The label is drawn on series ${titleOf(this.#canvas.series)}`;
    return this.#canvas.liesOn(shown)
      ? `${own}. It is shown here unregistered, so it is off if the patient moved.`
      : `${own}, and hidden here because this series has other voxels.`;
  }
}
