// The three planes, as slices or, for vessels, as the server's projections.

import { handler, make, part } from "./dom.js";
import { layerBytes, layerImage } from "./server.js";
import { viewerOn } from "./viewer.js";

const SIDES = ["left", "right", "top", "bottom"];
const SHORTCUTS = { o: "overlay", p: "projection" };
const OVERLAY_OPACITY = 0.35;
// The server has windowed the scan to 8 bits. NiiVue would guess its own ranges from a sample.
const FULL_WINDOW = { cal_min: 0, cal_max: 255, robust_min: 0, robust_max: 255, global_min: 0, global_max: 255 };
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const chosen = (name) => part("controls").elements[name].value;

const options = ({ DRAG_MODE: modes }) => ({
  isRadiologicalConvention: true,
  sagittalNoseLeft: true,
  isNearestInterpolation: true,
  isOrientationTextVisible: false,
  crosshairColor: [0.55, 0.76, 1, 0.6],
  crosshairWidth: 0.25,
  crosshairWidthUnit: "percent",
  crosshairGap: 50,
  mouseEventConfig: {
    leftButton: { primary: modes.crosshair, withShift: modes.pan },
    rightButton: modes.windowing,
    centerButton: modes.pan,
  },
});

function choices(id, titles) {
  const choice = ([value, title], index) =>
    make("label", {}, make("input", { type: "radio", name: `${id}-choice`, value, checked: !index }), ` ${title}`);
  part(id).replaceChildren(...Object.entries(titles).map(choice));
}

// A pane lies over its part of the one canvas, with the directions, the slider and any projection.
function pane(name, { axis, slices, first_shown: first, extent, marks }) {
  const title = capitalised(name);
  const projection = make("div", { className: "projection" });
  [projection.style.width, projection.style.height] = extent.map((side) => `${(100 * side) / Math.max(...extent)}%`);
  const directions = [...marks].map((mark, index) => make("span", { className: SIDES[index] }, mark));
  const frame = make("div", { className: "frame" }, projection, ...directions);
  const slider = make("input", { type: "range", min: 1, max: slices, value: first + 1, ariaLabel: `${title} slice` });
  const place = make("span");
  const figure = make("figure", { id: name }, frame, make("figcaption", {}, title, slider, place));
  return { name, axis, figure, projection, slider, place };
}

class Planes {
  #scans = new Map();

  constructor(result, signal) {
    Object.assign(this, { result, signal });
    this.panes = Object.entries(result.planes).map((entry) => pane(...entry));
  }

  // Until all that is chosen is drawn, the canvas is hidden: no picture may pass for another sequence or patient.
  async draw() {
    const turn = (this.turn = {});
    const [sequence, layout] = [chosen("shown-choice"), chosen("layout-choice")];
    const isProjected = part("projection").checked;
    const shown = this.panes.filter(({ name }) => ["all", name].includes(layout));
    part("planes").className = layout === "all" ? "" : "single";
    part("sliders").disabled = isProjected;
    for (const { name, figure, projection } of this.panes) {
      figure.hidden = !shown.some((one) => one.name === name);
      const file = `${part("overlay").checked ? "marked" : "plain"}-${name}-${sequence}.png`;
      projection.replaceChildren(isProjected ? layerImage(this.result, file, `${capitalised(name)} projection`) : "");
    }
    this.#number();
    if (isProjected || sequence !== this.drawn) part("slices").ariaBusy = true;
    if (isProjected) return;
    const [viewer, scan, mask] = await this.#load(sequence);
    if (turn !== this.turn || this.signal.aborted) return;
    const isFirst = !this.viewer;
    [this.viewer, this.drawn] = [viewer, sequence];
    mask.opacity = part("overlay").checked ? OVERLAY_OPACITY : 0;
    viewer.volumes = [scan, mask];
    viewer.setVolume(scan, 0);
    const tile = ({ name }, index) => ({
      sliceType: niivue.SLICE_TYPE[name.toUpperCase()],
      position: [index / shown.length, 0, 1 / shown.length, 1],
    });
    viewer.setCustomLayout(shown.map(tile));
    viewer.onLocationChange = ({ vox }) => this.#follow(vox);
    this.readWindow();
    this.goToSliders();
    if (isFirst) this.zoom();
    part("slices").ariaBusy = false;
  }

