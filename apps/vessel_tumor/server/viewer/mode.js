// The labelling mode: OHIF's Segmentation mode, with this app's panel in place of its list of series.

import { Loop } from "./loop.js";
import { attempt, options, panel, part, say, showFacts } from "./panel.js";
import * as server from "./server.js";
import { startTrainingSection } from "./training.js";

const ROUTE = "label";
const BRUSH_RADIUS_MM = 3;
const STROKE_PAUSE_MILLISECONDS = 300;
const tasks = server.tasks();
let loop = null;
// Unsaved work, while the study that it belongs to opens again.
let rescued = null;

async function showProgress() {
  const info = await server.info();
  part("progress").textContent = `${info.datastore.completed} of ${info.datastore.total} labelled`;
  return info;
}

async function nextCase() {
  say("Choosing a case…");
  const sample = await server.nextCase(part("strategy").value, part("wanted").value);
  const skipped = Object.entries(sample.skipped ?? {}).map(([id, reason]) => `Skipped ${id}: ${reason}`);
  if (!sample.id) {
    showFacts(skipped);
    return say("No case is left to label.");
  }
  if (!sample.StudyInstanceUID) throw new Error("OHIF needs a DICOMweb archive. Give its address as --studies.");
  if (loop && !loop.mayDiscard()) return say("Your changes are kept.");
  loop = null;
  const query = { StudyInstanceUIDs: sample.StudyInstanceUID, initialSeriesInstanceUID: sample.SeriesInstanceUID };
  // A new page frees the last study's memory.
  location.assign(`/ohif/${ROUTE}?${new URLSearchParams(query)}`);
  await new Promise(() => {});
}

function save() {
  attempt(async () => {
    if (!(await loop.save())) return;
    await showProgress().catch(() => {});
    say("Saved, and counted as this case's label.", "done");
  }, "Not saved.");
}

const startEmpty = () => attempt(() => loop.startEmpty());

/** Keeps a drop-down's choice from one case to the next. */
function remember(select) {
  const kept = sessionStorage.getItem(select.id);
  if (kept) select.value = kept;
  select.onchange = () => sessionStorage.setItem(select.id, select.value);
}

function startPanel() {
  document.body.prepend(panel);
  part("next").onclick = () => attempt(nextCase);
  part("draft").onclick = () => attempt(() => loop.draft(), "No draft.");
  part("empty").onclick = startEmpty;
  part("save").onclick = save;
  part("move").onclick = () => attempt(() => loop.mayDiscard() && loop.workOn(loop.list.shown));
  addEventListener("beforeunload", (event) => (rescued || loop?.unsaved) && event.preventDefault());
  // A page that was left for the next case is of no use when Back revives it.
  addEventListener("pageshow", (event) => event.persisted && location.reload());
  attempt(async () => {
    const models = Object.keys(await tasks);
    startTrainingSection(models);
    part("wanted").append(...options(models));
    part("strategy").append(...options(Object.keys((await showProgress()).strategies)));
    [part("wanted"), part("strategy")].forEach(remember);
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
    override(commandsManager.getContext("SEGMENTATION"), { storeSegmentation: { commandFn: save } }),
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
  return [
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
      undoings = [...takeOverSegmentations(ohif), ...watch(ohif.servicesManager.services)];
    },

    onSetupRouteComplete(ohif) {
      attempt(async () => {
        loop = new Loop(ohif, await tasks);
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
      stock.onModeExit(ohif);
      undoings.forEach((undo) => undo());
    },
  };
}

export default { id: "vessel-tumor", modeFactory };
