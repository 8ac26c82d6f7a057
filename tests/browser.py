"""OHIF in headless Chromium, worked with the mouse as an annotator would."""

import io
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import nibabel as nib
import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support import wait_for

PROGRAM = shutil.which("chromium")
FLAGS = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-quic", "--disable-sync"]
PATIENCE_MILLISECONDS = 240_000
# Between DICOM's axes and NIfTI's, either way.
OTHER_AXES = np.array([-1, -1, 1])
VIEWPORT = (
    "services.cornerstoneViewportService.getCornerstoneViewport(services.viewportGridService.getActiveViewportId())"
)

SLOW_FRAMES = """{
    const { open, send } = XMLHttpRequest.prototype;
    XMLHttpRequest.prototype.open = function (method, address, ...rest) {
        this.isFrame = String(address).includes("/frames/");
        return open.call(this, method, address, ...rest);
    };
    XMLHttpRequest.prototype.send = function (body) {
        const delay = this.isFrame && Number(sessionStorage.frameDelay);
        delay ? setTimeout(() => send.call(this, body), delay) : send.call(this, body);
    };
}"""


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=PROGRAM, args=FLAGS) as browser:
        context = browser.new_context()
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        yield context


class Viewer:
    """A tab. Each question that the page asks is kept in `questions`, and gets the next of `answers`, or no."""

    def __init__(self, context, url):
        self.page, self.url = context.new_page(), url
        self.questions, self.answers, self.requests = [], [], []
        self.page.add_init_script(SLOW_FRAMES)
        self.page.on("dialog", self._answer)
        self.page.on("request", lambda request: self.requests.append(request.url))

    def _answer(self, dialog):
        self.questions.append(dialog.message or dialog.type)
        dialog.accept() if self.answers and self.answers.pop(0) else dialog.dismiss()

    def open(self, mode="", study=None, size=(1000, 640)):
        """OHIF takes long to load, so a tab that has it goes there as the study list's buttons do."""
        address = f"{self.url}/ohif/{mode}" + (f"?StudyInstanceUIDs={study}" if study else "")
        self.page.set_viewport_size({"width": size[0], "height": size[1]})
        if self.page.url.startswith(self.url):
            self.page.evaluate(
                "(to) => { history.pushState(history.state, '', to); dispatchEvent(new PopStateEvent('popstate')); }",
                address,
            )
        else:
            self.page.goto(address)

    def leave(self):
        """For the study list, with no name and no work."""
        self.page.unroute_all()
        self.delay_frames(0)
        self.answers = [True]
        self.open()
        self.page.get_by_text("Study List", exact=True).wait_for()
        self.give_name("")
        self.questions, self.answers = [], []

    def delay_frames(self, milliseconds):
        self.page.evaluate("(delay) => { sessionStorage.frameDelay = delay; }", milliseconds)

    def kept_work(self):
        """How many studies have unsaved work in the browser's database."""
        return self.page.evaluate(
            """async () => {
            if (!(await indexedDB.databases()).some(({ name }) => name === "vessel-tumor")) return 0;
            const done = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
            const database = await done(indexedDB.open("vessel-tumor"));
            const count = await done(database.transaction("unsaved").objectStore("unsaved").count());
            database.close();
            return count; }"""
        )

    def voxel_counts(self):
        """How many voxels of the label on the screen hold each value but 0."""
        counts = self.page.evaluate(
            """() => { const counts = {}, [label] = services.segmentationService.getSegmentations();
            for (const id of label.representationData.Labelmap.imageIds) {
                for (const value of cornerstone.cache.getImage(id).voxelManager.getScalarData()) {
                    if (value) counts[value] = (counts[value] ?? 0) + 1;
                }
            }
            return counts; }"""
        )
        return {int(value): count for value, count in counts.items()}

    def give_name(self, name):
        self.part("name").fill(name)
        self.part("name").blur()

    def part(self, name):
        return self.page.locator(f"#vt-{name}")

    def message(self):
        """What the panel says once it has finished."""
        self.page.wait_for_selector("#vt-panel[aria-busy=false] #vt-message:not(:empty)")
        return self.part("message").inner_text()

    def press(self, name, answer=None):
        self.answers = [answer]
        self.page.get_by_role("button", name=name, exact=True).click()

    def do(self, name, answer=None):
        self.press(name, answer)
        return self.message()

    def next_case(self, task, button="Next case"):
        self.part("wanted").locator("option", has_text=task).wait_for(state="attached")
        self.part("wanted").select_option(task)
        return self.do(button)

    @property
    def segments(self):
        return self.page.locator("[data-cy=data-row]")

    @property
    def slice_number(self):
        return self.page.locator("[data-cy=viewport-overlay-bottom-right]")

    def shown_number(self):
        return int(re.search(r"\((\d+)/", self.slice_number.text_content())[1])

    def listed_slices(self, state):
        return [int(text.split()[0]) for text in self.part("slices").locator(f".{state}").all_inner_texts()]

    def tick(self, number):
        self.page.get_by_label(f"Slice {number} checked").check()

    def segment_names(self):
        self.segments.first.wait_for()
        return [text.split()[1] for text in self.segments.all_inner_texts()]

    def segment_colours(self):
        """Each segment's name with its colour in the viewport, as #rrggbb. Empty until the label is shown there."""
        colours = self.page.evaluate(
            """() => { const { segmentationService: service, viewportGridService: grid } = services;
            const viewportId = grid.getActiveViewportId(), label = service.getActiveSegmentation(viewportId);
            return Object.entries(label?.segments ?? {}).map(([value, segment]) =>
                [segment.label, service.getSegmentColor(viewportId, label.segmentationId, Number(value))]); }"""
        )
        return {name: "#" + bytes(rgba[:3]).hex() for name, rgba in colours}

    def rename_segment(self, name):
        self.segments.hover()
        self.segments.locator("[aria-haspopup=menu]").click()
        self.page.get_by_role("menuitem", name="Rename").click()
        self._fill_in(name)
        expect(self.segments).to_contain_text(name)

    def delete_segment(self, position):
        self.segments.nth(position).hover()
        self.segments.nth(position).locator("[aria-haspopup=menu]").click()
        self.page.get_by_role("menuitem", name="Delete").click()

    def export_seg(self):
        self.page.locator("[aria-haspopup=menu]:has(+ [role=combobox])").click()
        self.page.get_by_text("Export & Download").hover()
        self.page.get_by_text("Export DICOM SEG").click()
        self._fill_in("Correction")

    def _fill_in(self, text):
        dialog = self.page.locator(".react-draggable")
        dialog.locator("input").fill(text)
        dialog.get_by_role("button", name="Save").click()

    def shown_series(self):
        """None until it is on the screen."""
        return self.page.evaluate(
            f"""() => {{ const viewport = window.services?.cornerstoneViewportService.renderingEngine && {VIEWPORT};
            const imageId = viewport?.viewportStatus === "rendered" && viewport.getImageIds()[0];
            return imageId ? cornerstone.metaData.get("instance", imageId).SeriesInstanceUID : null; }}"""
        )

    def shown_sequences(self):
        """The description of the series in each viewport, or None while one is loading."""
        return self.each_viewport("cornerstone.metaData.get('instance', viewport.getImageIds()[0]).SeriesDescription")

    def each_viewport(self, expression):
        return self.page.evaluate(
            f"""() => [...services.viewportGridService.getState().viewports.keys()].map((id) => {{
            const viewport = services.cornerstoneViewportService.getCornerstoneViewport(id);
            return viewport?.viewportStatus === "rendered" ? {expression} : null; }})"""
        )

    def open_case(self, case, size=(1000, 640)):
        """By the link of the web page. A tab that has OHIF goes to where the link leads."""
        link = f"{self.url}/ohif/?{urlencode({'case': case})}"
        if self.page.url.startswith(self.url):
            address = self.page.request.get(link, max_redirects=0).headers["location"]
            self.open(address.removeprefix("/ohif/"), size=size)
        else:
            self.page.set_viewport_size({"width": size[0], "height": size[1]})
            self.page.goto(link)
        self.part("case").wait_for()
        return self.message()

    def show(self, title, series):
        self.press(title)
        wait_for(lambda: self.shown_series() == series)

    def go_to(self, point):
        self.page.evaluate(f"(point) => {VIEWPORT}.jumpToWorld(point)", list(point * OTHER_AXES))

    def centre(self):
        box, matrix = self._placement()
        return matrix @ [box["width"] / 2, box["height"] / 2, 1]

    def _placement(self):
        """The viewport's box on the page, and the matrix from its (x, y, 1) to RAS."""
        box, points = self.page.evaluate(
            f"""() => {{ const viewport = {VIEWPORT};
            const points = [[0, 0], [100, 0], [0, 100]].map((point) => [...viewport.canvasToWorld(point)]);
            return [viewport.canvas.getBoundingClientRect().toJSON(), points]; }}"""
        )
        corner, right, down = np.array(points) * OTHER_AXES
        return box, np.stack([(right - corner) / 100, (down - corner) / 100, corner], axis=1)

    def picture(self):
        """The viewport's pixels on the screen as (n, RGB), and where OHIF says that each lies as (n, RAS)."""
        box, matrix = self._placement()
        self.page.mouse.move(0, 0)
        clip = {key: box[key] for key in ("x", "y", "width", "height")}
        pixels = np.asarray(Image.open(io.BytesIO(self.page.screenshot(clip=clip))).convert("RGB"), int)
        y, x = np.indices(pixels.shape[:2]).reshape(2, -1) + 0.5
        # OHIF writes along the edges.
        inner = (np.minimum(x, box["width"] - x) > 35) & (np.minimum(y, box["height"] - y) > 60)
        return pixels.reshape(-1, 3)[inner], (matrix @ [x, y, np.ones_like(x)]).T[inner]

    def choose_tool(self, name):
        self.page.locator(f"[data-cy={name}]").click()

    def _pixel_of(self, point):
        box, matrix = self._placement()
        return np.linalg.lstsq(matrix[:, :2], point - matrix[:, 2], rcond=None)[0] + [box["x"], box["y"]]

    def click(self, point):
        """Goes to the RAS point's slice, and clicks on it."""
        self.go_to(point)
        self.page.mouse.click(*self._pixel_of(point))

    def drag(self, start, end):
        """Between two RAS points of the slice on show."""
        first, last = self._pixel_of(start), self._pixel_of(end)
        mouse = self.page.mouse
        mouse.move(*first)
        mouse.down()
        # OHIF starts to paint only once the pointer has moved a little.
        mouse.move(*last, steps=3)
        mouse.move(*first, steps=3)
        mouse.up()

    def keep_screenshot(self, name):
        if folder := os.environ.get("VESSEL_TUMOR_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))


class StockPanel:
    """MONAI Label's own panel, connected."""

    def __init__(self, viewer, study):
        self._viewer, self.page = viewer, viewer.page
        viewer.open("monai-label", study, size=(1300, 400))
        self.series = wait_for(viewer.shown_series)
        # In this low window, notices cover the panel, and they stay for as long as the pointer rests on them.
        self.page.add_style_tag(content="[data-sonner-toaster], [data-sonner-toaster] * { pointer-events: none }")
        self.page.locator(".settingsTable button").click()

    def tab(self, title):
        return self.page.locator(".tab", has_text=title)

    def choose(self, title, option):
        self.tab(title).locator(".tab-label").click()
        self.tab(title).locator("select").select_option(option)

    def mark(self, label, point):
        """Only the chosen label's points are drawn."""
        marks = self.page.locator(".svg-layer circle")
        self.tab("Point Prompts").get_by_role("cell", name=label, exact=True).click()
        expect(marks).to_have_count(0)
        self._viewer.click(point)
        marks.first.wait_for(state="attached")

    def run(self, title):
        self.tab(title).get_by_role("button", name="Run").click()

    def mask_after(self, title, values):
        """Runs the tab's model. Gives the mask where OHIF places it, with each segment's value taken from its name."""
        with self.page.expect_console_message(lambda message: "updated the segmentation" in message.text):
            self.run(title)
        shape, corners, marked, names = self.page.evaluate(
            """() => { const { segmentationService: service } = services;
            const { dimensions, imageData, voxelManager } = service.getLabelmapVolume("1");
            const corners = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]].map((at) => [...imageData.indexToWorld(at)]);
            const [marked, names] = [[], []], { segments } = service.getSegmentation("1");
            voxelManager.getCompleteScalarDataArray().forEach((value, at) => {
                if (value) marked.push(at), names.push(segments[value].label);
            });
            return [dimensions, corners, marked.join(" "), names.join(" ")]; }"""
        )
        voxels, affine = np.zeros(np.prod(shape), np.uint8), np.eye(4)
        voxels[list(map(int, marked.split()))] = [values[name] for name in names.split()]
        affine[:3] = (np.array(corners) * OTHER_AXES).T
        affine[:3, :3] -= affine[:3, 3:]
        return nib.Nifti1Image(voxels.reshape(shape, order="F"), affine)
