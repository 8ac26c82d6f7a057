// Makes OHIF's own Export and Download of a DICOM SEG work, and say what became of it.

import { stackOf } from "./grid.js";
import { reasonOf } from "./server.js";

const LONG_MILLISECONDS = 60000;

/** OHIF takes its slices to descend along the normal, and would store any other series' mask upside down. */
async function prepare({ representationData: { Labelmap: labelmap } }) {
  const drawnOn = new Map(labelmap.imageIds.map((id) => [cornerstone.cache.getImage(id).referencedImageId, id]));
  const stack = stackOf([...drawnOn.keys()]);
  if (!stack || cornerstone.metaData.get("instance", stack.imageIds[0]).NumberOfFrames > 1) {
    throw new Error("OHIF writes a SEG only for evenly spaced single-frame images. Use Save label in the Label mode.");
  }
  labelmap.imageIds = stack.imageIds.map((id) => drawnOn.get(id)).reverse();
  // It needs every image, but has loaded only those near the one on show.
  await Promise.all(stack.imageIds.map((id) => cornerstone.imageLoader.loadAndCacheImage(id)));
}

/** `commands` are those of OHIF's SEG extension. Its Export is not even told which archive to store in. */
export function mendExport(commands, archive, { segmentationService, uiNotificationService: notifications }) {
  const warn = (title, message) => notifications.show({ type: "error", title, message, duration: LONG_MILLISECONDS });

  // The archive takes any SEG, so its success does not say whether this one became the label.
  async function dicom(dataset) {
    const request = new XMLHttpRequest();
    await archive.store.dicom(dataset, request);
    const refusal = request.getResponseHeader("X-Label-Refusal");
    if (refusal) warn("Stored, but not counted as a label", decodeURIComponent(refusal));
    else notifications.show({ type: "success", title: "Stored", message: "It counts as the case's label." });
  }

  for (const name of ["storeSegmentation", "downloadSegmentation"]) {
    const stock = commands[name].commandFn;
    commands[name].commandFn = async ({ segmentationId }) => {
      try {
        await prepare(segmentationService.getSegmentation(segmentationId));
        return await stock({ segmentationId, dataSource: { ...archive, store: { dicom } } });
      } catch (error) {
        warn("Not exported", reasonOf(error));
      }
    };
  }
}
