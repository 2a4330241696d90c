"use strict";
// In the figure of shaded text, pointing at a token outlines it, and the token that the heads attended to most if that
// is in view. Each passage is a Plotly trace, each token is a bar, and a bar's `customdata` is the attended token's index.
const POINTED_OUTLINE = 2.6; // Pixels.
const ATTENDED_OUTLINE = 1.2; // Pixels.

function setOutlines(figure, traceIndex, widths) {
  figure.querySelectorAll(".barlayer .point path").forEach((bar, tokenIndex) => {
    bar.style.stroke = figure.data[traceIndex].marker.line.color;
    bar.style.strokeOpacity = 1;
    bar.style.strokeWidth = `${widths[tokenIndex]}px`;
  });
}

for (const figure of document.querySelectorAll("[data-figure=text_passage]")) {
  const originalWidths = figure.data.map((trace) => trace.marker.line.width);
  figure.on("plotly_hover", ({ points: [point] }) => {
    const widths = originalWidths[point.curveNumber].map((_, tokenIndex) => {
      if (tokenIndex === point.pointNumber) return POINTED_OUTLINE;
      if (tokenIndex === point.customdata) return ATTENDED_OUTLINE;
      return 0;
    });
    setOutlines(figure, point.curveNumber, widths);
  });
  figure.on("plotly_unhover", ({ points: [point] }) => {
    setOutlines(figure, point.curveNumber, originalWidths[point.curveNumber]);
  });
}
