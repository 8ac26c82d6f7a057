// Requests to the server that served this page. A mask is { voxels, grid, names }, with names by voxel value.
// A `scan` is { image, grid }: the name that the server knows it by, and its voxels as OHIF holds them. The server may
// order them otherwise, so masks, slices and clicks pass through world coordinates here.

import { pointOf, rearranged, sliceOn, voxelAt } from "./grid.js";
import { readNrrd, writeNrrd } from "./nrrd.js";

export const ANONYMOUS = "ohif";
// The server reserves a case for this id, and ties a label to the draft that it sent to it.
export const client = { id: ANONYMOUS };

async function ask(method, path, query = {}, body = undefined) {
  const address = `${path}?${new URLSearchParams(query)}`;
  const response = await fetch(address, { method, body, cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? `The server answered ${response.status}.`), { status: response.status });
}

/** The server's reason for refusing one of OHIF's own requests, or else the error's message. */
export function reasonOf({ response, message }) {
  try {
    return (
      JSON.parse(response instanceof ArrayBuffer ? new TextDecoder().decode(response) : response).detail ?? message
    );
  } catch {
    return response?.detail ?? message;
  }
}

const json = async (...request) => (await ask(...request)).json();

function nullIfAbsent(error) {
  if (error.status === 404) return null;
  throw error;
}

function form(params) {
  const fields = new FormData();
  fields.set("params", JSON.stringify({ ...params, client_id: client.id }));
  return fields;
}

export function namesByValue(values, keep = () => true) {
  const kept = Object.entries(values).filter(([name, value]) => keep(name, value));
  return Object.fromEntries(kept.map(([name, value]) => [value, name]));
}

export const me = () => json("GET", "/auth/me");
export const info = () => json("GET", "/info/");
export const tasks = () => json("GET", "/ohif/tasks.json");
export const usualSeries = (study) => json("GET", "/ohif/usual-series.json", { study });
export const seriesNames = (study) => json("GET", "/ohif/series.json", { study });
export const registered = (image) => json("GET", "/ohif/registered.json", { image });
export const caseOf = (image) => json("GET", "/datastore/image/info", { image });
export const reservation = (image) => json("GET", "/ohif/reservation.json", { image });
export const nextCase = (strategy, model, skip) =>
  json("POST", `/activelearning/${strategy}`, {}, JSON.stringify({ model, skip, client_id: client.id }));
export const skip = (image, client_id) => json("DELETE", "/team/reservation", { image, client_id });
export const train = (model, minutes) => json("POST", `/train/${model}`, {}, JSON.stringify({ minutes }));
export const training = () => json("GET", "/train/").catch(nullIfAbsent);
export const stopTraining = () => json("DELETE", "/train/");
export const labelInfo = (label, tag) => json("GET", "/datastore/label/info", { label, tag }).catch(nullIfAbsent);

const RAW_NRRD = { result_extension: ".nrrd", result_dtype: "uint8", result_compress: false };

const gridOf = (image) => json("GET", "/ohif/grid.json", { image });

function placed(mask, { grid }) {
  const found = rearranged(mask, grid);
  if (found) return found;
  throw new Error("OHIF and the server place this series' slices differently. Label another series, or use 3D Slicer.");
}

const slicesOn = ({ grid }, own, slices) => slices.map((slice) => sliceOn(grid, own, slice));

async function infer(model, scan, fields) {
  const parts = await (await ask("POST", `/infer/${model}`, { image: scan.image }, fields)).formData();
  const result = JSON.parse(parts.get("params"));
  const sent = readNrrd(new Uint8Array(await parts.get("image").arrayBuffer()));
  // Only a class that was assessed has a volume.
  const mask = placed({ ...sent, names: namesByValue(result.label_names, (name) => name in result.volumes_ml) }, scan);
  const [suggested, stored] = [result.suggested_slices, result.checked_before].map((slices = []) =>
    slicesOn(scan, sent.grid, slices),
  );
  return { result, mask, slices: { suggested, stored } };
}

export const draft = (task, scan, series) => infer(task, scan, form({ ...RAW_NRRD, series }));

/** The draft under the slices that were checked so far, and the slices to check next. */
export const draftWithSlices = (task, scan, series = "") =>
  infer(`${task}_slices`, scan, form({ ...RAW_NRRD, series, frames: false }));

export const slicesAlone = (task, scan) =>
  infer(`${task}_slices`, scan, form({ ...RAW_NRRD, frames: false, shown: false }));

export async function checkedSlices(scan) {
  const slices = await json("GET", "/ohif/checked-slices.json", { image: scan.image });
  return slicesOn(scan, await gridOf(scan.image), slices);
}

export async function click(task, scan, mask, voxel, segment) {
  const clicked = voxelAt(await gridOf(scan.image), pointOf(scan.grid, voxel));
  // Under `label`, a name that is no class is refused and not passed over.
  const clicks = segment ? { foreground: [clicked], label: segment } : { background: [clicked] };
  return (await infer(`${task}_clicks`, scan, formWithMask(mask, { ...RAW_NRRD, ...clicks }))).mask;
}

export async function label(scan, tag) {
  const response = await ask("GET", "/datastore/label", { label: scan.image, tag, extension: ".nrrd" });
  return placed(readNrrd(new Uint8Array(await response.arrayBuffer())), scan);
}

function formWithMask({ voxels, grid, names }, params) {
  // The server reads a voxel value as a position in the list of names.
  const drawn = Object.keys(names)
    .map(Number)
    .filter((value) => voxels.includes(value));
  const positions = new Uint8Array(256).fill(255);
  [0, ...drawn].forEach((value, position) => (positions[value] = position));
  const renumbered = voxels.map((value) => positions[value]);
  const fields = form({ ...params, label_info: drawn.map((value) => ({ name: names[value] })) });
  fields.set("label", writeNrrd(renumbered, grid), "label.nrrd");
  return fields;
}

/** Without `slices`, the whole volume counts as checked. */
export const save = (image, mask, slices) =>
  json("PUT", "/datastore/label", { image }, formWithMask(mask, { checked_slices: slices }));
