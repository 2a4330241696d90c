"use strict";
// Draws the page's figures.
const data = JSON.parse(document.getElementById("data").textContent);

// In print, a figure is scaled to the paper as a whole.
function makeScalable(element) {
  for (const svg of element.querySelectorAll(".main-svg")) {
    svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  }
}

function draw(element, figure, layout = {}) {
  const fresh = !element.data;
  element.style.height = `${layout.height ?? figure.layout.height}px`;
  const config = { responsive: true, displayModeBar: false, showSendToCloud: false, showTips: false };
  const drawn = Plotly.react(element, figure.data, { ...figure.layout, ...layout }, config);
  if (fresh) element.on("plotly_afterplot", () => makeScalable(element));
  return drawn.then(() => makeScalable(element));
}

for (const element of document.querySelectorAll("[data-figure]")) draw(element, data.figures[element.dataset.figure]);
