// The panel's list of a study's series: which ones are shown, and what each is used as.

import { titleOf } from "./canvas.js";
import { STACK_VIEWPORT } from "./extension.js";
import { nearest } from "./grid.js";
import { element, part } from "./panel.js";
import * as server from "./server.js";
import { goTo, hasCamera, pause, placeOf } from "./viewports.js";

const MOST_SIDE_BY_SIDE = 6;

const originalOf = (series) => series?.original ?? series;

export class SeriesList {
  #ohif;
  #services;
  #buttons;
  #choosers = [];
  // By viewport: the place and zoom that the next series should open at.
  #places = new Map();
  // Each of the case's sequences, with the series that shows it on the label's voxels: itself, or a registered copy.
  #registered = new Map();
  #onto = null;

  constructor(ohif) {
    this.#ohif = ohif;
    this.#services = ohif.servicesManager.services;
    this.all = this.#loaded.filter((series) => !series.unsupported).sort((a, b) => a.SeriesNumber - b.SeriesNumber);
    this.#buttons = this.all.map((series) => element("button", { onclick: () => this.show(series) }, titleOf(series)));
    part("series").replaceChildren(...this.#buttons);
    part("beside").onclick = () => this.#toggleSideBySide();
  }

  get #loaded() {
    return this.#services.displaySetService.getActiveDisplaySets();
  }

  /** Gives each series its `image`, the name that the server knows it by, and offers them as these sequences. */
  async name(sequences) {
    if (!this.all.length) throw new Error("The server did not send this study, or it has no images.");
    const names = await server.seriesNames(this.all[0].StudyInstanceUID);
    for (const series of this.all) {
      Object.assign(series, names[series.SeriesInstanceUID] ?? { image: series.SeriesInstanceUID, isDicom: true });
    }
    this.#choosers = sequences.map((name) =>
      element(
        "select",
        { name, ariaLabel: name },
        new Option("as before", ""),
        ...this.all.map((series) => new Option(titleOf(series), series.image)),
        new Option("leave out", "none"),
        new Option("automatic", "auto"),
      ),
    );
    const rowOf = (chooser) => element("div", { className: "vt-row" }, element("span", {}, chooser.name), chooser);
    part("choices").replaceChildren(...this.#choosers.map(rowOf));
    Object.assign(part("choose"), { open: false, hidden: !this.all[0].isDicom });
  }

  withUid(uid) {
    return this.all.find((series) => series.SeriesInstanceUID === uid);
  }

  withImage(image) {
    return this.all.find((series) => series.image === image);
  }

  get #viewportIds() {
    return [...this.#services.viewportGridService.getState().viewports.keys()];
  }

