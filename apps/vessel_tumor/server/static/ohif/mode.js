// The labelling mode: OHIF's Segmentation mode, with this app's panel in place of its list of series.

import { ROUTE, showProgress, showStanding, startCasesSection } from "./cases.js";
import { addClickTools } from "./clicks.js";
import { Loop } from "./loop.js";
import { attempt, panel, part, say, showFacts } from "./panel.js";
import * as server from "./server.js";
import { startTrainingSection } from "./training.js";

const BRUSH_RADIUS_MM = 3;
const STROKE_PAUSE_MILLISECONDS = 300;
let loop = null;
// Unsaved work, while the study that it belongs to opens again.
let rescued = null;

function save(whole) {
  attempt(async () => {
    const outcome = await loop.save(whole);
    if (!outcome) return;
    await showProgress().catch(() => {});
    // Slices that were left out are still unsaved, and the message must outlast that.
    say(outcome, loop?.unsaved ? "" : "done");
  }, "Not saved.");
}

const startEmpty = () => attempt(() => loop.startEmpty());

function startPanel() {
  document.body.prepend(panel);
  part("draft").onclick = () => attempt(() => loop.draft(), "No draft.");
  part("empty").onclick = startEmpty;
  part("undo").onclick = () => attempt(() => loop.takeBackClick());
  part("suggest").onclick = () => attempt(() => loop.suggestSlices(), "No suggestions.");
  part("save").onclick = () => save();
  part("whole").onclick = () => save(true);
  part("move").onclick = () => attempt(() => loop.mayDiscard() && loop.workOn(loop.list.shown));
  addEventListener("beforeunload", (event) => (rescued || loop?.unsaved) && event.preventDefault());
  // A page that was left for the next case is of no use when Back revives it.
  addEventListener("pageshow", (event) => event.persisted && location.reload());
  attempt(async () => {
    const models = Object.keys(await server.tasks());
    startTrainingSection(models);
    await startCasesSection(models, {
      askToDiscard: () => (loop ? loop.askToDiscard() : () => true),
      abandon: () => (loop = null),
    });
  });
}

function narrowBrushes(toolbarService) {
  for (const tool of toolbarService.getButton("BrushTools").props.items) {
    tool.options.find((option) => option.id.endsWith("-radius")).value = BRUSH_RADIUS_MM;
  }
}

/** Returns what undoes it. */
function override(target, own) {
  const stock = Object.fromEntries(Object.keys(own).map((name) => [name, target[name]]));
  Object.assign(target, own);
  return () => Object.assign(target, stock);
}

/** There is only one label: OHIF's ways to add, store and delete one lead here, and it brings back none itself. */
function takeOverSegmentations({ commandsManager, servicesManager }) {
  return [
    override(commandsManager.getContext("SEGMENTATION"), { storeSegmentation: { commandFn: () => save() } }),
    override(commandsManager.getContext("CORNERSTONE"), {
      createLabelmapForViewport: { commandFn: startEmpty },
      deleteSegmentation: { commandFn: () => loop.mayDiscard() && loop.removeLabel() },
    }),
    override(servicesManager.services.segmentationService, { getPresentation: () => [] }),
  ];
}

function watch({ cornerstoneViewportService, viewportGridService, segmentationService }) {
  let timer;
  const refreshSoon = () => {
    clearTimeout(timer);
    timer = setTimeout(() => loop?.refresh(), STROKE_PAUSE_MILLISECONDS);
  };
  const on = (service, event, listener) => service.subscribe(service.EVENTS[event], listener).unsubscribe;
  const { STACK_NEW_IMAGE } = cornerstone.Enums.Events;
  const followSlice = () => loop?.sliceChanged();
  // It does not bubble.
  document.addEventListener(STACK_NEW_IMAGE, followSlice, true);
  return [
    () => document.removeEventListener(STACK_NEW_IMAGE, followSlice, true),
    on(cornerstoneViewportService, "VIEWPORT_DATA_CHANGED", ({ viewportId }) => loop?.viewportChanged(viewportId)),
    on(viewportGridService, "ACTIVE_VIEWPORT_ID_CHANGED", refreshSoon),
    on(segmentationService, "SEGMENTATION_DATA_MODIFIED", refreshSoon),
    on(segmentationService, "SEGMENTATION_MODIFIED", refreshSoon),
  ];
}

async function modeFactory({ loadModules }) {
  const [segmentation] = await loadModules(["@ohif/mode-segmentation"]);
  const stock = segmentation.modeFactory({});
  const { id, props } = stock.routes[0].layoutTemplate({});
  let address, undoings;
  startPanel();
  return {
    ...stock,
    id: "vessel-tumor",
    routeName: ROUTE,
    displayName: "Label",
    hangingProtocol: "vessel-tumor",
    // Stored SEGs are left out: the server says which of them is the label.
    sopClassHandlers: stock.sopClassHandlers.filter((handler) => !handler.includes("dicom-seg")),
    routes: [{ path: ROUTE, layoutTemplate: () => ({ id, props: { ...props, leftPanels: [] } }) }],

    onModeEnter(ohif) {
      stock.onModeEnter(ohif);
      address = location.href;
      panel.hidden = false;
      narrowBrushes(ohif.servicesManager.services.toolbarService);
      undoings = [
        ...takeOverSegmentations(ohif),
        ...watch(ohif.servicesManager.services),
        addClickTools(ohif, (...click) => loop?.click(...click)),
      ];
    },

    onSetupRouteComplete(ohif) {
      attempt(async () => {
        // Asked for each study, since a task may be defined or edited while the page is open.
        loop = new Loop(ohif, await server.tasks());
        await loop.list.firstShown();
        part("case").hidden = part("study").hidden = false;
        loop.refresh();
        if (!loop.list.withUid(rescued?.image)) {
          return loop.open(new URL(address).searchParams.get("initialSeriesInstanceUID"));
        }
        await loop.resume(rescued);
        rescued = null;
      });
    },

    onModeExit(ohif) {
      // OHIF leaves for its study list, or goes back, without asking. The work is taken along and brought back.
      if (loop && !loop.mayDiscard()) {
        rescued = loop.unsaved;
        setTimeout(() => {
          history.pushState(history.state, "", address);
          dispatchEvent(new PopStateEvent("popstate", { state: history.state }));
        });
      }
      loop?.removeLabel();
      loop = null;
      part("case").hidden = part("study").hidden = true;
      say("");
      showFacts([]);
      showStanding(null);
      stock.onModeExit(ohif);
      undoings.forEach((undo) => undo());
    },
  };
}

export default { id: "vessel-tumor", modeFactory };
