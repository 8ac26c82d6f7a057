// The annotator's work on one open study: load or draft a label, keep its changes safe, save it.

import { Canvas, titleOf } from "./canvas.js";
import { part, say, showFacts } from "./panel.js";
import { SeriesList } from "./series.js";
import * as server from "./server.js";

function same(first, second) {
  return (
    JSON.stringify(first.names) === JSON.stringify(second.names) &&
    first.voxels.every((value, at) => value === second.voxels[at])
  );
}

function factsOf({ notes = [], series = {}, volumes_ml, model_version }) {
  const volumes = Object.entries(volumes_ml).filter(([, ml]) => ml !== null);
  return [
    ...notes,
    ...Object.entries(series).map(([sequence, used]) => `${sequence}: ${used}`),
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
    this.list = new SeriesList(ohif.servicesManager.services, Object.values(tasks).flatMap((task) => task.sequences));
  }

  get #image() {
    if (!this.#canvas) throw new Error("Show a series and press Label this series first.");
    return this.#canvas.series.SeriesInstanceUID;
  }

  /** What `resume` needs, or null if nothing would be lost. */
  get unsaved() {
    const mask = this.#canvas?.read();
    return mask && !same(mask, this.#origin.mask) ? { image: this.#image, mask, origin: this.#origin } : null;
  }

  mayDiscard() {
    return !this.unsaved || confirm("The label has unsaved changes. Discard them?");
  }

  /** Opens the series with this UID, or else the one that the study's case is usually labelled on. */
  async open(uid) {
    const series = uid ? this.list.withUid(uid) : await this.#usualSeries();
    if (!series) throw new Error(`The study has no series ${uid} that OHIF can show.`);
    await this.workOn(series);
  }

  async #usualSeries() {
    let refusal;
    for (const series of this.list.all) {
      const found = await server.caseOf(series.SeriesInstanceUID).catch((error) => void (refusal ??= error));
      if (!found) continue;
      const drawnOn = (await server.labelInfo(found.id))?.sequence;
      const id = found.id.replace(/@[^@]*$/, "");
      const usual = await server.caseOf(drawnOn ? `${id}@${drawnOn}` : id);
      return this.list.withUid(usual.SeriesInstanceUID) ?? series;
    }
    throw refusal;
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
    if (!(await server.labelInfo(this.#image))) return this.draft();
    const { voxels, grid } = await server.label(this.#image);
    const all = Object.entries(this.#tasks[found.task].names);
    const offered = all.filter(([name, value]) => name in found.label_names || voxels.includes(value));
    await this.#begin({ voxels, grid, names: server.namesByValue(Object.fromEntries(offered)) }, false);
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
    const choices = this.list.choices;
    const named = Object.keys(this.#tasks).find((name) => this.#tasks[name].sequences.includes(choices.split("=")[0]));
    say("Drafting…");
    const { result, mask } = await server.draft(named ?? (await this.#case()).task, this.#image, choices || undefined);
    // The brush still works while the model runs.
    const now = this.#canvas.read();
    if (now && agreed && !same(now, agreed) && !this.mayDiscard()) return say("Your changes are kept.");
    await this.#begin(mask, true);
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
    const doubt = !mask.voxels.some(Boolean)
      ? "The label is empty. Save it, to say that there is nothing to mark?"
      : this.#origin.byModel && !this.unsaved && "You have not changed the model's draft. Save it as checked and right?";
    if (doubt && !confirm(doubt)) return false;
    say("Saving…");
    await server.save(this.#image, mask);
    this.#origin = { mask, byModel: false };
    showFacts([]);
    this.refresh();
    return true;
  }

  close() {
    this.#canvas?.remove();
  }

  async viewportChanged(viewportId) {
    this.list.restorePlace(viewportId);
    this.refresh();
    await this.#canvas?.overlay(viewportId);
  }

  refresh() {
    const { shown } = this.list;
    this.list.markShown();
    part("unsaved").hidden = !this.unsaved;
    if (!part("unsaved").hidden && part("message").className === "done") say("");
    part("elsewhere").hidden = !shown || Boolean(this.#canvas?.liesOn(shown));
    part("why-hidden").textContent = this.#canvas
      ? `The label is hidden, because this series has other voxels than series ${titleOf(this.#canvas.series)}.`
      : "";
  }
}
