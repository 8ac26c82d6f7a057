// The labelling mode: OHIF's Segmentation mode, with this app's panel in place of its list of series.

import { showProgress, showStanding, startCasesSection } from "./cases.js";
import { addClickTools } from "./clicks.js";
import { STACK_VIEWPORT } from "./extension.js";
import { Loop } from "./loop.js";
import { attempt, panel, part, say, showFacts } from "./panel.js";
import { startRecovery } from "./recovery.js";
import * as server from "./server.js";
import { startTrainingSection } from "./training.js";

const ROUTE = "label";
const BRUSH_RADIUS_MM = 3;
const STROKE_PAUSE_MILLISECONDS = 300;
let loop = null;
// Where the open study is.
let address = null;
let isPointerDown = false;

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

// A text field or a drop-down has its own use for keys.
const isTyping = ({ target }) => target.matches?.("textarea, select, input:not([type=checkbox], [type=range])");

function undoByKey(event) {
  const action = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[event.key?.toLowerCase()];
  if (!loop || !action || !(event.ctrlKey || event.metaKey) || event.altKey || isTyping(event) || isPointerDown) return;
  event.preventDefault();
  attempt(() => loop?.[action]());
}

function switchByKey(event) {
  const isPlain = !(event.ctrlKey || event.metaKey || event.altKey || event.repeat);
  if (event.key?.toLowerCase() !== "s" || !isPlain || isTyping(event) || isPointerDown) return;
  loop?.list.showNext(event.shiftKey ? -1 : 1);
}

/** OHIF would leave for its study list, or go back, without asking. Returns whether the event was stopped. */
function askBeforeLeaving(event) {
  if (!loop) return false;
  if (loop.mayDiscard()) {
    loop.close();
    return false;
  }
  event.stopImmediatePropagation();
  return true;
}

/** It must come before OHIF's router starts to listen. */
function guardWaysOut() {
  const isReturn = ({ target }) => target.closest?.("[data-cy=return-to-work-list]");
  addEventListener("click", (event) => isReturn(event) && askBeforeLeaving(event), { capture: true });
  addEventListener("popstate", (event) => askBeforeLeaving(event) && history.pushState(history.state, "", address));
  addEventListener("beforeunload", (event) => loop?.unsaved && event.preventDefault());
}

