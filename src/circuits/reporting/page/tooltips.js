"use strict";
// Plotly lets a tooltip run over the edge of a narrow figure. This moves it back in.
function keepInside(figure) {
  const frame = figure.getBoundingClientRect();
  const shift = (start, end, first, last) => Math.max(first - start, Math.min(0, last - end));
  for (const tip of figure.querySelectorAll(".hovertext")) {
    tip.style.translate = "";
    const box = tip.getBoundingClientRect();
    tip.style.translate = `${shift(box.left, box.right, frame.left, frame.right)}px ${shift(box.top, box.bottom, frame.top, frame.bottom)}px`;
  }
}

for (const figure of document.querySelectorAll(".figure > :first-child")) {
  new MutationObserver(() => keepInside(figure)).observe(figure, { subtree: true, childList: true, attributeFilter: ["transform"] });
}
