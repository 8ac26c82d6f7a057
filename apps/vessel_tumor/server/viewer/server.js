// Requests to the server that served this page. A mask is { voxels, grid, names }, with names by voxel value.

import { readNrrd, writeNrrd } from "./nrrd.js";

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
  fields.set("params", JSON.stringify(params));
  return fields;
}

export function namesByValue(values, keep = () => true) {
  const kept = Object.entries(values).filter(([name, value]) => keep(name, value));
  return Object.fromEntries(kept.map(([name, value]) => [value, name]));
}

export const info = () => json("GET", "/info/");
export const tasks = () => json("GET", "/ohif/tasks.json");
export const usualSeries = (study) => json("GET", "/ohif/usual-series.json", { study });
export const caseOf = (image) => json("GET", "/datastore/image/info", { image });
export const nextCase = (strategy, model) => json("POST", `/activelearning/${strategy}`, {}, JSON.stringify({ model }));
export const train = (model, minutes) => json("POST", `/train/${model}`, {}, JSON.stringify({ minutes }));
export const training = () => json("GET", "/train/").catch(nullIfAbsent);
export const stopTraining = () => json("DELETE", "/train/");
export const labelInfo = (label) => json("GET", "/datastore/label/info", { label }).catch(nullIfAbsent);

export async function draft(model, image, series) {
  const options = { result_extension: ".nrrd", result_dtype: "uint8", result_compress: false, series };
  const parts = await (await ask("POST", `/infer/${model}`, { image }, form(options))).formData();
  const result = JSON.parse(parts.get("params"));
  const mask = readNrrd(new Uint8Array(await parts.get("image").arrayBuffer()));
  // Only a class that was assessed has a volume.
  return { result, mask: { ...mask, names: namesByValue(result.label_names, (name) => name in result.volumes_ml) } };
}

export async function label(image) {
  const response = await ask("GET", "/datastore/label", { label: image, tag: "final", extension: ".nrrd" });
  return readNrrd(new Uint8Array(await response.arrayBuffer()));
}

export async function save(image, { voxels, grid, names }) {
  // The server reads a voxel value as a position in the list of names.
  const drawn = Object.keys(names)
    .map(Number)
    .filter((value) => voxels.includes(value));
  const positions = new Uint8Array(256).fill(255);
  [0, ...drawn].forEach((value, position) => (positions[value] = position));
  const fields = form({ label_info: drawn.map((value) => ({ name: names[value] })), client_id: "ohif" });
  fields.set(
    "label",
    writeNrrd(
      voxels.map((value) => positions[value]),
      grid,
    ),
    "label.nrrd",
  );
  return json("PUT", "/datastore/label", { image }, fields);
}
