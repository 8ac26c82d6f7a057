// NiiVue, which draws the slices and the surfaces.

import { make, part } from "./dom.js";

const SCRIPT = "files/niivue-0.69.0.js";
const OPTIONS = {
  dragAndDropEnabled: false,
  clipPlaneHotKey: "",
  cycleClipPlaneHotKey: "",
  viewModeHotKey: "",
  loadingText: "",
  logLevel: "error",
  fontColor: [1, 1, 1, 1],
};
const viewers = new Map();
let loading;

// It is large, so it is fetched when it is first needed.
function library() {
  loading ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loading = null;
      reject(new Error("The viewer could not be loaded. Open the case again."));
    };
    document.head.append(make("script", { src: SCRIPT, onload: () => resolve(window.niivue), onerror }));
  });
  return loading;
}

async function attach(canvas, options) {
  if (!canvas.getContext("webgl2", { alpha: true, antialias: true })) {
    throw new Error("This browser has no WebGL 2, so it cannot draw the scan. The report (PDF) has pictures.");
  }
  const viewer = new niivue.Niivue(OPTIONS);
  // The constructor would drop those that have no default, such as the mouse's buttons.
  Object.assign(viewer.opts, options);
  await viewer.attachToCanvas(canvas);
  // The sliders are the keyboard's way.
  canvas.tabIndex = -1;
  return viewer;
}

// A canvas keeps its viewer from one result to the next, since a browser allows only a few.
export async function viewerOn(id, optionsFrom) {
  const loaded = await library();
  if (!viewers.has(id)) viewers.set(id, attach(part(id), optionsFrom(loaded)));
  return viewers.get(id);
}