  async #load(sequence) {
    const viewer = await viewerOn("slices", options);
    const read = async (name) => niivue.NVImage.new(await layerBytes(this.result, name, this.signal), name);
    if (!this.#scans.has(sequence)) {
      const scan = await read(`scan-${sequence}.nii.gz`);
      this.#scans.set(sequence, Object.assign(scan, FULL_WINDOW));
    }
    if (!this.mask) {
      const mask = await read("mask.nii.gz");
      const [R, G, B] = [0, 1, 2].map((channel) => this.result.colours.map((colour) => colour[channel]));
      mask.setColormapLabel({ R, G, B });
      this.mask = mask;
    }
    return [viewer, this.#scans.get(sequence), this.mask];
  }

  #number() {
    for (const { slider, place } of this.panes) {
      place.textContent = part("projection").checked ? "projection" : `${slider.value} / ${slider.max}`;
    }
  }

  #follow(voxel) {
    for (const { axis, slider } of this.panes) slider.value = voxel[axis] + 1;
    this.#number();
    // A click may fall between two slices, and the number must be of the one that is shown.
    this.goToSliders();
  }

  goToSliders() {
    this.#number();
    if (!this.viewer) return;
    for (const { axis, slider } of this.panes) this.viewer.scene.crosshairPos[axis] = (slider.value - 0.5) / slider.max;
    this.viewer.drawScene();
  }

  // The place of the cross stays where it is on the screen.
  zoom() {
    const zoom = part("zoom").valueAsNumber;
    const cross = [...(this.viewer?.frac2mm(this.viewer.scene.crosshairPos) ?? [])].slice(0, 3);
    this.viewer?.setPan2Dxyzmm([...cross.map((mm) => mm * (1 - zoom)), zoom]);
  }

  readWindow() {
    const scan = this.#scans.get(this.drawn);
    if (!scan) return;
    part("window").value = scan.cal_max - scan.cal_min;
    part("level").value = (scan.cal_max + scan.cal_min) / 2;
  }

  setWindow() {
    const [width, level] = [part("window").valueAsNumber, part("level").valueAsNumber];
    Object.assign(this.#scans.get(this.drawn) ?? {}, { cal_min: level - width / 2, cal_max: level + width / 2 });
    this.viewer?.updateGLVolume();
  }
}

export async function showPlanes(result, signal) {
  const planes = new Planes(result, signal);
  const draw = handler(() => planes.draw());
  const names = planes.panes.map(({ name }) => [name, capitalised(name)]);
  part("controls").reset();
  choices("shown", result.shown);
  choices("layout", Object.fromEntries([["all", "3 planes"], ...names]));
  part("projection").checked = result.projections;
  part("projecting").hidden = !result.projections;
  part("panes").replaceChildren(...planes.panes.map(({ figure }) => figure));
  for (const { slider } of planes.panes) {
    slider.oninput = () => (part("projection").checked ? part("projection").click() : planes.goToSliders());
  }
  part("controls").onchange = (event) => event.target.type !== "range" && draw();
  part("controls").onsubmit = (event) => event.preventDefault();
  part("zoom").oninput = () => planes.zoom();
  part("window").oninput = part("level").oninput = () => planes.setWindow();
  part("slices").onpointerup = part("slices").onpointerleave = part("slices").ondblclick = () => planes.readWindow();
  part("result").onkeydown = (event) => {
    const box = part(SHORTCUTS[event.key.toLowerCase()]);
    if (box?.checkVisibility() && !(event.ctrlKey || event.metaKey || event.altKey)) box.click();
  };
  await planes.draw();
}
