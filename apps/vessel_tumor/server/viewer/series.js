// The panel's list of a study's series: which one is shown, and what each is used as.

import { titleOf } from "./canvas.js";
import { element, options, part } from "./panel.js";

export class SeriesList {
  #services;
  #rows;
  // By viewport: the point that the next series should open at.
  #places = new Map();

  constructor(services, sequences) {
    this.#services = services;
    this.all = services.displaySetService
      .getActiveDisplaySets()
      .filter((series) => !series.unsupported)
      .sort((a, b) => a.SeriesNumber - b.SeriesNumber);
    this.#rows = this.all.map((series) => ({
      series,
      button: element("button", { onclick: () => this.show(series) }, titleOf(series)),
      use: element("select", { ariaLabel: `Use series ${series.SeriesNumber} as` }, new Option("auto", ""), ...options(sequences)),
    }));
    part("series").replaceChildren(...this.#rows.map(({ button, use }) => element("div", { className: "vt-row" }, button, use)));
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
      this.#places.set(viewportId, cornerstoneViewportService.getCornerstoneViewport(viewportId)?.getCamera().focalPoint);
    }
    viewports.setDisplaySetsForViewports(changes);
  }

  restorePlace(viewportId) {
    const place = this.#places.get(viewportId);
    this.#places.delete(viewportId);
    if (place) this.#services.cornerstoneViewportService.getCornerstoneViewport(viewportId).jumpToWorld(place);
  }

  markShown() {
    for (const { series, button } of this.#rows) button.ariaPressed = String(series === this.shown);
  }

  /** The person's choices, as the server's `series` option. By UID, since two series may share a number. */
  get choices() {
    const chosen = this.#rows.filter(({ use }) => use.value);
    return chosen.map(({ series, use }) => `${use.value}=${series.SeriesInstanceUID}`).join(",");
  }
}
