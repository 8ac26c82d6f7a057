// Makes OHIF's own Export and Download of a DICOM SEG work, and say what became of it.

import { reasonOf } from "./server.js";

const LONG_MILLISECONDS = 60000;

async function prepare(segmentation) {
  const { imageIds } = segmentation.representationData.Labelmap;
  const drawnOn = imageIds.map((id) => cornerstone.cache.getImage(id).referencedImageId);
  if (cornerstone.metaData.get("instance", drawnOn[0]).NumberOfFrames > 1) {
    throw new Error("OHIF cannot write a SEG for a multi-frame series. Label it in the Label mode, and save it there.");
  }
  // OHIF needs every image, but has loaded only those near the one on show.
  await Promise.all(drawnOn.map((id) => cornerstone.imageLoader.loadAndCacheImage(id)));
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
