// The annotator's work on one open study: load or draft a label, keep its changes safe, save it.

import { Canvas, titleOf } from "./canvas.js";
import { showStanding } from "./cases.js";
import { Checklist, counted } from "./checklist.js";
import { Clicks } from "./clicks.js";
import { sameGrid, voxelAt } from "./grid.js";
import { attempt, part, say, showFacts } from "./panel.js";
import { SeriesList } from "./series.js";
import * as server from "./server.js";

const NO_LABEL = "There is no label. Press New draft or Start empty.";

const areaOf = ({ grid }) => grid.shape[0] * grid.shape[1];

function differingSlices(first, second) {
  const [these, those, area] = [first.voxels, second.voxels, areaOf(first)];
  const slices = [];
  for (let start = 0; start < these.length; start += area) {
    let at = start;
    while (at < start + area && these[at] === those[at]) at++;
    if (at < start + area) slices.push(start / area);
  }
  return slices;
}

const same = (first, second) =>
  !differingSlices(first, second).length && JSON.stringify(first.names) === JSON.stringify(second.names);

/** `mask` on these slices, and `base` on the others. */
function laidOver(base, mask, slices) {
  const [voxels, area] = [base.voxels.slice(), areaOf(mask)];
  for (const slice of slices) voxels.set(mask.voxels.subarray(slice * area, (slice + 1) * area), slice * area);
  return { ...mask, voxels };
}

function factsOf({ notices, notes, series, volumes_ml, model_version }) {
  const volumes = Object.entries(volumes_ml).filter(([, ml]) => ml !== null);
  return [
    ...notices.map(({ text }) => text),
    ...notes,
    ...Object.entries(series).map(([sequence, used]) => `${sequence} is series ${titleOf(used)}`),
    `Draft by ${model_version}: ${volumes.map(([name, ml]) => `${name} ${ml.toFixed(1)} ml`).join(", ")}`,
  ];
}

export class Loop {
  #ohif;
  #tasks;
  #canvas = null;
  #checklist = null;
  #clicks = null;
  // The label as it was last drafted, loaded or saved, and whether that is a model's work.
  #origin = null;

  constructor(ohif, tasks) {
    this.#ohif = ohif;
    this.#tasks = tasks;
    this.list = new SeriesList(
      ohif.servicesManager.services,
      [...new Set(Object.values(tasks).flatMap((task) => task.sequences))],
    );
  }

  get #image() {
    if (!this.#canvas) throw new Error("Show a series and press Label this series first.");
    return this.#canvas.series.SeriesInstanceUID;
  }

