// Moving OHIF's stack viewports: to a slice, and to the place and zoom of another.

import { centreOf, nearest } from "./grid.js";

const FRAME_PATIENCE_MILLISECONDS = 15000;

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** The camera is fitted to the first frame that arrives. Before that, its zoom means nothing. */
export const hasCamera = (viewport) => viewport?.type === "stack" && Boolean(viewport.getCornerstoneImage());

/** Waits until a stack shows the slice that it was sent to, or until the frame seems lost. */
export async function frameShown(viewport) {
  const deadline = Date.now() + FRAME_PATIENCE_MILLISECONDS;
  const isWaiting = () =>
    !viewport.isDisabled && viewport.getCornerstoneImage()?.imageId !== viewport.getCurrentImageId();
  while (viewport.type === "stack" && isWaiting() && Date.now() < deadline) await pause(20);
}

/** Goes to a slice once the camera is set. A jump before that would drop the frame that it is to be fitted to. */
export async function jumpTo(viewport, imageIndex) {
  if (!hasCamera(viewport)) await frameShown(viewport);
  // Put off, the jump would leave OHIF's slice number behind.
  if (!viewport.isDisabled) viewport.scroll(imageIndex - viewport.getTargetImageIdIndex(), false);
}

export const placeOf = (viewport) => ({
  point: centreOf(viewport.getCurrentImageId()),
  view: viewport.getViewPresentation({ zoom: true, pan: true }),
});

export async function goTo(viewport, { point, view }) {
  await jumpTo(viewport, nearest(viewport.getImageIds(), point));
  if (viewport.isDisabled || !hasCamera(viewport)) return;
  viewport.setViewPresentation(view);
  viewport.render();
}
