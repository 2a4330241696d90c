"use strict";
const data = JSON.parse(document.getElementById("data").textContent);

function draw(element, figure, layout = {}) {
  element.style.height = `${figure.layout.height}px`;
  const config = { responsive: true, displayModeBar: false };
  return Plotly.react(element, figure.data, { ...figure.layout, ...layout }, config);
}

for (const element of document.querySelectorAll("[data-figure]")) draw(element, data.figures[element.dataset.figure]);
