// Masks as raw 8-bit NRRD: the one kind that is asked of the server, and sent to it.

const SPACE = "left-posterior-superior";
const NEWLINE = 10;

export function readNrrd(bytes) {
  const end = bytes.findIndex((byte, at) => byte === NEWLINE && bytes[at + 1] === NEWLINE);
  const header = new TextDecoder().decode(bytes.subarray(0, end));
  const field = (name) => header.match(new RegExp(`^${name}: (.*)$`, "m"))?.[1] ?? "";
  const vectors = (name) => [...field(name).matchAll(/\((.*?)\)/g)].map((match) => match[1].split(",").map(Number));
  const shape = field("sizes").split(" ").map(Number);
  const voxels = bytes.subarray(end + 2);
  if (field("encoding") !== "raw" || field("space") !== SPACE || voxels.length !== shape[0] * shape[1] * shape[2]) {
    throw new Error("The server's mask is incomplete, or not a raw 8-bit NRRD.");
  }
  return { voxels, grid: { shape, origin: vectors("space origin")[0], steps: vectors("space directions") } };
}

export function writeNrrd(voxels, { shape, origin, steps }) {
  const header = [
    "NRRD0004",
    "type: uint8",
    "dimension: 3",
    `space: ${SPACE}`,
    `sizes: ${shape.join(" ")}`,
    `space directions: ${steps.map((step) => `(${step})`).join(" ")}`,
    `space origin: (${origin})`,
    "encoding: raw",
  ];
  return new Blob([header.join("\n"), "\n\n", voxels]);
}
