// Where voxels lie. A grid is { shape, origin, steps }, in DICOM's patient coordinates, columns fastest.

// In voxels.
const TOLERANCE = 0.25;

const minus = (a, b) => a.map((value, axis) => value - b[axis]);
const times = (a, factor) => a.map((value) => value * factor);
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];

export function pointOf({ origin, steps }, index) {
  return origin.map(
    (start, axis) =>
      start +
      dot(
        index,
        steps.map((step) => step[axis]),
      ),
  );
}

function indexOf({ origin, steps: [a, b, c] }, point) {
  const offset = times(minus(point, origin), 1 / dot(a, cross(b, c)));
  return [cross(b, c), cross(c, a), cross(a, b)].map((row) => dot(row, offset));
}

function liesAt(grid, point, index) {
  return minus(indexOf(grid, point), index).every((error) => Math.abs(error) < TOLERANCE);
}

/** The [column, row, slice] that holds the point, or null if none does. */
export function voxelAt(grid, point) {
  const voxel = indexOf(grid, point).map(Math.round);
  return voxel.every((index, axis) => index >= 0 && index < grid.shape[axis]) ? voxel : null;
}

/** Whether `part` has the voxels of `grid`, from this slice on. */
function fits(part, grid, firstSlice) {
  const [columns, rows, slices] = part.shape.map((size) => size - 1);
  const corners = [
    [0, 0, 0],
    [columns, 0, 0],
    [0, rows, 0],
    [0, 0, slices],
  ];
  return (
    part.shape[0] === grid.shape[0] &&
    part.shape[1] === grid.shape[1] &&
    corners.every(([i, j, k]) => liesAt(grid, pointOf(part, [i, j, k]), [i, j, k + firstSlice]))
  );
}

export function sameGrid(first, second) {
  return first.shape[2] === second.shape[2] && fits(first, second, 0);
}

/** The slice of `grid` that is this slice of `own`, whose voxels are the same in another order. */
export const sliceOn = (grid, own, slice) => voxelAt(grid, pointOf(own, [0, 0, slice]))[2];

/** The mask with its voxels in the order of `grid`. Null unless both have the same voxels and the same slices. */
export function rearranged(mask, grid) {
  const own = mask.grid;
  if (sameGrid(own, grid)) return { ...mask, grid };
  const start = indexOf(own, grid.origin).map(Math.round);
  const steps = grid.steps.map((step) => indexOf({ ...own, origin: [0, 0, 0] }, step).map(Math.round));
  const sizes = steps.map((step) => Math.abs(dot(step, own.shape)));
  const turned = {
    shape: sizes,
    origin: pointOf(own, start),
    steps: steps.map((step) => pointOf({ ...own, origin: [0, 0, 0] }, step)),
  };
  const ends = [[0, 0, 0], sizes.map((size) => size - 1)].map((index) => voxelAt(own, pointOf(turned, index)));
  const isTurn = steps.every((step) => dot(step, step) === 1) && steps[2][2] !== 0;
  if (!isTurn || ends.includes(null) || !sameGrid(turned, grid)) return null;
  const strides = [1, own.shape[0], own.shape[0] * own.shape[1]];
  const [first, along, down, up] = [start, ...steps].map((index) => dot(index, strides));
  const [from, voxels, [columns, rows, slices]] = [mask.voxels, new Uint8Array(mask.voxels.length), sizes];
  for (let slice = 0, at = 0; slice < slices; slice++) {
    for (let row = 0; row < rows; row++) {
      const rowStart = first + slice * up + row * down;
      for (let column = 0; column < columns; column++) voxels[at++] = from[rowStart + column * along];
    }
  }
  return { ...mask, voxels, grid };
}

function gridOfImage(imageId) {
  const plane = cornerstone.metaData.get("imagePlaneModule", imageId);
  const along = times(plane.rowCosines, plane.columnPixelSpacing);
  const down = times(plane.columnCosines, plane.rowPixelSpacing);
  return {
    shape: [plane.columns, plane.rows, 1],
    origin: plane.imagePositionPatient,
    steps: [along, down, cross(plane.rowCosines, plane.columnCosines)],
  };
}

export function centreOf(imageId) {
  const image = gridOfImage(imageId);
  return pointOf(
    image,
    image.shape.map((size) => (size - 1) / 2),
  );
}

/** The index of the image whose plane passes closest to the point. */
export function nearest(imageIds, point) {
  const distances = imageIds.map(gridOfImage).map(({ origin, steps }) => Math.abs(dot(minus(point, origin), steps[2])));
  return distances.indexOf(Math.min(...distances));
}

/** The grid of these images, with their ids as `imageIds` in its order. Null unless they are one even stack. */
export function stackOf(imageIds) {
  if (imageIds.length < 2 || !imageIds.every((id) => cornerstone.metaData.get("imagePlaneModule", id))) return null;
  const images = imageIds.map((imageId) => ({ imageId, ...gridOfImage(imageId) }));
  const [along, down, normal] = images[0].steps;
  images.sort((a, b) => dot(minus(a.origin, b.origin), normal));
  const grid = {
    shape: [...images[0].shape.slice(0, 2), images.length],
    origin: images[0].origin,
    steps: [along, down, times(minus(images.at(-1).origin, images[0].origin), 1 / (images.length - 1))],
    imageIds: images.map((image) => image.imageId),
  };
  return images.every((image, slice) => fits(image, grid, slice)) ? grid : null;
}
