// A line chart of values from 0 up, against a count.

import { legendItem, make } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [450, 210, 36, 14, 10, 38];
const COLOURS = ["#8cc2ff", "#d9a0ff", "#f0e132", "#ff8a80", "#28c896"];
const MOST_TICKS = 8;

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// The round numbers from 0 to the first that is at least `highest`.
function ticksUpTo(highest) {
  const power = 10 ** Math.floor(Math.log10(highest / 5));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((one) => 5 * one >= highest);
  return Array.from({ length: Math.ceil(highest / step) + 1 }, (_, index) => Number((index * step).toPrecision(3)));
}

// `lines` gives each name its points, as [count, value, description].
export function chart(caption, counted, lines, { highest = 1, first = 0 } = {}) {
  const drawn = Object.entries(lines).filter(([, points]) => points.length);
  const heading = make("figcaption", {}, caption);
  if (!drawn.length) return make("figure", {}, heading, make("small", {}, "Nothing to show yet."));
  const most = Math.max(2, ...drawn.flatMap(([, points]) => points.map(([count]) => count)));
  const x = (count) => LEFT + ((WIDTH - LEFT - RIGHT) * (count - first)) / (most - first);
  const ticks = ticksUpTo(highest || 1);
  const y = (value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / ticks.at(-1));
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": caption });
  const label = (text, left, top, anchor) => svg.append(shape("text", { x: left, y: top, "text-anchor": anchor }, text));
  for (const value of ticks) {
    svg.append(shape("line", { x1: x(first), x2: x(most), y1: y(value), y2: y(value) }));
    label(value, LEFT - 6, y(value) + 4, "end");
  }
  for (let count = first; count <= most; count += Math.ceil(most / MOST_TICKS)) {
    label(count, x(count), y(0) + 16, "middle");
  }
  label(counted, x((first + most) / 2), HEIGHT - 4, "middle");
  const legend = make("ul", { className: "legend" });
  drawn.forEach(([name, points], index) => {
    const colour = COLOURS[index % COLOURS.length];
    const dot = ([count, value, text]) =>
      shape("circle", { cx: x(count), cy: y(value), r: 3, fill: colour }, shape("title", {}, text));
    const path = points.map(([count, value]) => `${x(count)},${y(value)}`).join(" ");
    svg.append(shape("polyline", { points: path, stroke: colour }), ...points.map(dot));
    legend.append(legendItem(name, colour));
  });
  return make("figure", {}, heading, svg, legend);
}