  /** What `resume` needs, or null if nothing would be lost. */
  get unsaved() {
    const mask = this.#origin && this.#canvas.read();
    if (!mask || (!this.#checklist.ticked.length && same(mask, this.#origin.mask))) return null;
    const { colours } = this.#canvas;
    return { image: this.#image, mask, origin: this.#origin, slices: this.#checklist.state, colours };
  }

  mayDiscard() {
    return !this.unsaved || confirm("The label has unsaved changes. Discard them?");
  }

  /** Null if the person says no. The brush works while the server does, so the result asks again if it was used. */
  askToDiscard() {
    if (!this.mayDiscard()) return null;
    const agreed = this.#canvas?.read();
    return () => {
      const now = this.#canvas?.read();
      return !now || !agreed || same(now, agreed) || this.mayDiscard();
    };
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
    this.#checklist = new Checklist(canvas, () => this.refresh());
    this.#clicks = new Clicks(canvas, this.#checklist);
    showFacts([]);
    this.list.show(series);
    part("title").textContent = `on series ${titleOf(series)}`;
    this.refresh();
  }

  async workOn(series) {
    this.#moveTo(series);
    say("Opening the case…");
    const found = await this.#case();
    const stored = await server.labelInfo(this.#image, "final");
    if (!stored) return this.#draftOrShowPartial(found);
    await this.#begin(await this.#stored(found, "final"), false);
    if (stored.sequence && stored.sequence !== found.sequence) {
      showFacts([`It was drawn on ${stored.sequence}, and is resampled. Saving here replaces it with this copy.`]);
    }
    say("This is the case's saved label.");
  }

  async #stored(found, tag) {
    const { voxels, grid } = await server.label(this.#image, tag);
    const offered = (name, value) => name in found.label_names || voxels.includes(value);
    return { voxels, grid, names: server.namesByValue(this.#tasks[found.task].names, offered) };
  }

  async #draftOrShowPartial(found) {
    try {
      await this.draft();
    } catch (error) {
      if (!this.#checklist.inUse) return this.#startWithoutModel(found.task, error);
      const stored = await server.checkedSlices(this.#image);
      await this.#begin(await this.#stored(found, "partial"), true, { stored });
      showFacts([`No draft. ${error.message}`]);
      say(`This is the saved label, with ${counted(stored, "checked")}. The others are unchecked.`);
    }
  }

  /** Starts an empty label if no draft came because the task has no model yet. Any other `error` is thrown on. */
  async #startWithoutModel(task, error) {
    const { models } = await server.info().catch(() => Promise.reject(error));
    if (Object.hasOwn(models, task)) throw error;
    await this.startEmpty();
    showFacts([`The task ${task} has no model yet. It is trained on the labels that you save.`]);
  }

  async resume({ image, mask, origin, slices, colours }) {
    this.#moveTo(this.list.withUid(image));
    this.#canvas.colours = colours;
    await this.#canvas.replace(mask);
    this.#origin = origin;
    this.#checklist.restart(slices);
    this.refresh();
    // The work is back even if the server is not.
    await this.#case().catch(() => {});
    say("Your unsaved changes are back.");
  }

  async #case() {
    const found = await server.caseOf(this.#image);
    this.#canvas.colours = this.#tasks[found.task]?.colours ?? {};
    part("model").value = found.task;
    part("choose").open ||= found.doubts.length > 0;
    await showStanding(found);
    return found;
  }

  async #task() {
    return (await server.caseOf(this.#image)).task;
  }

  async #begin(mask, byModel, slices = {}) {
    await this.#canvas.replace(mask);
    this.#origin = { mask, byModel };
    this.#checklist.restart(slices);
    this.#clicks.forget();
    this.refresh();
  }

  /** The record of the case's partial label, unless it has a whole one. */
  async #partial() {
    const [partial, whole] = await Promise.all(["partial", "final"].map((tag) => server.labelInfo(this.#image, tag)));
    return whole ? null : partial;
  }

  async draft() {
    const stillAgreed = this.askToDiscard();
    if (!stillAgreed) return;
    const { choices } = this.list;
    say("Drafting…");
    // The server may not know this series until it has the choices.
    const [usedAs] = choices.find(([, uid]) => uid === this.#image) ?? [];
    const chosenTask = Object.keys(this.#tasks).find((name) => this.#tasks[name].sequences.includes(usedAs));
    const known = await this.#case().catch((error) => (chosenTask ? null : Promise.reject(error)));
    const fits = known && (!chosenTask || this.#tasks[known.task].sequences.includes(usedAs));
    const task = fits ? known.task : chosenTask;
    const partial = await this.#partial().catch((error) => (chosenTask ? null : Promise.reject(error)));
    this.#checklist.inUse ||= Boolean(partial);
    const series = choices.map((pair) => pair.join("=")).join(",");
    const { result, mask } = await (partial ? server.draftWithSlices : server.draft)(task, this.#image, series);
    if (chosenTask) {
      await this.#case();
      this.#checklist.inUse ||= Boolean(await this.#partial());
    }
    if (!stillAgreed()) return say("Your changes are kept.");
    await this.#begin(mask, true, { suggested: result.suggested_slices, stored: result.checked_before });
    part("model").value = task;
    const elsewhere = partial && partial.sequence !== result.sequence;
    showFacts([...(elsewhere ? [`Its slices were checked on ${partial.sequence}.`] : []), ...factsOf(result)]);
    say(
      partial
        ? `This case has ${counted(result.checked_before, "checked")}. The others are the model's draft.`
        : "This is the model's draft. Correct it, then save.",
    );
  }

  async startEmpty() {
    const names = server.namesByValue((await this.#case()).label_names);
    if (!this.mayDiscard()) return;
    const { grid } = this.#canvas;
    await this.#begin({ voxels: new Uint8Array(grid.shape.reduce((a, b) => a * b)), grid, names }, false);
    showFacts([]);
    say("The label is empty. Draw it, then save.");
  }

  /** The label stays as it is: only the slices are taken from the answer. */
  async suggestSlices() {
    if (!this.#canvas?.read()) throw new Error(NO_LABEL);
    say("Choosing slices…");
    const { result, mask } = await server.slicesAlone(await this.#task(), this.#image);
    if (!sameGrid(mask.grid, this.#canvas.grid)) throw new Error("OHIF and the server place the slices differently.");
    this.#checklist.suggest(result.suggested_slices);
    this.refresh();
    say("Correct each of these slices, and tick it. Only ticked slices are saved.");
  }

  /** What was aimed at is noted at once, since the click may have to wait its turn. */
  click(point, viewportId, adding) {
    const [clicks, canvas] = [this.#clicks, this.#canvas];
    const voxel = canvas?.isShownIn(viewportId) && voxelAt(canvas.grid, point);
    const segment = voxel && adding ? canvas.activeSegment : undefined;
    attempt(async () => {
      if (!voxel || clicks !== this.#clicks) throw new Error("Click on the scan, where the label is shown.");
      if (adding && !segment) throw new Error("Pick the segment to add to.");
      await clicks.make(await this.#task(), voxel, segment);
      this.refresh();
    }, "Nothing changed.");
  }

  takeBackClick() {
    this.#clicks.takeBack();
    this.refresh();
  }

  /** Gives what to say, or null if the person thought better of it. */
  async save(whole = !this.#checklist?.inUse) {
    const mask = this.#canvas?.read();
    if (!mask) throw new Error(NO_LABEL);
    return whole ? this.#saveWhole(mask) : this.#saveTicked(mask);
  }

  async #saveWhole(mask) {
    const question = this.#doubtAbout(mask);
    if (question && !confirm(question)) return null;
    await this.#send(mask);
    this.#origin = { mask, byModel: false };
    this.#checklist.restart({ inUse: false });
    this.refresh();
    return "Saved, and counted as this case's label.";
  }

  #doubtAbout(mask) {
    if (!mask.voxels.some(Boolean)) return "The label is empty. Save it, to say that there is nothing to mark?";
    if (this.#checklist.inUse) {
      const checked = `You have checked ${this.#checklist.checked.length} of ${mask.grid.shape[2]} slices.`;
      return `${checked} Save all of them as checked and right?`;
    }
    const isDraft = this.#origin.byModel && !this.unsaved;
    return isDraft ? "You have not changed the model's draft. Save it as checked and right?" : null;
  }

  async #saveTicked(mask) {
    const { ticked } = this.#checklist;
    if (!ticked.length) throw new Error("No slice is ticked. Tick those that you have checked.");
    const leftOut = this.#checklist.leftOut(differingSlices(mask, this.#origin.mask));
    if (leftOut && !confirm(`Edited but not ticked: ${leftOut}. Save without these slices?`)) return null;
    const { tag } = await this.#send(mask, ticked);
    this.#origin = { ...this.#origin, mask: laidOver(this.#origin.mask, mask, ticked) };
    this.#checklist.noteSaved();
    this.refresh();
    const outcome = tag === "partial" ? "The case is partly labelled." : "The case's label is whole.";
    return `Saved ${counted(ticked, "ticked")}, and no others. ${outcome}`;
  }

  async #send(mask, slices) {
    say("Saving…");
    const answer = await server.save(this.#image, mask, slices);
    showFacts(answer.note ? [answer.note] : []);
    return answer;
  }

  removeLabel() {
    this.#canvas?.remove();
    this.#checklist?.restart();
    this.#clicks?.forget();
    this.refresh();
  }

  sliceChanged() {
    this.#checklist?.followViewport();
  }

  async viewportChanged(viewportId) {
    this.refresh();
    await this.list.restorePlace(viewportId);
    await this.#canvas?.overlay(viewportId);
    this.sliceChanged();
  }

  refresh() {
    const { shown } = this.list;
    const { unsaved } = this;
    this.list.markShown();
    part("unsaved").hidden = !unsaved;
    if (unsaved && part("message").className === "done") say("");
    part("undo").disabled = !this.#clicks?.canTakeBack;
    this.#checklist?.show(unsaved ? differingSlices(unsaved.mask, unsaved.origin.mask) : []);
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
