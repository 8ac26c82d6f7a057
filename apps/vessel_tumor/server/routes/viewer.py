"""MONAI Label's build of OHIF, with this app's settings and its labelling mode."""

import json
import re
import zlib
from functools import cache
from pathlib import Path

import monailabel
from fastapi import Response
from fastapi.responses import FileResponse, RedirectResponse

from vessel_tumor.errors import NotFound
from vessel_tumor.server.auth.access import CLINICIAN, guarded_router, needs
from vessel_tumor.server.routes import Served
from vessel_tumor.server.routes.labelling import address_of

router = guarded_router(include_in_schema=False)
BUNDLED = Path(monailabel.__file__).parent / "endpoints" / "static" / "ohif"
OWN = Path(__file__).parents[1] / "static" / "ohif"
# Browsers refuse modules of another type, and some systems register .js as plain text.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".wasm": "application/wasm"}
FROM_OTHER_HOSTS = re.compile(r'<link [^>]*href="https://[^>]*>|@import url\(https://[^)]*\);')
# The page shows patients' data, so the browser is told to contact no other host, whatever a script asks for.
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; frame-ancestors 'self'"


def _query_for(mends: dict[str, str]) -> str:
    """A browser may hold the script as a stock server on this port sent it, without the mends."""
    return f"?mended={zlib.crc32(repr(mends).encode()):x}"


MAIN_SCRIPT, PANEL_SCRIPT = "app.bundle.af87d1dd396d277eac89.js", "3933.bundle.92d0a0e9bc7e6861b7c9.js"
TOOLS_SCRIPT = "149.bundle.b8d177954628f4631fc0.js"
# Each text of the MONAI Label panel's script, with what takes its place.
PANEL_MENDS = {
    "strategy: 'random',": "strategy: 'auto',",
    "onChange: this.onChangeStrategy,": "onChange: event => this.setState({ strategy: event.target.value }),",
    # The panel cannot submit, so under a name it would be handed its reserved case for ever.
    "next_sample(strategy, params);": "next_sample(strategy, { ...params, client_id: 'ohif' });",
    # With no case left, it offers to open the study "undefined".
    "this.uiModelService.show({": """
        if (!response.data.id) return this.notification.show({ title: 'No sample', message: response.data.reason });
        this.uiModelService.show({""",
    # Clicks go on from the mask that this id was shown, which must be the one on this page.
    "params.restore_label_idx = false;": """
        params.restore_label_idx = false;
        params.client_id = window.stockPanelId ??= `ohif-${Math.random().toString(36).slice(2)}`;""",
    # In a low window, the lower labels are out of reach.
    'className: "monaiLabelPanel"': (
        'className: "monaiLabelPanel",'
        "style: { maxHeight: 'calc(100vh - 100px)', overflowY: 'auto', position: 'relative' }"
    ),
    # Without a label, points are sent under the name "null".
    "clickPoints[currentLabel] = manager.saveAnnotations(": """
        if (!currentLabel) return this.notification.show({ title: 'No label', message: 'Pick a label, then click.' });
        clickPoints[currentLabel] = manager.saveAnnotations(""",
    # Another tool's annotation, with no point beside it, jams the Run button.
    "clickPoints[label][uid]['ProbeMONAILabel'];": "clickPoints[label][uid]['ProbeMONAILabel'] ?? [];",
    # The options outlive a request, and would bring back points that were cleared.
    "params['background'] = [];": "for (const label of ['background', ...info.labels]) params[label] = [];",
    # It keeps only the classes that were clicked on, and takes `background` for one of the model's.
    "this.props.updateView(response, model, label_names, true, label_class_unknown, sidx);": (
        "this.props.updateView(response, model, info.modelLabelNames[model]);"
    ),
}
TOOLS_MENDS = {
    # The brush is an ellipsoid along the patient's axes. On an oblique slice it is narrow, or a line with gaps.
    "operationData.isInObject = createPointInEllipse({": """
        const normal = viewport.getCamera().viewPlaneNormal;
        const distanceInPlane = (point) => {
            const [x, y, z] = [point[0] - center[0], point[1] - center[1], point[2] - center[2]];
            return Math.sqrt(Math.max(0, x * x + y * y + z * z - (x * normal[0] + y * normal[1] + z * normal[2]) ** 2));
        };
        const radius = distanceInPlane(points[0]), isInOneSlice = boundsIJK.some(([low, high]) => low === high);
        operationData.isInObject = isInOneSlice ? (point) => distanceInPlane(point) <= radius : createPointInEllipse({
    """,
}
CHUNK_MENDS = {PANEL_SCRIPT: PANEL_MENDS, TOOLS_SCRIPT: TOOLS_MENDS}
CHUNK_QUERIES = json.dumps({script.partition(".")[0]: _query_for(mends) for script, mends in CHUNK_MENDS.items()})
MENDS = {
    **CHUNK_MENDS,
    MAIN_SCRIPT: {
        # The SEG writer sorts the images by position but not the mask's slices, which mirrors most series' masks.
        "return b[0] - a[0];": "return 0;",
        # These modes store in an archive, or name a scan by its UID there. Elsewhere, work in them would be lost.
        "appConfig.loadedModes.push(mode);": """
            if (hasArchive || !["segmentation", "monai-label"].includes(mode.routeName)) {
                appConfig.loadedModes.push(mode);
            }""",
        '}[chunkId] + ".js";': f'}}[chunkId] + ".js" + ({CHUNK_QUERIES}[chunkId] ?? "");',
    },
}


@cache
def _files() -> dict[str, Path]:
    """By address. The app's own take the place of bundled ones."""
    return {
        path.relative_to(folder).as_posix(): path
        for folder in (BUNDLED, OWN)
        for path in folder.rglob("*")
        if path.is_file()
    }


@cache
def _mended(script: Path) -> bytes:
    text = script.read_text(encoding="utf-8")
    for stock, own in MENDS[script.name].items():
        text = text.replace(stock, own)
    return text.encode()


@router.get("/ohif")
@needs(CLINICIAN)
def start_page() -> RedirectResponse:
    return RedirectResponse("/ohif/")


@router.get("/ohif/{address:path}")
@needs(CLINICIAN)
def viewer_file(service: Served, address: str, case: str = "") -> Response:
    if case and not address:
        return RedirectResponse(address_of(service.workspace, case), 303)
    # An address without an extension is one of the viewer's own pages.
    path = _files().get(address if "." in address else "index.html")
    if not path:
        raise NotFound(f"The viewer has no file {address!r}.")
    headers, media_type = {"Content-Security-Policy": POLICY}, MEDIA_TYPES.get(path.suffix)
    if path.name in MENDS:
        return Response(_mended(path), media_type=media_type, headers=headers | {"Cache-Control": "max-age=86400"})
    if path.suffix in (".html", ".css") or path.is_relative_to(OWN):
        # These keep their names from one release to the next.
        text = FROM_OTHER_HOSTS.sub("", path.read_text(encoding="utf-8"))
        text = text.replace(MAIN_SCRIPT, MAIN_SCRIPT + _query_for(MENDS[MAIN_SCRIPT]))
        if path.name == "app-config.js":
            text = f"const hasArchive = {json.dumps(bool(service.workspace.archive))};\n{text}"
        return Response(text, media_type=media_type, headers=headers | {"Cache-Control": "no-cache"})
    return FileResponse(path, media_type=media_type, headers=headers)
