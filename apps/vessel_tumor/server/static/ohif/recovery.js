// Unsaved work in the browser's own database, so that it outlasts a reload or a crash.

const STORE = "unsaved";
const KEPT_MILLISECONDS = 14 * 24 * 3600 * 1000;
// Clearing the site's data closes it. It is not opened again, or a tab that was left open would write the work back.
let database = null;
let owner = "";

function transact(action) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(STORE, "readwrite");
    const request = action(transaction.objectStore(STORE));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Opens the work of one account, which is "" on a server without accounts, and drops anyone's that is too old. */
export async function startRecovery(account) {
  owner = account;
  // Over plain HTTP from another machine, browsers ignore the header by which signing out clears their storage.
  if (account && !isSecureContext) return;
  database = await new Promise((resolve, reject) => {
    const request = indexedDB.open("vessel-tumor");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE).createIndex("time", "time");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  database.onversionchange = () => database.close();
  const tooOld = IDBKeyRange.upperBound(Date.now() - KEPT_MILLISECONDS);
  for (const key of await transact((store) => store.index("time").getAllKeys(tooOld))) {
    await transact((store) => store.delete(key));
  }
}

/** A mask is nearly empty, so it is kept as each run's start and value. */
function pack({ voxels, ...rest }) {
  const runs = [];
  for (let at = 0; at < voxels.length; at++) if (!at || voxels[at] !== voxels[at - 1]) runs.push(at, voxels[at]);
  return { ...rest, runs: Uint32Array.from(runs), length: voxels.length };
}

function unpack({ runs, length, ...rest }) {
  const voxels = new Uint8Array(length);
  for (let at = 0; at < runs.length; at += 2) voxels.fill(runs[at + 1], runs[at], runs[at + 2]);
  return { ...rest, voxels };
}

const withMasks = (work, convert) => ({
  ...work,
  mask: convert(work.mask),
  origin: { ...work.origin, mask: convert(work.origin.mask) },
});

/** The kept copy of one study's unsaved work. */
export class Recovery {
  #key;
  // A tab with nothing unsaved must not delete what another tab keeps.
  #isOwn = false;

  constructor(study) {
    this.#key = [owner, study];
  }

  /** The work as `Loop.unsaved` gave it, or null. */
  async find() {
    const kept = await transact((store) => store.get(this.#key)).catch(() => null);
    return kept ? withMasks(kept.work, unpack) : null;
  }

  /** Resolves to whether the browser took it. */
  async keep(work) {
    this.#isOwn = true;
    const kept = { work: withMasks(work, pack), time: Date.now() };
    return transact((store) => store.put(kept, this.#key)).then(Boolean, () => false);
  }

  async forget() {
    if (!this.#isOwn) return;
    this.#isOwn = false;
    await transact((store) => store.delete(this.#key)).catch(() => {});
  }
}
