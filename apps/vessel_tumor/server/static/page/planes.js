// The three planes. The server draws each picture, a pixel for each voxel, and it is stretched here to its true shape.

import { handler, make, part } from "./dom.js";
import { ask } from "./server.js";

const SIDES = ["left", "right", "top", "bottom"];
const SHORTCUTS = { o: "overlay", p: "projection" };
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const chosen = (name) => part("controls").elements[name].value;

function choices(id, titles) {
  const choice = ([value, title], index) =>
    make("label", {}, make("input", { type: "radio", name: `${id}-choice`, value, checked: !index }), ` ${title}`);
  part(id).replaceChildren(...Object.entries(titles).map(choice));
}

function pane(result, plane, { slices, first_shown: first, extent, marks }) {
  const title = capitalised(plane);
  const canvas = make("canvas", { role: "img", ariaLabel: `${title} picture` });
  [canvas.style.width, canvas.style.height] = extent.map((side) => `${(100 * side) / Math.max(...extent)}%`);
  const directions = [...marks].map((mark, index) => make("span", { className: SIDES[index] }, mark));
  const frame = make("div", { className: "frame" }, canvas, ...directions);
  const slider = make("input", { type: "range", min: 1, max: slices, value: first + 1, ariaLabel: `${title} slice` });
  const place = make("span");
  const figure = make("figure", { id: plane }, frame, make("figcaption", {}, title, slider, place));

  function wanted() {
    const query = { plane, sequence: chosen("shown-choice"), overlay: part("overlay").checked };
    return part("projection").checked ? query : { ...query, index: slider.value - 1 };
  }

  // One request at a time: a fast scroll skips the slices that it has already passed.
  let drawn;
  const draw = handler(async () => {
    figure.hidden = !["all", plane].includes(chosen("layout-choice"));
    if (figure.ariaBusy === "true") return;
    figure.ariaBusy = true;
    try {
      for (let query; figure.isConnected && JSON.stringify((query = wanted())) !== drawn; ) {
        const picture = await createImageBitmap(await (await ask(`results/${result.id}/picture`, query)).blob());
        [canvas.width, canvas.height] = [picture.width, picture.height];
        canvas.getContext("2d").drawImage(picture, 0, 0);
        picture.close();
        place.textContent = "index" in query ? `${query.index + 1} / ${slices}` : "projection";
        drawn = JSON.stringify(query);
      }
    } finally {
      figure.ariaBusy = false;
    }
  });

  slider.oninput = () => {
    part("projection").checked = false;
    part("controls").onchange();
  };
  frame.onclick = () => slider.focus();
  frame.onwheel = (event) => {
    if (event.ctrlKey || !event.deltaY) return;
    event.preventDefault();
    slider.stepUp(-Math.sign(event.deltaY));
    slider.oninput();
  };
  return { figure, draw };
}

export function showPlanes(result) {
  const names = Object.keys(result.planes);
  choices("shown", result.shown);
  choices("layout", Object.fromEntries([["all", "3 planes"], ...names.map((name) => [name, capitalised(name)])]));
  part("overlay").checked = true;
  part("projection").checked = result.projections;
  part("projecting").hidden = !result.projections;
  const panes = names.map((name) => pane(result, name, result.planes[name]));
  part("planes").replaceChildren(...panes.map(({ figure }) => figure));
  part("controls").onchange = () => panes.forEach(({ draw }) => draw());
  part("controls").onsubmit = (event) => event.preventDefault();
  part("result").onkeydown = (event) => {
    const box = part(SHORTCUTS[event.key.toLowerCase()]);
    if (box?.checkVisibility() && !(event.ctrlKey || event.metaKey || event.altKey)) box.click();
  };
  part("controls").onchange();
}
