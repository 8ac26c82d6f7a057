// One label as an OHIF segmentation, on the series that it is drawn on.

import { centreOf, nearest, sameGrid, stackOf, voxelAt } from "./grid.js";
import { frameShown, jumpTo } from "./viewports.js";

export const titleOf = (series) => [series.SeriesNumber, series.SeriesDescription].filter(Boolean).join(": ");

function fullestSlice({ voxels, grid: { shape } }) {
  const area = shape[0] * shape[1];
  const counts = new Array(shape[2]).fill(0);
  for (let at = 0; at < voxels.length; at++) if (voxels[at]) counts[Math.floor(at / area)]++;
  const most = Math.max(...counts);
  return most ? counts.indexOf(most) : shape[2] >> 1;
}

export class Canvas {
  #services;
  #archive;
  #id = null;
  // Where a new label is first shown.
  #firstImage = null;
  #numbers;
  // By class name, as "#rrggbb".
  colours = {};

  /** `series` is one of OHIF's display sets. */
  constructor({ servicesManager, extensionManager }, series) {
    this.#services = servicesManager.services;
    this.#archive = extensionManager.getActiveDataSource()[0];
    this.series = series;
    this.image = series.image;
    this.grid = this.#gridOf(series);
    if (!this.grid) {
      throw new Error(
        `OHIF does not show series ${titleOf(series)} as one stack of evenly spaced slices, so no label can be ` +
          "drawn on it. Label another series, or use 3D Slicer.",
      );
    }
    this.#numbers = new Map(this.#archive.getImageIdsForDisplaySet(series).map((imageId, at) => [imageId, at + 1]));
  }

  /** As OHIF counts it, in the viewport's corner. */
  numberOf(slice) {
    return this.#numbers.get(this.grid.imageIds[slice]);
  }

  #gridOf(series) {
    return stackOf(this.#archive.getImageIdsForDisplaySet(series));
  }

