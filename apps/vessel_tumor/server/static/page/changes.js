// What changed between visits: linked pictures, plots over time, and each lesion's numbers.

import { chart } from "./chart.js";
import { make, part, table } from "./dom.js";
import { layerImage } from "./server.js";

const DAY_MILLISECONDS = 86400000;
const MOST_PLOTTED = 4;
const HEADINGS = ["", "Status", "Volume, ml", "Change (noise)", "Product, mm²", "Change (noise)"];
const PLOTS = { ml: "volume, ml", product_mm2: "product of diameters, mm²" };
const ON_NOISE =
  "The noise is what moving the head and resampling alone can change; a volume within it is called stable. " +
  "Another reader or scanner adds more.";

const size = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(value >= 10 ? 3 : 2)));

function relative({ before, percent, noise }) {
  if (percent === null) return "";
  return `${percent > 0 ? "+" : ""}${percent.toFixed(1)}% (±${((100 * noise) / before).toFixed(1)}%)`;
}

const cells = ({ volume_ml: volume, product_mm2: product }) =>
  [volume, product].flatMap((one) => [`${size(one.before)} → ${size(one.after)}`, relative(one)]);

function* rows(comparison) {
  for (const [name, { total, lesions }] of Object.entries(comparison.regions)) {
    const fresh = lesions.filter(({ status }) => status === "new").length;
    const status = total.visits.some(({ ml }) => ml) ? total.status : "none marked";
    yield [`${comparison.region_titles[name]}, all`, status + (fresh ? `, ${fresh} new` : ""), ...cells(total)];
    if (name !== comparison.region) continue;
    if (comparison.visits.length > 2) {
      yield ["– from its smallest", "", ...cells(total.from_smallest)];
    }
    for (const lesion of lesions) {
      const words = [lesion.status, ...["merged", "split"].filter((word) => lesion[word])];
      yield [`– lesion ${lesion.lesion}`, words.join(", "), ...cells(lesion)];
    }
  }
}

function plot({ visits, total, lesions, region, region_titles: titles }, measure) {
  const dates = visits.map(({ date }) => Date.parse(date));
  const isDated = dates.every(Number.isFinite) && new Set(dates).size === dates.length;
  const times = dates.map((date, index) => (isDated ? (date - dates[0]) / DAY_MILLISECONDS : index + 1));
  const points = (course) =>
    course.visits.map((one, index) => [times[index], one[measure], `Visit ${index + 1}: ${size(one[measure])}`]);
  const each = lesions.length > 1 ? lesions.slice(0, MOST_PLOTTED) : [];
  const lines = { All: points(total) };
  for (const one of each) lines[`Lesion ${one.lesion}`] = points(one);
  const highest = Math.max(...total.visits.map((one) => one[measure]));
  const counted = isDated ? "Days from visit 1" : "Visit";
  return chart(`${titles[region]}: ${PLOTS[measure]}`, counted, lines, { highest, first: times[0] });
}

// Draws the pictures and the plots, and returns what goes round them.
export function showChanges(comparison) {
  const { visits } = comparison;
  part("linked").replaceChildren(layerImage(comparison, "linked.png", "Each lesion at the same place in every visit"));
  part("plots").replaceChildren(...Object.keys(PLOTS).map((measure) => plot(comparison, measure)));
  const order = visits.every(({ date }) => date) ? "by their dates" : "in the order that they were ticked";
  const ofVisits = visits.flatMap(({ notices }, index) => notices.map(({ text }) => `Visit ${index + 1}: ${text}`));
  const told = ({ title, remarks }) => make("li", {}, title, " ", make("small", {}, remarks.join(" ")));
  part("visits").replaceChildren(...comparison.told.map(told));
  return {
    made: `Changes over ${visits.length} visits, ${order}. These are measures, not a judgement of response.`,
    notices: [...comparison.warnings, ...ofVisits],
    notes: [ON_NOISE],
    tables: [table(`Visit 1 to ${visits.length}`, HEADINGS, [...rows(comparison)])],
  };
}
