// What all of OHIF's modes need, and the labelling mode's way of filling viewports.

import { panel } from "./panel.js";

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

/** The archive takes any SEG, so OHIF's "saved successfully" does not say whether it became the label. */
function reportOnStoredSegs(store, notifications) {
  const send = store.dicom;
  store.dicom = async (dataset, request = new XMLHttpRequest(), ...rest) => {
    await send(dataset, request, ...rest);
    const refusal = request.getResponseHeader("X-Label-Refusal");
    notifications.show(
      refusal
        ? { type: "error", title: "Not counted as a label", message: decodeURIComponent(refusal), duration: 60000 }
        : { type: "success", title: "Counted as the case's label", message: "The next training uses it." },
    );
  };
}

const viewportOptions = { viewportType: "stack", toolGroupId: "default", initialImageOptions: { preset: "middle" } };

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
  defaultViewport: { viewportOptions, displaySets: [{ id: "scan", matchedDisplaySetsIndex: -1 }] },
  stages: [
    {
      viewportStructure: { layoutType: "grid", properties: { rows: 1, columns: 1 } },
      viewports: [{ viewportOptions, displaySets: [{ id: "scan" }] }],
    },
  ],
};

export default {
  id: "vessel-tumor",
  getHangingProtocolModule: () => [{ name: protocol.id, protocol }],

  preRegistration({ servicesManager, extensionManager }) {
    placeFirstFrames();
    reportOnStoredSegs(extensionManager.getActiveDataSource()[0].store, servicesManager.services.uiNotificationService);
  },

  // The panel belongs beside the study list, and beside the labelling mode, which shows it again.
  onModeEnter() {
    panel.hidden = true;
  },
  onModeExit() {
    panel.hidden = false;
  },
};
