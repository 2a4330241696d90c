"use strict";
// One head's attention, unpacked from a view's bytes.
function drawPattern(element, view, index) {
  view.bytes ??= atob(view.cells);
  let at = (index * view.size * (view.size + 1)) / 2;
  const positions = [...Array(view.size).keys()], head = data.heads[index], [trace] = view.figure.data;
  const z = positions.map((query) => positions.map((key) => (key <= query ? view.bytes.charCodeAt(at++) / 255 : null)));
  const colorscale = [trace.colorscale[0], [1, data.colours[head.label]]];
  // On a phone the scale goes above the picture, which needs the width. At y = 1, plotly would push the title out.
  const narrow = element.clientWidth < 500, { layout } = view.figure;
  const colorbar = narrow ? { orientation: "h", thickness: 8, outlinewidth: 0, y: 0.999, yanchor: "bottom" } : trace.colorbar;
  return draw(element, { data: [{ ...trace, z, colorscale, colorbar }], layout }, {
    height: Math.min(element.clientWidth, 760) + (narrow ? 70 : -30),
    margin: { ...layout.margin, t: narrow ? 72 : 30 },
    title: { text: `Attention of ${head.head}`, font: { size: 14 } },
    dragmode: matchMedia("(pointer: fine)").matches && "zoom",
    uirevision: "kept",
  });
}
