// Requests. Addresses are relative, so the page also works under a personal address.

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
