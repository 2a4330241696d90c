"use strict";
// A click on a node chooses it in the figure's own menu, and a second click lets it go.
const graph = document.querySelector("[data-figure=graph]");

function nodeAt({ clientX, clientY }) {
  const away = (mark) => {
    const box = mark.getBoundingClientRect();
    return Math.hypot(box.x + box.width / 2 - clientX, box.y + box.height / 2 - clientY) / box.width;
  };
  const [nearest] = [...graph.querySelectorAll(".scatterlayer .point")].sort((a, b) => away(a) - away(b));
  return away(nearest) < 0.8 ? nearest.__data__.data : undefined;
}

graph?.on("plotly_click", ({ event }) => {
  const { buttons, active } = graph.layout.updatemenus[0];
  const node = nodeAt(event.changedTouches?.[0] ?? event);
  const clicked = buttons.findIndex((button) => button.label === node);
  if (clicked < 0) return;
  const chosen = clicked === active ? 0 : clicked;
  const [traces, indices] = buttons[chosen].args;
  Plotly.update(graph, traces, { "updatemenus[0].active": chosen }, indices);
});
