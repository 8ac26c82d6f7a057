"""A vessel mask's branches as files: lines for a viewer, and a table."""

import base64
import csv
from pathlib import Path
from weakref import WeakKeyDictionary
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
from nibabel.affines import apply_affine

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.header import LPS
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.morphometry.branches import Branch, branches_of
from vessel_tumor.reporting.findings import Findings

# Both files of a result come from one tracing.
_traced: WeakKeyDictionary[Findings, list[Branch]] = WeakKeyDictionary()


def _branches(findings: Findings) -> list[Branch]:
    mask = findings.mask
    if not mask.grid.measured:
        raise Refusal("The scan states no voxel size, so its branches have no measures.")
    if findings not in _traced:
        _traced[findings] = branches_of(Volume(mask.voxels > 0, mask.grid))
    if not _traced[findings]:
        raise Refusal("No vessel is marked, so there is no centre line.")
    return _traced[findings]


def _columns(branches: list[Branch]) -> dict[str, np.ndarray]:
    names = ("piece", "start_node", "end_node", "length_mm", "radius_mm", "tortuosity")
    columns = {name: np.array([getattr(branch, name) for branch in branches]) for name in names}
    return {"branch": np.arange(1, len(branches) + 1)} | columns


def write_branch_table(path: Path, findings: Findings) -> None:
    """Write a row for each branch. Its ends are in RAS, as 3D Slicer shows positions."""
    branches = _branches(findings)
    columns = _columns(branches)
    for end, index in (("start", 0), ("end", -1)):
        places = np.array([branch.points[index] for branch in branches])
        columns |= {f"{end}_{axis}_mm": along for axis, along in zip("ras", places.T, strict=True)}
    with path.open("w", encoding="ascii", newline="") as file:
        table = csv.writer(file)
        table.writerow(columns)
        table.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))


def _cell(value: np.number) -> str:
    if isinstance(value, np.integer):
        return str(value)
    return "" if np.isnan(value) else f"{value:.6g}"


def write_centrelines(path: Path, findings: Findings) -> None:
    """Write the branches as VTK's XML polygon data: a line each, with one shared point where they meet."""
    branches = _branches(findings)
    every = np.concatenate([branch.points for branch in branches])
    points, connectivity = np.unique(every, axis=0, return_inverse=True)
    connectivity = connectivity.ravel()
    # A fork takes the radius of its widest branch.
    radii = np.zeros(len(points))
    np.maximum.at(radii, connectivity, np.concatenate([branch.radii for branch in branches]))
    root = Element("VTKFile", type="PolyData", version="0.1", byte_order="LittleEndian")
    data = SubElement(root, "PolyData")
    # 3D Slicer reads the coordinate system here. VTK writes a string as its bytes and a zero.
    space = SubElement(
        SubElement(data, "FieldData"), "Array", type="String", Name="SPACE", NumberOfTuples="1", format="ascii"
    )
    space.text = " ".join(map(str, b"LPS\0"))
    piece = SubElement(data, "Piece", NumberOfPoints=str(len(points)), NumberOfLines=str(len(branches)))
    sections = {
        "PointData": {"Radius": radii},
        "CellData": _columns(branches),
        "Points": {"Points": apply_affine(LPS, points)},
        "Lines": {"connectivity": connectivity, "offsets": np.cumsum([len(branch.points) for branch in branches])},
    }
    for tag, arrays in sections.items():
        SubElement(piece, tag).extend([_data_array(name, values) for name, values in arrays.items()])
    ElementTree(root).write(path, "utf-8", xml_declaration=True)


def _data_array(name: str, values: np.ndarray) -> Element:
    kind, dtype = ("Float64", "<f8") if values.dtype.kind == "f" else ("Int32", "<i4")
    array = Element("DataArray", type=kind, Name=name, NumberOfComponents=str(values[0].size), format="binary")
    content = values.astype(dtype).tobytes()
    array.text = base64.b64encode(len(content).to_bytes(4, "little") + content).decode()
    return array
