// The address says what is shown, so Back, a reload and a new login all come back to it. It names no patient.

export const address = () => new URLSearchParams(location.hash.slice(1));

// Empty values are left out, and a list's are repeated.
function queryOf(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value].flat().map((one) => [name, one]));
  return new URLSearchParams(pairs.filter(([, value]) => value));
}

export function goTo(values) {
  const before = location.hash;
  location.hash = queryOf(values);
  if (location.hash === before) dispatchEvent(new HashChangeEvent("hashchange"));
}

export function amend(changes) {
  goTo({ ...Object.fromEntries(address()), case: address().getAll("case"), ...changes });
}