  get #activeId() {
    return this.#services.viewportGridService.getActiveViewportId();
  }

  #viewport(viewportId) {
    return this.#services.cornerstoneViewportService.getCornerstoneViewport(viewportId);
  }

  #seriesIn(viewportId) {
    const [id] = this.#services.viewportGridService.getDisplaySetsUIDsForViewport(viewportId) ?? [];
    return this.#loaded.find((series) => series.displaySetInstanceUID === id);
  }

  /** The study's series in the active viewport, as it is or registered. */
  get shown() {
    return originalOf(this.#seriesIn(this.#activeId));
  }

  isRegistered(series) {
    return this.#registered.has(series);
  }

  /** OHIF fills its first viewport some time after the study has loaded. */
  async firstShown() {
    while (!this.shown && this.#loaded.length) await pause(50);
  }

  /** Shows the series as they are, until `register` has brought them onto this canvas. */
  restart(canvas) {
    [this.#onto, this.#registered] = [canvas, new Map()];
    const shown = new Map(this.#viewportIds.map((id) => [id, this.#seriesIn(id)]));
    if (![...shown.values()].some((series) => originalOf(series) === canvas.series)) {
      shown.set(this.#activeId, canvas.series);
    }
    this.#fill([...shown]);
  }

  /** Has the server put the case's other sequences on the canvas's voxels, and shows those from then on. */
  async register(canvas) {
    const { images, study, copies } = await server.registered(canvas.image);
    const copyWith = (uid) => this.#loaded.find((series) => series.SeriesInstanceUID === uid);
    if (canvas === this.#onto && !Object.keys(copies).every(copyWith)) {
      const [source] = this.#ohif.extensionManager.getDataSources("cases");
      source.initialize({});
      await source.retrieve.series.metadata({ StudyInstanceUID: study });
    }
    if (canvas !== this.#onto || !this.#loaded.includes(canvas.series)) return;
    const found = images.map((image) => this.withImage(image)).filter(Boolean);
    this.#registered = new Map(found.map((series) => [series, series]));
    for (const [uid, image] of Object.entries(copies)) {
      const [copy, original] = [copyWith(uid), this.withImage(image)];
      if (copy && original && canvas.adopt(Object.assign(copy, { original }))) this.#registered.set(original, copy);
      else this.#registered.delete(original);
    }
    this.#fill(this.#viewportIds.map((id) => [id, this.#seriesIn(id)]));
    this.follow(this.#activeId);
  }

  show(series) {
    this.#fill([[this.#activeId, series]]);
  }

  /** The case's sequences once they are known, and until then all series. */
  get #sequences() {
    return this.#registered.size ? this.all.filter((series) => this.#registered.has(series)) : this.all;
  }

  /** Shows the next sequence, or with a `step` of -1 the one before. */
  showNext(step) {
    const sequences = this.#sequences;
    this.show(sequences.at((sequences.indexOf(this.shown) + step) % sequences.length));
  }

  /** Puts each [viewport's id, series] on the screen, registered if it can be, at the place and zoom on show. */
  #fill(pairs) {
    const { viewportGridService: viewports, hangingProtocolService } = this.#services;
    const changes = pairs.flatMap(([viewportId, given]) => {
      const original = originalOf(given);
      const series = this.#registered.get(original) ?? original;
      if (!series || series === this.#seriesIn(viewportId)) return [];
      return hangingProtocolService.getViewportsRequireUpdate(viewportId, series.displaySetInstanceUID);
    });
    this.#keepPlace(changes.map(({ viewportId }) => viewportId));
    if (changes.length) viewports.setDisplaySetsForViewports(changes);
  }

  #keepPlace(viewportIds) {
    const active = this.#viewport(this.#activeId);
    // A viewport that is still loading has the place that it was sent to.
    const place = this.#places.get(this.#activeId) ?? (hasCamera(active) && placeOf(active));
    if (place) for (const viewportId of viewportIds) this.#places.set(viewportId, place);
  }

  #toggleSideBySide() {
    const { shown } = this;
    const sequences = this.#viewportIds.length > 1 ? [shown] : this.#sequences.slice(0, MOST_SIDE_BY_SIDE);
    const numRows = sequences.length > 2 ? 2 : 1;
    const ids = sequences.map((_, at) => `of-${sequences.length}-${at}`);
    this.#keepPlace(ids);
    const viewports = sequences.map((series, at) => this.#viewportOf(this.#registered.get(series) ?? series, ids[at]));
    this.#services.viewportGridService.setLayout({
      numRows,
      numCols: Math.ceil(sequences.length / numRows),
      activeViewportId: ids[Math.max(0, sequences.indexOf(shown))],
      findOrCreateViewport: (position) => viewports[position],
    });
  }

  /** OHIF's settings for a new viewport. It starts at its place, or OHIF would first fetch the slices at one end. */
  #viewportOf(series, viewportId) {
    const place = this.#places.get(viewportId);
    const imageIds = this.#ohif.extensionManager.getActiveDataSource()[0].getImageIdsForDisplaySet(series);
    const initialImageOptions = place ? { index: nearest(imageIds, place.point) } : STACK_VIEWPORT.initialImageOptions;
    return {
      displaySetInstanceUIDs: [series.displaySetInstanceUID],
      displaySetOptions: [{}],
      viewportOptions: { ...STACK_VIEWPORT, viewportId, initialImageOptions },
    };
  }

  /** For a viewport that has just loaded a series. */
  async settle(viewportId) {
    const [viewport, series] = [this.#viewport(viewportId), this.#seriesIn(viewportId)];
    // OHIF fills a new layout with the series as they are.
    if ((this.#registered.get(series) ?? series) !== series) return this.#fill([[viewportId, series]]);
    const place = this.#places.get(viewportId);
    if (place && viewport?.type === "stack") await goTo(viewport, place);
    if (viewport === this.#viewport(viewportId) && place === this.#places.get(viewportId)) {
      this.#places.delete(viewportId);
    }
    this.follow(this.#activeId);
  }

  /** Brings the other viewports that show the label's voxels to the slice and zoom of this one, if it is active. */
  follow(viewportId) {
    if (viewportId !== this.#activeId) return;
    const isReady = (id) => hasCamera(this.#viewport(id)) && !this.#places.has(id);
    const ready = this.#viewportIds.filter((id) => isReady(id) && this.isRegistered(originalOf(this.#seriesIn(id))));
    if (!ready.includes(viewportId)) return;
    const place = placeOf(this.#viewport(viewportId));
    for (const id of ready) if (id !== viewportId) goTo(this.#viewport(id), place);
  }

  markShown() {
    this.#buttons.forEach((button, at) => (button.ariaPressed = String(this.all[at] === this.shown)));
    part("beside").ariaPressed = String(this.#viewportIds.length > 1);
    part("switching").hidden = this.all.length < 2;
  }

  /** Pairs of a sequence and what was chosen for it. A series goes by its UID, since two may share a number. */
  get choices() {
    return this.#choosers.filter(({ value }) => value).map(({ name, value }) => [name, value]);
  }
}
