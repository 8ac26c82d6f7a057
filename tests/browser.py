"""OHIF in headless Chromium, worked with the mouse as an annotator would."""

import io
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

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


@contextmanager
def chromium():
    """One profile, so that the viewer's scripts are compiled once."""
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=PROGRAM, args=FLAGS) as browser:
        context = browser.new_context(viewport={"width": 1000, "height": 640})
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        yield context


class Viewer:
    """A tab. Each question that the page asks is kept in `questions`, and gets the next of `answers`, or no."""

    def __init__(self, context, url):
        self.page, self.url = context.new_page(), url
        self.questions, self.answers, self.requests = [], [], []
        self.page.on("dialog", self._answer)
        self.page.on("request", lambda request: self.requests.append(request.url))

    def _answer(self, dialog):
        self.questions.append(dialog.message or dialog.type)
        dialog.accept() if self.answers and self.answers.pop(0) else dialog.dismiss()

    def open(self, mode="", study=None, series=None):
        query = f"?StudyInstanceUIDs={study}" if study else ""
        self.page.goto(f"{self.url}/ohif/{mode}{query}" + (f"&initialSeriesInstanceUID={series}" if series else ""))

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

    def next_case(self, task):
        self.part("wanted").locator("option", has_text=task).wait_for(state="attached")
        self.part("wanted").select_option(task)
        return self.do("Next case")

    @property
    def segments(self):
        return self.page.locator("[data-cy=data-row]")

    @property
    def slice_number(self):
        return self.page.locator("[data-cy=viewport-overlay-bottom-right]")

    def segment_names(self):
        self.segments.first.wait_for()
        return [text.split()[1] for text in self.segments.all_inner_texts()]

    def rename_segment(self, name):
        self.segments.hover()
        self.segments.locator("[aria-haspopup=menu]").click()
        self.page.get_by_role("menuitem", name="Rename").click()
        self._fill_in(name)
        expect(self.segments).to_contain_text(name)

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

    def drag(self, start, end):
        """Between two RAS points of the slice on show."""
        box, matrix = self._placement()
        first, last = (
            np.linalg.lstsq(matrix[:, :2], point - matrix[:, 2], rcond=None)[0] + [box["x"], box["y"]]
            for point in (start, end)
        )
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
