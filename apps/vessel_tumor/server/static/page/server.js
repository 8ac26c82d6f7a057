// Requests. Addresses are relative, so the page also works under a personal address.

import { complain, make } from "./dom.js";

export async function ask(path, query = {}, options = {}) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer, or a file cannot be read.");
  });
  if (response.status === 401) {
    location.assign(`/auth/login?${new URLSearchParams({ next: `/app/${location.hash}` })}`);
  }
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({}));
    throw new Error(detail ?? `The server answered with status ${response.status}.`);
  }
  return response;
}

export const get = async (path, query, signal) => (await ask(path, query, { signal })).json();

export const post = async (path, query, options) => (await ask(path, query, { method: "POST", ...options })).json();

export const layerBytes = async (result, name, signal) =>
  (await ask(`results/${result.id}/layers/${name}`, {}, { signal })).arrayBuffer();

// Each picture is an element of its own, so one that fails leaves a gap, and not the picture before.
export function layerImage(result, name, alt) {
  const image = make("img", { src: `results/${result.id}/layers/${name}`, alt });
  image.onerror = () => image.isConnected && complain(new Error("A picture could not be loaded. Open the case again."));
  return image;
}
