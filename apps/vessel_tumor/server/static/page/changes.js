// What changed between visits: linked pictures, plots over time, and each lesion's numbers.

import { chart } from "./chart.js";
import { make, part, table } from "./dom.js";
import { layerImage } from "./server.js";

// Draws the pictures and the plots, and returns what goes round them.
export function showChanges(comparison) {
  const { visits, plots, table: numbers } = comparison;
  part("linked").replaceChildren(layerImage(comparison, "linked.png", "Each lesion at the same place in every visit"));
  part("plots").replaceChildren(...plots.map(({ title, counted, lines, range }) => chart(title, counted, lines, range)));
  const order = visits.every(({ date }) => date) ? "by their dates" : "in the order that they were ticked";
  const ofVisits = visits.flatMap(({ notices }, index) => notices.map(({ text }) => `Visit ${index + 1}: ${text}`));
  const told = ({ title, remarks }) => make("li", {}, title, " ", make("small", {}, remarks.join(" ")));
  part("visits").replaceChildren(...comparison.told.map(told));
  return {
    made: `Changes over ${visits.length} visits, ${order}. These are measures, not a judgement of response.`,
    notices: [...comparison.warnings, ...ofVisits],
    notes: [numbers.note],
    tables: [table(numbers.title, numbers.headings, numbers.rows)],
  };
}
