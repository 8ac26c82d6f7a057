// The panel's list of a study's series: which one is shown, and what each is used as.

import { jumpTo, titleOf } from "./canvas.js";
import { centreOf, nearest } from "./grid.js";
import { element, part } from "./panel.js";

export class SeriesList {
  #services;
  #buttons;
  #choosers;
  // By viewport: the point that the next series should open at.
  #places = new Map();

  constructor(services, sequences) {
    this.#services = services;
    this.all = services.displaySetService
      .getActiveDisplaySets()
      .filter((series) => !series.unsupported)
      .sort((a, b) => a.SeriesNumber - b.SeriesNumber);
    this.#buttons = this.all.map((series) => element("button", { onclick: () => this.show(series) }, titleOf(series)));
    part("series").replaceChildren(...this.#buttons);
    this.#choosers = sequences.map((name) =>
      element(
        "select",
        { name, ariaLabel: name },
        new Option("as before", ""),
        ...this.all.map((series) => new Option(titleOf(series), series.SeriesInstanceUID)),
        new Option("leave out", "none"),
        new Option("automatic", "auto"),
      ),
    );
    const rowOf = (chooser) => element("div", { className: "vt-row" }, element("span", {}, chooser.name), chooser);
    part("choices").replaceChildren(...this.#choosers.map(rowOf));
    part("choose").open = false;
  }

  withUid(uid) {
    return this.all.find((series) => series.SeriesInstanceUID === uid);
  }

  get shown() {
    const { viewportGridService: viewports } = this.#services;
    const [id] = viewports.getDisplaySetsUIDsForViewport(viewports.getActiveViewportId()) ?? [];
    return this.all.find((series) => series.displaySetInstanceUID === id);
  }

  /** OHIF fills its first viewport some time after the study has loaded. */
  async firstShown() {
    if (!this.all.length) throw new Error("The archive did not send this study, or it has no images.");
    while (!this.shown && this.#services.displaySetService.getActiveDisplaySets().length) {
      await new Promise((resolve) => setTimeout(resolve, 50));
    }
  }

  show(series) {
    const { viewportGridService: viewports, hangingProtocolService, cornerstoneViewportService } = this.#services;
    if (series === this.shown) return;
    const changes = hangingProtocolService.getViewportsRequireUpdate(
      viewports.getActiveViewportId(),
      series.displaySetInstanceUID,
    );
    for (const { viewportId } of changes) {
      const viewport = cornerstoneViewportService.getCornerstoneViewport(viewportId);
      const imageId = viewport?.type === "stack" && viewport.getCurrentImageId();
      if (imageId) this.#places.set(viewportId, centreOf(imageId));
    }
    viewports.setDisplaySetsForViewports(changes);
  }

  async restorePlace(viewportId) {
    const place = this.#places.get(viewportId);
    this.#places.delete(viewportId);
    if (!place) return;
    const viewport = this.#services.cornerstoneViewportService.getCornerstoneViewport(viewportId);
    await jumpTo(viewport, nearest(viewport.getImageIds(), place));
  }

  markShown() {
    this.#buttons.forEach((button, at) => (button.ariaPressed = String(this.all[at] === this.shown)));
  }

  /** Pairs of a sequence and what was chosen for it. A series goes by its UID, since two may share a number. */
  get choices() {
    return this.#choosers.filter(({ value }) => value).map(({ name, value }) => [name, value]);
  }
}
