"use strict";
// Draws each figure of the page from its JSON. The other scripts use `data` and `draw` too.
const data = JSON.parse(document.getElementById("data").textContent);

// Gives a figure's SVGs a viewBox, so that in print the figure is scaled to the paper as a whole.
function makeScalable(element) {
  for (const svg of element.querySelectorAll(".main-svg")) {
    svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  }
}

// Draws or redraws a Plotly figure in the element, with changes to its layout. The promise resolves when it is drawn.
function draw(element, figure, layout = {}) {
  const isFirstDraw = !element.data;
  element.style.height = `${layout.height ?? figure.layout.height}px`;
  const config = { responsive: true, displayModeBar: false, showSendToCloud: false, showTips: false };
  const drawn = Plotly.react(element, figure.data, { ...figure.layout, ...layout }, config);
  if (isFirstDraw) element.on("plotly_afterplot", () => makeScalable(element));
  return drawn.then(() => makeScalable(element));
}

for (const element of document.querySelectorAll("[data-figure]")) draw(element, data.figures[element.dataset.figure]);
