// A line chart of shares, from 0 to 1, against a count.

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

// `lines` gives each name its points, as [count, share, description].
export function chart(caption, counted, lines) {
  const drawn = Object.entries(lines).filter(([, points]) => points.length);
  const heading = make("figcaption", {}, caption);
  if (!drawn.length) return make("figure", {}, heading, make("small", {}, "Nothing to show yet."));
  const most = Math.max(2, ...drawn.flatMap(([, points]) => points.map(([count]) => count)));
  const x = (count) => LEFT + ((WIDTH - LEFT - RIGHT) * count) / most;
  const y = (share) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - share);
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": caption });
  const label = (text, left, top, anchor) => svg.append(shape("text", { x: left, y: top, "text-anchor": anchor }, text));
  for (const share of [0, 0.2, 0.4, 0.6, 0.8, 1]) {
    svg.append(shape("line", { x1: x(0), x2: x(most), y1: y(share), y2: y(share) }));
    label(share.toFixed(1), LEFT - 6, y(share) + 4, "end");
  }
  for (let count = 0; count <= most; count += Math.ceil(most / MOST_TICKS)) label(count, x(count), y(0) + 16, "middle");
  label(counted, x(most / 2), HEIGHT - 4, "middle");
  const legend = make("ul", { className: "legend" });
  drawn.forEach(([name, points], index) => {
    const colour = COLOURS[index % COLOURS.length];
    const dot = ([count, share, text]) =>
      shape("circle", { cx: x(count), cy: y(share), r: 3, fill: colour }, shape("title", {}, text));
    const path = points.map(([count, share]) => `${x(count)},${y(share)}`).join(" ");
    svg.append(shape("polyline", { points: path, stroke: colour }), ...points.map(dot));
    legend.append(legendItem(name, colour));
  });
  return make("figure", {}, heading, svg, legend);
}
