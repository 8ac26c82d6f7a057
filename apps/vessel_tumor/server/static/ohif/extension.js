// What all of OHIF's modes need, and the labelling mode's way of filling viewports.

import { mendExport } from "./export.js";
import { panel } from "./panel.js";
import { reasonOf } from "./server.js";

const UNNAMED_TAG = /^[0-9a-f]{8}$/i;

/** OHIF gives the first frame of a multi-frame image the position of whichever frame it looked at last. */
function placeFirstFrames() {
  const { metaData } = cornerstone;
  const aboveOhif = 10000;
  metaData.addProvider((type, imageId) => {
    if (typeof imageId !== "string" || !imageId.endsWith("/frames/1")) return undefined;
    // Under another spelling, the frame is looked up like all the others.
    const alias = imageId.replace(/1$/, "01");
    return metaData.get("instance", alias)?.NumberOfFrames > 1 ? metaData.get(type, alias) : undefined;
  }, aboveOhif);
}

/** OHIF copies each frame's tags over the image's. Philips keeps another UID among its private ones. */
function dropPrivateFrameTags(displaySetService) {
  const make = displaySetService.makeDisplaySets.bind(displaySetService);
  displaySetService.makeDisplaySets = (instances, ...options) => {
    const groups = instances.flatMap((image) => [
      image.SharedFunctionalGroupsSequence,
      image.PerFrameFunctionalGroupsSequence,
    ]);
    for (const group of groups.flat().filter(Boolean)) {
      for (const key of Object.keys(group)) if (UNNAMED_TAG.test(key)) delete group[key];
    }
    return make(instances, ...options);
  };
}

/** OHIF looks up each segment's centre as it opens a SEG, and fails on a class that is absent. */
function allowEmptySegments(segmentationService) {
  const create = segmentationService.createSegmentationForSEGDisplaySet.bind(segmentationService);
  segmentationService.createSegmentationForSEGDisplaySet = (seg, ...options) => {
    seg.segMetadata?.data.forEach((_, number) => seg.centroids.set(number, seg.centroids.get(number) ?? {}));
    return create(seg, ...options);
  };
}

/**
 * The stock MONAI Label panel copies every mask into the voxels of the series that was shown when it connected.
 * It also hides the server's reason for a refusal.
 */
function guardStockDrafts({ segmentationService, uiNotificationService }) {
  const warn = (message) => uiNotificationService.show({ type: "error", title: "No draft", message, duration: 15000 });
  const { open } = XMLHttpRequest.prototype;
  XMLHttpRequest.prototype.open = function (method, address, ...rest) {
    const { pathname, searchParams } = new URL(address, location.href);
    const labelmap =
      pathname.startsWith("/infer/") && segmentationService.getSegmentation("1")?.representationData.Labelmap;
    const owner = labelmap && cornerstone.metaData.get("instance", labelmap.referencedImageIds[0]).SeriesInstanceUID;
    if (owner && owner !== searchParams.get("image")) {
      const message = "This panel drafts on one series only. Reload the page, show the series, then connect.";
      warn(message);
      throw new Error(message);
    }
    if (labelmap) this.addEventListener("load", () => this.status >= 400 && warn(reasonOf(this) ?? this.statusText));
    return open.call(this, method, address, ...rest);
  };
}

export const STACK_VIEWPORT = {
  viewportType: "stack",
  toolGroupId: "default",
  initialImageOptions: { preset: "middle" },
};

/** Unlike OHIF's default, it does not copy a segmentation to viewports that show other series. */
const protocol = {
  id: "vessel-tumor",
  protocolMatchingRules: [],
  displaySetSelectors: {
    scan: {
      seriesMatchingRules: [
        { attribute: "SOPClassHandlerId", constraint: { contains: "stack" }, required: true },
        { attribute: "isDisplaySetFromUrl", constraint: { equals: true }, weight: 10 },
      ],
    },
  },
  defaultViewport: { viewportOptions: STACK_VIEWPORT, displaySets: [{ id: "scan", matchedDisplaySetsIndex: -1 }] },
  stages: [
    {
      viewportStructure: { layoutType: "grid", properties: { rows: 1, columns: 1 } },
      viewports: [{ viewportOptions: STACK_VIEWPORT, displaySets: [{ id: "scan" }] }],
    },
  ],
};

export default {
  id: "vessel-tumor",
  getHangingProtocolModule: () => [{ name: protocol.id, protocol }],

  async preRegistration({ servicesManager, extensionManager, commandsManager, appConfig }) {
    placeFirstFrames();
    dropPrivateFrameTags(servicesManager.services.displaySetService);
    guardStockDrafts(servicesManager.services);
    allowEmptySegments(servicesManager.services.segmentationService);
    appConfig.httpErrorHandler = (error) => {
      const notice = { id: "archive", type: "error", title: "The scan did not load", message: reasonOf(error) };
      servicesManager.services.uiNotificationService.show({ ...notice, duration: 15000 });
    };
    // OHIF would register it only when a mode opens.
    await extensionManager.registerExtension(await appConfig.peerImport("@ohif/extension-cornerstone-dicom-seg"));
    const [archive] = extensionManager.getActiveDataSource();
    mendExport(commandsManager.getContext("SEGMENTATION"), archive, servicesManager.services);
  },

  // The panel belongs beside the study list, and beside the labelling mode, which shows it again.
  onModeEnter() {
    panel.hidden = true;
  },
  onModeExit() {
    panel.hidden = false;
  },
};
