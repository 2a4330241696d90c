"use strict";
// In the graph of a circuit, a click on a node selects it in the figure's own menu, which brings its edges forward.
// A second click clears the selection.
const graph = document.querySelector("[data-figure=graph]");

// Returns the name of the node at a point of the screen, or undefined if none is near.
function nodeAt({ clientX, clientY }) {
  // The distance is in widths of the node's marker.
  const distanceTo = (marker) => {
    const box = marker.getBoundingClientRect();
    return Math.hypot(box.x + box.width / 2 - clientX, box.y + box.height / 2 - clientY) / box.width;
  };
  const [nearest] = [...graph.querySelectorAll(".scatterlayer .point")].sort((a, b) => distanceTo(a) - distanceTo(b));
  return distanceTo(nearest) < 0.8 ? nearest.__data__.data : undefined;
}

// A circuit without edges has no graph.
graph?.on("plotly_click", ({ event }) => {
  const { buttons, active } = graph.layout.updatemenus[0];
  const node = nodeAt(event.changedTouches?.[0] ?? event);
  const clicked = buttons.findIndex((button) => button.label === node);
  if (clicked < 0) return;
  const selected = clicked === active ? 0 : clicked; // The menu's first entry selects no node.
  const [traceChanges, traceIndices] = buttons[selected].args;
  Plotly.update(graph, traceChanges, { "updatemenus[0].active": selected }, traceIndices);
});
