"use strict";
// Plotly lets a tooltip run over the edge of a narrow figure. This script moves it back in.

// Returns the smallest shift that moves [start, end] into [min, max]. If it does not fit, its start stays in view.
function shiftInto(start, end, min, max) {
  return Math.max(min - start, Math.min(0, max - end));
}

function keepTooltipsInside(figure) {
  const frame = figure.getBoundingClientRect();
  for (const tooltip of figure.querySelectorAll(".hovertext")) {
    tooltip.style.translate = "";
    const box = tooltip.getBoundingClientRect();
    const x = shiftInto(box.left, box.right, frame.left, frame.right);
    const y = shiftInto(box.top, box.bottom, frame.top, frame.bottom);
    tooltip.style.translate = `${x}px ${y}px`;
  }
}

for (const figure of document.querySelectorAll(".plot")) {
  const observer = new MutationObserver(() => keepTooltipsInside(figure));
  observer.observe(figure, { subtree: true, childList: true, attributeFilter: ["transform"] });
}
