"use strict";
// Draws each figure of the page from its JSON, which `figure_for_page` in frame.py describes.
// The other scripts use `data`, `drawnFigures`, `draw` and `whenChosen` too.
const data = JSON.parse(document.getElementById("data").textContent);
const drawnFigures = new Map(); // From an element to the figure that it downloads. Plotly gets copies, so this never changes.

// Gives a figure's SVGs a viewBox, so that styles can scale the figure as a whole.
function makeScalable(element) {
  for (const svg of element.querySelectorAll(".main-svg")) {
    svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  }
}

// Draws or redraws a figure in the element. One that has a width keeps its shape, and the others fill the element.
function draw(element, figure, figureToDownload = figure) {
  const isFirstDraw = !drawnFigures.has(element);
  drawnFigures.set(element, figureToDownload);
  const layout = structuredClone({ ...figure.layout, ...figure.onScreen });
  element.style.setProperty("--width", layout.width ?? "");
  element.style.setProperty("--height", layout.height);
  const isScaled = element.classList.contains("scaled"); // Plotly could not tell where a pointer is on such a figure.
  const config = { responsive: !layout.width, staticPlot: isScaled, displayModeBar: false, showTips: false };
  Plotly.react(element, structuredClone(figure.data), layout, config);
  makeScalable(element);
  if (isFirstDraw) {
    element.on("plotly_afterplot", () => makeScalable(element));
    // Plotly never sees a touch, so a swipe scrolls the page. The browser passes a tap on as a mouse's click.
    element.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  }
}

// Calls the function with the menu's value, now and whenever it changes.
function whenChosen(menu, show) {
  menu.addEventListener("change", () => show(menu.value));
  show(menu.value);
}

// Changes a menu's value as the reader would.
function choose(menu, value) {
  menu.value = value;
  menu.dispatchEvent(new Event("change"));
}

for (const element of document.querySelectorAll("[data-figure]")) draw(element, data.figures[element.dataset.figure]);

for (const element of document.querySelectorAll("[data-menu]")) {
  const menu = document.getElementById(element.dataset.menu);
  whenChosen(menu, (name) => {
    draw(element, data.figures[name]);
    for (const { value } of menu.options) {
      const caption = document.querySelector(`[data-caption-of="${value}"]`);
      if (caption) caption.hidden = value !== name;
    }
  });
}
