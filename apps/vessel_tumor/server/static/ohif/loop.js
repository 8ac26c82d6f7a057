// The annotator's work on one open study: load or draft a label, keep its changes safe, save it.

import { Canvas, titleOf } from "./canvas.js";
import { showStanding } from "./cases.js";
import { Checklist, counted } from "./checklist.js";
import { Clicks } from "./clicks.js";
import { voxelAt } from "./grid.js";
import { History } from "./history.js";
import { attempt, part, say, showFacts } from "./panel.js";
import { Recovery } from "./recovery.js";
import { crossedWith, savesOf, stampsOf, unseenSave } from "./saves.js";
import { SeriesList } from "./series.js";
import * as server from "./server.js";

const NO_LABEL = "There is no label. Press New draft or Start empty.";
const SCAN_CHANGED = "The scan's file has changed since you made these changes. Check that they still fit it.";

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
  #history = null;
  #recovery = null;
  // The stamps of the saves that the label on the screen builds on.
  #seen = [];
  // The label as it was last drafted, loaded or saved, and whether that is a model's work.
  #origin = null;

  constructor(ohif, tasks) {
    this.#ohif = ohif;
    this.#tasks = tasks;
    this.list = new SeriesList(ohif);
  }

  get #image() {
    if (!this.#canvas) throw new Error("Show a series and press Label this series first.");
    return this.#canvas.image;
  }

  /** What `#resume` needs, or null if nothing would be lost. */
  get unsaved() {
    const mask = this.#origin && this.#canvas.read();
    if (!mask || (!this.#checklist.ticked.length && same(mask, this.#origin.mask))) return null;
    const { colours } = this.#canvas;
    return { image: this.#image, mask, origin: this.#origin, slices: this.#checklist.state, colours, seen: this.#seen };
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

  /** Shows the study's unsaved work, if the browser has kept any. With none, opens the series. */
  async open(uid) {
    await this.list.name([...new Set(Object.values(this.#tasks).flatMap((task) => task.sequences))]);
    this.#recovery = new Recovery(this.list.all[0].StudyInstanceUID);
    const work = await this.#recovery.find();
    if (this.list.withImage(work?.image)) return this.#resume(work);
    const series = this.list.withUid(uid ?? (await server.usualSeries(this.list.all[0].StudyInstanceUID)));
    if (!series) throw new Error("The study has no such series, or OHIF cannot show it.");
    await this.workOn(series);
  }

  #moveTo(series) {
    const canvas = new Canvas(this.#ohif, series);
    this.#canvas?.remove();
    this.#canvas = canvas;
    this.#checklist = new Checklist(canvas, () => this.refresh());
    this.#history = new History(canvas, this.#checklist);
    this.#clicks = new Clicks(canvas, this.#checklist, this.#history);
    this.#seen = [];
    showFacts([]);
    this.list.restart(canvas);
    part("title").textContent = `on series ${titleOf(series)}`;
    this.refresh();
  }

  async workOn(series) {
    this.#moveTo(series);
    say("Opening the case…");
    const found = await this.#case();
    const saves = await this.#saves();
    const stored = saves.whole;
    this.#seen = stampsOf(saves);
    if (!stored) return this.#draftOrShowPartial(found);
    await this.#begin(await this.#stored(found, "final"), false);
    if (stored.sequence && stored.sequence !== found.sequence) {
      showFacts([`It was drawn on ${stored.sequence}, and is resampled. Saving here replaces it with this copy.`]);
    }
    say("This is the case's saved label.");
  }

  /** Discards the work, and shows the case as it is saved now. */
  async reopen() {
    if (this.mayDiscard()) await this.workOn(this.list.withImage(this.#image));
  }

  /** Looks up the case's saves. The server adds single slices only to a label of the same series. */
  async #saves() {
    const saves = await savesOf(this.#image);
    const { sequence, SeriesInstanceUID: uid } = saves.whole ?? saves.partial ?? {};
    const drawnOn = this.list.all.find((series) => (uid ? series.image === uid : series.sequence === (sequence ?? "")));
    const other = drawnOn !== this.#canvas.series && drawnOn;
    this.#checklist.obstacle = other
      ? `The case's label is on ${sequence}, series ${titleOf(other)}. ` +
        "Check slices there, or save the whole volume here."
      : "";
    return saves;
  }

  async #stored(found, tag) {
    const { voxels, grid } = await server.label(this.#canvas, tag);
    const offered = (name, value) => name in found.label_names || voxels.includes(value);
    return { voxels, grid, names: server.namesByValue(this.#tasks[found.task].names, offered) };
  }

  async #draftOrShowPartial(found) {
    try {
      await this.draft();
    } catch (error) {
      if (!this.#checklist.inUse) return this.#startWithoutModel(found.task, error);
      const stored = await server.checkedSlices(this.#canvas);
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

  async #resume({ image, mask, origin, slices, colours, seen }) {
    this.#moveTo(this.list.withImage(image));
    this.#canvas.colours = colours;
    await this.#canvas.replace(mask);
    [this.#origin, this.#seen] = [origin, seen];
    this.#checklist.restart(slices);
    this.#history.restart();
    this.refresh();
    // The work is back even if the server is not.
    const [, saves] = await Promise.all([this.#case(), this.#saves()]).catch(() => []);
    this.refresh();
    const isSameScan = mask.grid.imageIds[0] === this.#canvas.grid.imageIds[0];
    showFacts([saves && unseenSave(saves, seen), !isSameScan && SCAN_CHANGED].filter(Boolean));
    this.#register();
    say("Your unsaved changes are back.");
  }

  async #case() {
    const found = await server.caseOf(this.#image);
    this.#canvas.colours = this.#tasks[found.task]?.colours ?? {};
    part("model").value = found.task;
    part("choose").open ||= found.doubts?.length > 0;
    await showStanding(this.#image);
    return found;
  }

  async #task() {
    return (await server.caseOf(this.#image)).task;
  }

  async #begin(mask, byModel, slices = {}) {
    await this.#canvas.replace(mask);
    this.#origin = { mask, byModel };
    this.#checklist.restart(slices);
    this.#history.restart();
    this.refresh();
    this.#register();
  }

  /** Nobody waits for it, and it follows the draft, whose registration it shares. Without it, a caution shows. */
  #register() {
    this.list.register(this.#canvas).then(() => this.refresh(), console.warn);
  }

  /** The record of the case's partial label, unless it has a whole one. */
  async #partial() {
    const { whole, partial } = await this.#saves();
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
    const { result, mask, slices } = await (partial ? server.draftWithSlices : server.draft)(task, this.#canvas, series);
    if (chosenTask) {
      await this.#case();
      this.#checklist.inUse ||= Boolean(await this.#partial());
    }
    if (!stillAgreed()) return say("Your changes are kept.");
    const { obstacle } = this.#checklist;
    await this.#begin(mask, true, obstacle ? {} : slices);
    if (partial) this.#seen = stampsOf({ partial });
    part("model").value = task;
    showFacts(factsOf(result));
    if (partial && obstacle) return say(obstacle);
    say(
      partial
        ? `This case has ${counted(slices.stored, "checked")}. The others are the model's draft.`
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
    await this.#saves();
    if (this.#checklist.obstacle) throw new Error(this.#checklist.obstacle);
    const { slices } = await server.slicesAlone(await this.#task(), this.#canvas);
    this.#checklist.suggest(slices.suggested);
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

  /** Makes what was edited until now one step of the history. */
  endEdit() {
    this.#history?.note();
  }

  undo() {
    this.#history?.undo();
    this.refresh();
  }

  redo() {
    this.#history?.redo();
    this.refresh();
  }

  clearSegment(value) {
    this.#canvas.clear(value);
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
    if (!(await this.#send(mask))) return null;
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
    const { ticked, obstacle } = this.#checklist;
    if (!ticked.length) throw new Error(obstacle || "No slice is ticked. Tick those that you have checked.");
    const leftOut = this.#checklist.leftOut(differingSlices(mask, this.#origin.mask));
    if (leftOut && !confirm(`Edited but not ticked: ${leftOut}. Save without these slices?`)) return null;
    const tag = await this.#send(mask, ticked);
    if (!tag) return null;
    this.#origin = { ...this.#origin, mask: laidOver(this.#origin.mask, mask, ticked) };
    this.#checklist.noteSaved();
    this.refresh();
    const outcome = tag === "partial" ? "The case is partly labelled." : "The case's label is whole.";
    return `Saved ${counted(ticked, "ticked")}, and no others. ${outcome}`;
  }

  /** Gives the tag that the label went under, or null if the person would not replace someone's newer save. */
  async #send(mask, slices) {
    say("Saving…");
    const before = await savesOf(this.#image);
    const unseen = unseenSave(before, this.#seen);
    if (unseen && !confirm(`${unseen} Replace ${slices ? "your ticked slices in it" : "it"} with yours?`)) {
      say(`Not saved. ${unseen} Reopen shows it, and discards your changes.`, "fault");
      return null;
    }
    const { tag, note } = await server.save(this.#image, mask, slices);
    // The label is stored, whether or not this answer comes.
    const after = await this.#saves().catch(() => null);
    const crossed = after && crossedWith(before, after);
    // After a few slices, the rest of a colleague's label is still not on the screen.
    if (after && !crossed && !(unseen && slices)) this.#seen = stampsOf(after);
    const warning = crossed && `${crossed} saved this case at the same moment. Reopen shows which label counts.`;
    showFacts([warning, note].filter(Boolean));
    return tag;
  }

  removeLabel() {
    this.#canvas?.remove();
    this.#checklist?.restart();
    this.#history?.restart();
    this.refresh();
  }

  /** Lets go of the study. The browser's copy of the work goes too, unless it is to be kept. */
  async close({ keep = false } = {}) {
    const recovery = this.#recovery;
    this.#recovery = null;
    if (!keep) await recovery?.forget();
  }

  sliceChanged() {
    this.#checklist?.followViewport();
    this.#canvas?.redrawIfMissing();
  }

  async viewportChanged(viewportId) {
    this.refresh();
    await this.list.settle(viewportId);
    await this.#canvas?.overlay(viewportId);
    this.sliceChanged();
  }

  refresh() {
    const { shown } = this.list;
    const { unsaved } = this;
    this.list.markShown();
    part("unsaved").hidden = !unsaved;
    if (unsaved && part("message").className === "done") say("");
    part("undo").disabled = !this.#history?.canUndo;
    part("redo").disabled = !this.#history?.canRedo;
    this.#keep(unsaved);
    this.#checklist?.show(unsaved ? differingSlices(unsaved.mask, unsaved.origin.mask) : []);
    part("elsewhere").hidden = !shown || shown === this.#canvas?.series;
    part("caution").textContent = shown && this.#canvas ? this.#cautionAbout(shown) : "";
  }

  async #keep(unsaved) {
    if (!this.#recovery) return;
    if (!unsaved) this.#recovery.forget();
    part("unkept").hidden = !unsaved || (await this.#recovery.keep(unsaved));
  }

  #cautionAbout(shown) {
    if (this.list.isRegistered(shown)) return "";
    const own = `The label is drawn on series ${titleOf(this.#canvas.series)}`;
    return this.#canvas.liesOn(shown)
      ? `${own}. It is shown here unregistered, so it is off if the patient moved.`
      : `${own}, and hidden here because this series has other voxels.`;
  }
}
