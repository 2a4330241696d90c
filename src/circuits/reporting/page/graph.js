"use strict";
// A click on a node chooses it in the figure's own menu, and a second click lets it go.
const graph = document.querySelector("[data-figure=graph]");
graph?.on("plotly_click", ({ points }) => {
  const { buttons, active } = graph.layout.updatemenus[0];
  const clicked = buttons.findIndex((button) => button.label === points[0].customdata);
  if (clicked < 0) return;
  const chosen = clicked === active ? 0 : clicked;
  const [traces, indices] = buttons[chosen].args;
  Plotly.update(graph, traces, { "updatemenus[0].active": chosen }, indices);
});
