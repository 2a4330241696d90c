"use strict";
// Pointing at a token outlines the one that the heads looked at, where that is in view.
for (const passage of document.querySelectorAll("[data-figure=text_passage]")) {
  const own = passage.data.map((trace) => trace.marker.line.width);
  const outline = (curve, widths) =>
    passage.querySelectorAll(".barlayer .point path").forEach((bar, index) => {
      bar.style.stroke = passage.data[curve].marker.line.color;
      bar.style.strokeOpacity = 1;
      bar.style.strokeWidth = `${widths[index]}px`;
    });
  passage.on("plotly_hover", ({ points: [{ curveNumber, pointNumber, customdata }] }) =>
    outline(curveNumber, own[curveNumber].map((_, index) => (index === pointNumber ? 2.6 : index === customdata ? 1.2 : 0))),
  );
  passage.on("plotly_unhover", ({ points: [{ curveNumber }] }) => outline(curveNumber, own[curveNumber]));
}
