// The 3D view: the classes' surfaces and, with a study's vessels, the shortest ways to them.

import { part } from "./dom.js";
import { layerBytes } from "./server.js";
import { viewerOn } from "./viewer.js";

const options = ({ SLICE_TYPE: types }) => ({ sliceType: types.RENDER, showLegend: false });

function shortestWay(viewer, { tumor_ras_mm: start, vessel_ras_mm: end }) {
  const nodes = [start, end].map(([x, y, z]) => ({ name: "", x, y, z, colorValue: 1, sizeValue: 1 }));
  const white = { nodeColormap: "gray", nodeMaxColor: 1, edgeColormap: "gray", edgeMin: 0, edgeMax: 1 };
  const edges = [{ first: 0, second: 1, colorValue: 1 }];
  return viewer.loadConnectomeAsMesh({ name: "distance", nodes, edges, nodeScale: 1.5, edgeScale: 1, ...white });
}

export async function showSurfaces(result, signal) {
  part("surfaces").ariaBusy = true;
  part("turning").reset();
  const viewer = await viewerOn("surfaces", options);
  async function read({ file, colour, opacity }) {
    const bytes = await layerBytes(result, file, signal);
    return niivue.NVMesh.readMesh(bytes, file, viewer.gl, opacity, new Uint8Array([...colour, 255]));
  }
  // What is seen through is drawn after what lies behind it.
  const meshes = await Promise.all(result.surfaces.toSorted((one, other) => other.opacity - one.opacity).map(read));
  signal.throwIfAborted();
  const ways = Object.values(result.distance?.regions ?? {}).map((gap) => shortestWay(viewer, gap));
  for (const mesh of [...viewer.meshes]) viewer.removeMesh(mesh);
  for (const mesh of [...ways, ...meshes]) viewer.addMesh(mesh);
  viewer.opts.isOrientCube = Boolean(result.planes.axial.marks);
  const turn = () => viewer.setRenderAzimuthElevation(part("azimuth").valueAsNumber, part("elevation").valueAsNumber);
  const zoom = () => viewer.setScale(part("scale").valueAsNumber);
  part("azimuth").oninput = part("elevation").oninput = turn;
  part("scale").oninput = zoom;
  viewer.onAzimuthElevationChange = (azimuth, elevation) => {
    [part("azimuth").value, part("elevation").value] = [((azimuth % 360) + 360) % 360, elevation];
  };
  viewer.onZoom3DChange = (scale) => (part("scale").value = scale);
  turn();
  zoom();
  part("surfaces").ariaBusy = false;
}