  get #segmentation() {
    return this.#services.segmentationService.getSegmentation(this.#id);
  }

  /** Each slice's pixels, in the grid's order. OHIF's own order follows the instance numbers. */
  #slices() {
    const images = this.#segmentation.representationData.Labelmap.imageIds.map((id) => cornerstone.cache.getImage(id));
    const pixels = new Map(images.map((image) => [image.referencedImageId, image.voxelManager.getScalarData()]));
    return this.grid.imageIds.map((imageId) => pixels.get(imageId));
  }

  /** A copy of the label as it is now, or null if there is none. */
  read() {
    if (!this.#segmentation) return null;
    const slices = this.#slices();
    const voxels = new Uint8Array(slices.length * slices[0].length);
    slices.forEach((pixels, slice) => voxels.set(pixels, slice * pixels.length));
    const segments = Object.entries(this.#segmentation.segments);
    const names = Object.fromEntries(segments.map(([value, segment]) => [value, segment.label]));
    return { voxels, names, grid: this.grid };
  }

  /** Carries out each [place, from, to] whose voxel still holds `from`, but on the spared slices. Returns those. */
  change(changes, spared) {
    if (!this.#segmentation) return [];
    const { segments } = this.#segmentation;
    const slices = this.#slices();
    const area = slices[0].length;
    const made = changes.filter(([at, from, to]) => {
      const slice = Math.floor(at / area);
      // The segment may have been deleted while the server worked.
      if (spared.has(slice) || (to && !segments[to])) return false;
      return slices[slice][at % area] === from && !segments[from]?.locked;
    });
    for (const [at, , to] of made) slices[Math.floor(at / area)][at % area] = to;
    this.#redraw();
    return made;
  }

  /** Gives these places their `values`, and the label the segments in `names`. Returns the slices that it wrote on. */
  write(places, { values, names }) {
    const { segmentationService } = this.#services;
    for (const value of Object.keys(this.#segmentation.segments)) {
      if (!(value in names)) segmentationService.removeSegment(this.#id, Number(value));
    }
    for (const [value, label] of Object.entries(names)) {
      const segment = this.#segmentation.segments[value];
      if (segment?.label === label) continue;
      if (segment) segmentationService.setSegmentLabel(this.#id, Number(value), label);
      else segmentationService.addSegment(this.#id, { segmentIndex: Number(value), label });
    }
    const [slices, written] = [this.#slices(), new Set()];
    const area = slices[0].length;
    places.forEach((at, index) => {
      const slice = Math.floor(at / area);
      slices[slice][at % area] = values[index];
      written.add(slice);
    });
    this.#redraw();
    return [...written];
  }

  /** OHIF itself clears a deleted segment only where the brush has been, on each slice that the brush has touched. */
  clear(value) {
    for (const pixels of this.#slices()) {
      for (let at = pixels.indexOf(value); at >= 0; at = pixels.indexOf(value, at)) pixels[at] = 0;
    }
    this.#redraw();
  }

  #redraw() {
    cornerstoneTools.segmentation.triggerSegmentationEvents.triggerSegmentationDataModified(this.#id);
  }

  isShownIn(viewportId) {
    const { segmentationService } = this.#services;
    return (
      Boolean(this.#segmentation) && segmentationService.getViewportIdsWithSegmentation(this.#id).includes(viewportId)
    );
  }

  get activeSegment() {
    return Object.values(this.#segmentation.segments).find((segment) => segment.active)?.label;
  }

  /** The active viewport, if it shows the label slice by slice. */
  get #stack() {
    const viewportId = this.#services.viewportGridService.getActiveViewportId();
    const viewport = this.#services.cornerstoneViewportService.getCornerstoneViewport(viewportId);
    return viewport?.type === "stack" && this.isShownIn(viewportId) ? viewport : null;
  }

  get shownSlice() {
    const imageId = this.#stack?.getCurrentImageId();
    return (imageId && voxelAt(this.grid, centreOf(imageId))?.[2]) ?? null;
  }

  showSlice(slice) {
    const viewport = this.#stack;
    if (viewport) jumpTo(viewport, nearest(viewport.getImageIds(), centreOf(this.grid.imageIds[slice])));
  }

  async replace(mask) {
    const { segmentationService, viewportGridService, displaySetService } = this.#services;
    // A slow draft must not land on whichever study is open by then.
    if (!displaySetService.getActiveDisplaySets().includes(this.series)) throw new Error("The study was closed.");
    if (!sameGrid(mask.grid, this.grid)) {
      throw new Error(`The label lies on other voxels than series ${titleOf(this.series)} now has. Press Reopen.`);
    }
    this.remove();
    const segments = Object.entries(mask.names).map(([value, label], at) => [value, { label, active: at === 0 }]);
    // OHIF lists a series' images only once a viewport has shown it.
    this.series.imageIds ??= this.#archive.getImageIdsForDisplaySet(this.series);
    const id = await segmentationService.createLabelmapForDisplaySet(this.series, {
      label: "Label",
      segments: Object.fromEntries(segments),
    });
    this.#id = id;
    this.#slices().forEach((pixels, at) =>
      pixels.set(mask.voxels.subarray(at * pixels.length, (at + 1) * pixels.length)),
    );
    this.#firstImage = this.grid.imageIds[fullestSlice(mask)];
    for (const viewportId of viewportGridService.getState().viewports.keys()) await this.overlay(viewportId);
  }

  remove() {
    if (!this.#segmentation) return;
    const { segmentationService } = this.#services;
    for (const viewportId of segmentationService.getViewportIdsWithSegmentation(this.#id)) {
      segmentationService.clearSegmentationRepresentations(viewportId);
    }
    segmentationService.remove(this.#id);
  }

  /** Only the server registers series, so the label is shown on those alone that share its voxels. */
  liesOn(series) {
    const grid = series === this.series ? this.grid : this.#gridOf(series);
    const isOfStudy = (series.original ?? series).StudyInstanceUID === this.series.StudyInstanceUID;
    return isOfStudy && Boolean(grid) && sameGrid(grid, this.grid);
  }

  /** Gives a registered copy this series' slice numbers and exact positions, without which OHIF shows no label. */
  adopt(copy) {
    if (!this.liesOn(copy)) return false;
    this.#gridOf(copy).imageIds.forEach((imageId, slice) => {
      const plane = cornerstone.metaData.get("imagePlaneModule", this.grid.imageIds[slice]);
      Object.assign(
        copy.images.find((image) => image.imageId === imageId),
        {
          ImagePositionPatient: plane.imagePositionPatient,
          ImageOrientationPatient: plane.imageOrientationPatient,
          FrameOfReferenceUID: plane.frameOfReferenceUID,
          // Or OHIF would warn of several patients.
          PatientID: this.series.instance.PatientID,
          InstanceNumber: this.numberOf(slice),
        },
      );
    });
    copy.images.sort((a, b) => a.InstanceNumber - b.InstanceNumber);
    return true;
  }

  #colourSegments(viewportId) {
    // The label may have been removed while OHIF added it to the viewport.
    for (const [value, { label }] of Object.entries(this.#segmentation?.segments ?? {})) {
      if (!Object.hasOwn(this.colours, label)) continue;
      const rgb = this.colours[label].match(/\w\w/g).map((pair) => parseInt(pair, 16));
      this.#services.segmentationService.setSegmentColor(viewportId, this.#id, Number(value), [...rgb, 255]);
    }
  }

  /** A viewport that is still loading is passed over. It reports when it is ready. */
  async overlay(viewportId) {
    const { segmentationService, viewportGridService, displaySetService, cornerstoneViewportService } = this.#services;
    const viewport = cornerstoneViewportService.getCornerstoneViewport(viewportId);
    const [shown] = viewportGridService.getDisplaySetsUIDsForViewport(viewportId) ?? [];
    if (!this.#segmentation || !viewport?.getActors().length || !shown) return;
    if (!this.liesOn(displaySetService.getDisplaySetByUID(shown))) {
      return segmentationService.clearSegmentationRepresentations(viewportId);
    }
    if (this.#firstImage && viewport.type === "stack" && viewportId === viewportGridService.getActiveViewportId()) {
      const imageIndex = nearest(viewport.getImageIds(), centreOf(this.#firstImage));
      this.#firstImage = null;
      await jumpTo(viewport, imageIndex);
    }
    // A label that is added while a frame is on its way is never drawn, and resets the camera between two slices.
    const id = this.#id;
    await frameShown(viewport);
    const isSameView =
      viewport === cornerstoneViewportService.getCornerstoneViewport(viewportId) &&
      shown === viewportGridService.getDisplaySetsUIDsForViewport(viewportId)?.[0];
    if (!isSameView || id !== this.#id || !this.#segmentation) return;
    if (!this.isShownIn(viewportId)) {
      // MPR gives the label a volume over the same pixels, for whose sake OHIF would reformat this view too.
      if (viewport.type === "stack") delete this.#segmentation.representationData.Labelmap.volumeId;
      await segmentationService.addSegmentationRepresentation(viewportId, {
        segmentationId: this.#id,
        type: "Labelmap",
      });
      this.#colourSegments(viewportId);
    }
  }

  /** OHIF does not try again if it failed to draw the label on one slice. */
  redrawIfMissing() {
    if (this.#stack?.getActors().length === 1) this.#redraw();
  }
}
