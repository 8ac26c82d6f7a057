// The saves of a case, so that nobody replaces one unawares. `saves` has the records of its whole and partial label.

import * as server from "./server.js";

export async function savesOf(image) {
  const [whole, partial] = await Promise.all(["final", "partial"].map((tag) => server.labelInfo(image, tag)));
  return { whole, partial };
}

// A label that came with the scans has no date.
const stampOf = (record) => record && (record.saved_at ?? "undated");

/** What tells these saves from later ones. */
export const stampsOf = ({ whole, partial }) => [whole, partial].map(stampOf);

/** Who made the newest save that is not among the `seen` stamps, and when, as a sentence. Empty if there is none. */
export function unseenSave({ whole, partial }, seen) {
  const unseen = [whole, partial].filter((record) => record && !seen.includes(stampOf(record)));
  const newest = unseen.sort((a, b) => Date.parse(a.saved_at) - Date.parse(b.saved_at)).at(-1);
  if (!newest) return "";
  const time = new Date(newest.saved_at).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
  const when = newest.saved_at ? ` at ${time}` : "";
  return `${newest.annotator || "Someone"} saved a label of this case${when}, which you have not seen.`;
}

/** Who else saved between two looks at the saves, or null. It catches a save that crossed with this person's. */
export function crossedWith(before, after) {
  const own = server.client.id === server.ANONYMOUS ? "" : server.client.id;
  const added = ["whole", "partial"].flatMap((kind) => {
    const known = before[kind]?.history.length;
    // A label's history is listed only while there is such a label.
    return after[kind]?.history.slice(known ?? -1) ?? [];
  });
  const other = added.find(({ annotator }) => typeof annotator === "string" && annotator !== own);
  return other ? other.annotator || "Someone" : null;
}
