// Files and folders, sent in batches. Each is {path, file}, with its path within what was chosen.

import { post } from "./server.js";

const BATCH_FILES = 200;
const BATCH_BYTES = 32 << 20;
// As in server/uploads.py, which would refuse only once they had been sent.
const MOST_FILES = 20000;
const MOST_BYTES = 4 * 2 ** 30;
const TOO_MUCH = "An upload may hold 20,000 files and 4 GiB. Choose one study's files.";

export function chosenFiles(input) {
  const files = [...input.files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));
  // Or choosing the same files again would do nothing.
  input.value = "";
  return files;
}

export async function droppedFiles(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const files = [];
  async function walk(entry) {
    if (files.length > MOST_FILES) throw new Error(TOO_MUCH);
    if (entry.isFile) {
      files.push({ path: entry.fullPath.slice(1), file: await new Promise((...ends) => entry.file(...ends)) });
      return;
    }
    // A reader gives a hundred entries at a time.
    const reader = entry.createReader();
    for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
      for (const inner of some) await walk(inner);
    }
  }
  // The items can be read only until the first pause. What comes from no disk has no entry.
  for (const [entry, file] of items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()])) {
    if (entry) await walk(entry);
    else files.push({ path: file.name, file });
  }
  return files;
}

export async function upload(chosen, signal, report) {
  const files = chosen.filter(({ path }) => !/(^|\/)\./.test(path));
  const total = files.reduce((sum, { file }) => sum + file.size, 0);
  if (!files.length) throw new Error("There are no files in that.");
  if (files.length > MOST_FILES || total > MOST_BYTES) throw new Error(TOO_MUCH);
  const { id } = await post("uploads", {}, { signal });
  for (let next = 0, sent = 0; next < files.length; ) {
    report(sent / (total || 1));
    const [body, lastFile, lastByte] = [new FormData(), Math.min(next + BATCH_FILES, files.length), sent + BATCH_BYTES];
    for (; next < lastFile && sent < lastByte; next++) {
      body.append("files", files[next].file, files[next].path);
      sent += files[next].file.size;
    }
    await post(`uploads/${id}`, {}, { body, signal });
  }
  return id;
}
