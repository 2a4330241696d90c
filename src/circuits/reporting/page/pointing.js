"use strict";
// Finds what a pointer is near, on a figure that is scaled as a whole. Its traces' coordinates are pixels of the figure
// at its own size, and a box is [left, top, right, bottom].
const MOUSE_REACH = 5; // Pixels of the screen.
const FINGER_REACH = 14;

const tracesWith = (plot, key) => drawnFigures.get(plot).data.filter((trace) => trace.meta?.[key]);
const elementOf = (plot, trace) => plot.querySelector(".scatterlayer").children[drawnFigures.get(plot).data.indexOf(trace)];

function distanceToBox({ x, y }, [left, top, right, bottom]) {
  return Math.hypot(Math.max(left - x, 0, x - right), Math.max(top - y, 0, y - bottom));
}

// Returns the item that is nearest to the pointer, or undefined if none is within so many pixels of the screen.
function nearest(event, items, distanceTo, reach) {
  const toScreen = event.currentTarget.querySelector(".scatterlayer").getScreenCTM();
  const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(toScreen.inverse());
  point.x += drawnFigures.get(event.currentTarget).layout.xaxis.range[0]; // An axis may start left of zero.
  const distances = items.map((item) => distanceTo(point, item) * toScreen.a);
  const least = Math.min(...distances);
  return least <= reach ? items[distances.indexOf(least)] : undefined;
}

// Returns the trace with this key in its `meta` whose box is under the pointer. A finger may land just beside it.
function boxAt(event, key) {
  const reach = event.pointerType === "touch" ? FINGER_REACH / 2 : 0;
  return nearest(event, tracesWith(event.currentTarget, key), (point, { meta }) => distanceToBox(point, meta.box), reach);
}