function startPanel() {
  document.body.prepend(panel);
  part("draft").onclick = () => attempt(() => loop.draft(), "No draft.");
  part("empty").onclick = startEmpty;
  part("reopen").onclick = () => attempt(() => loop.reopen());
  part("undo").onclick = () => attempt(() => loop.undo());
  part("redo").onclick = () => attempt(() => loop.redo());
  addEventListener("keydown", undoByKey);
  addEventListener("keydown", switchByKey);
  part("suggest").onclick = () => attempt(() => loop.suggestSlices(), "No suggestions.");
  part("save").onclick = () => save();
  part("whole").onclick = () => save(true);
  part("move").onclick = () => attempt(() => loop.mayDiscard() && loop.workOn(loop.list.shown));
  guardWaysOut();
  // A page that was left for the next case is of no use when Back revives it.
  addEventListener("pageshow", (event) => event.persisted && location.reload());
  // Without it the panel warns that no copy is kept, and all else works.
  attempt(async () => startRecovery((await server.me()).name).catch(() => {}));
  attempt(async () => {
    const models = Object.keys(await server.tasks());
    startTrainingSection(models);
    await startCasesSection(models, {
      askToDiscard: () => (loop ? loop.askToDiscard() : () => true),
      abandon: async () => {
        await loop?.close();
        loop = null;
      },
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
  const { segmentationService } = servicesManager.services;
  const { addSegment, removeSegment } = segmentationService;
  return [
    override(commandsManager.getContext("SEGMENTATION"), { storeSegmentation: { commandFn: () => save() } }),
    override(commandsManager.getContext("CORNERSTONE"), {
      createLabelmapForViewport: { commandFn: startEmpty },
      deleteSegmentation: { commandFn: () => loop.mayDiscard() && loop.removeLabel() },
    }),
    override(segmentationService, {
      getPresentation: () => [],
      removeSegment(id, value) {
        loop?.clearSegment(value);
        removeSegment.call(this, id, value);
      },
      // Once the last segment is deleted, OHIF would number the next one minus infinity.
      addSegment(id, settings = {}) {
        const segmentIndex = Math.max(0, ...Object.keys(this.getSegmentation(id).segments)) + 1;
        addSegment.call(this, id, { segmentIndex, ...settings });
      },
    }),
  ];
}

/** OHIF would keep MPR's views, where no slice can be ticked, in the next layout. Returns what undoes it. */
function leaveMprWithItsLayout({ commandsManager, servicesManager }) {
  const { viewportGridService } = servicesManager.services;
  const { setLayout } = viewportGridService;
  const commands = commandsManager.getContext("DEFAULT");
  const stock = commands.setViewportGridLayout;
  let isAsked = false;
  const asStack = (viewport) => {
    if ((viewport?.viewportOptions?.viewportType ?? "stack") === "stack") return viewport;
    const { displaySetInstanceUIDs } = viewport;
    return { displaySetInstanceUIDs, displaySetOptions: [{}], viewportOptions: structuredClone(STACK_VIEWPORT) };
  };
  const undoings = [
    // Only a grid from the layout button: a double click that enlarges one of MPR's views also sets a layout.
    override(commands, {
      setViewportGridLayout: {
        ...stock,
        commandFn: (grid) => {
          isAsked = true;
          return stock.commandFn(grid);
        },
      },
    }),
    override(viewportGridService, {
      setLayout(layout) {
        const findOrCreateViewport = (...place) => asStack(layout.findOrCreateViewport(...place));
        const chosen = isAsked ? { ...layout, findOrCreateViewport } : layout;
        isAsked = false;
        return setLayout.call(this, chosen);
      },
    }),
  ];
  return () => undoings.forEach((undo) => undo());
}

function watch({ cornerstoneViewportService, viewportGridService, segmentationService }) {
  let timer;
  const refreshSoon = () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (!isPointerDown) loop?.endEdit();
      loop?.refresh();
    }, STROKE_PAUSE_MILLISECONDS);
  };
  const listening = new AbortController();
  // STACK_NEW_IMAGE does not bubble, and OHIF stops some of the pointer's events.
  const listen = (name, listener) =>
    document.addEventListener(name, listener, { capture: true, signal: listening.signal });
  // A stroke is one step however long it rests, and two quick strokes are two.
  listen("pointerdown", () => {
    isPointerDown = true;
    loop?.endEdit();
  });
  for (const name of ["pointerup", "pointercancel"]) {
    listen(name, () => {
      isPointerDown = false;
      refreshSoon();
    });
  }
  const { STACK_NEW_IMAGE, CAMERA_MODIFIED } = cornerstone.Enums.Events;
  listen(STACK_NEW_IMAGE, () => loop?.sliceChanged());
  // A camera passes through other states while OHIF sets it, so it is read afterwards.
  for (const name of [STACK_NEW_IMAGE, CAMERA_MODIFIED]) {
    listen(name, ({ detail }) => queueMicrotask(() => loop?.list.follow(detail.viewportId)));
  }
  const on = (service, event, listener) => service.subscribe(service.EVENTS[event], listener).unsubscribe;
  return [
    () => listening.abort(),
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
  let undoings;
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
        leaveMprWithItsLayout(ohif),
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
        await loop.open(new URL(address).searchParams.get("initialSeriesInstanceUID"));
      });
    },

    onModeExit(ohif) {
      // Unless the person has just discarded it, the work stays in the browser.
      loop?.close({ keep: true });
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
