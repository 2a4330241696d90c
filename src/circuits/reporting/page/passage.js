"use strict";
// In the figure of shaded text, pointing at a token outlines it, and the token that the heads attended to most if that
// is in view. Each token is a bar, and a bar's `customdata` is the attended token's index.
const POINTED_OUTLINE = 2.6; // Pixels.
const ATTENDED_OUTLINE = 1.2; // Pixels.

const passage = document.getElementById("passage"); // A study without passages has none.

function setOutlines(widths) {
  passage.querySelectorAll(".barlayer .point path").forEach((bar, tokenIndex) => {
    bar.style.stroke = passage.data[0].marker.line.color;
    bar.style.strokeOpacity = 1;
    bar.style.strokeWidth = `${widths[tokenIndex]}px`;
  });
}

passage?.on("plotly_hover", ({ points: [point] }) => {
  const widths = point.data.x.map((_, tokenIndex) => {
    if (tokenIndex === point.pointNumber) return POINTED_OUTLINE;
    if (tokenIndex === point.customdata) return ATTENDED_OUTLINE;
    return 0;
  });
  setOutlines(widths);
});
passage?.on("plotly_unhover", () => setOutlines(passage.data[0].marker.line.width));
