"use strict";
// Draws one head's attention pattern. A view is one sequence of `size` tokens. Its `cells` hold, in base64, the lower
// triangle of each head's pattern in turn, row by row, with attention from 0 to 1 as a byte from 0 to 255.

// Returns a head's pattern as [query][key], with null where the key comes after the query.
function unpackPattern(view, headIndex) {
  view.bytes ??= atob(view.cells);
  const cellsPerHead = (view.size * (view.size + 1)) / 2;
  let offset = headIndex * cellsPerHead;
  const pattern = [];
  for (let query = 0; query < view.size; query++) {
    const row = Array(view.size).fill(null);
    for (let key = 0; key <= query; key++) row[key] = view.bytes.charCodeAt(offset + key) / 255;
    pattern.push(row);
    offset += query + 1;
  }
  return pattern;
}

function drawPattern(element, view, headIndex) {
  const head = data.heads[headIndex];
  const [emptyHeatmap] = view.figure.data;
  const { layout } = view.figure;
  const isNarrow = element.clientWidth < 500;
  // On a phone the colour bar goes above the picture, which needs the width. At y = 1, Plotly would push the title out.
  const colorbarAbove = { orientation: "h", thickness: 8, outlinewidth: 0, y: 0.999, yanchor: "bottom" };
  const heatmap = {
    ...emptyHeatmap,
    z: unpackPattern(view, headIndex),
    colorscale: [emptyHeatmap.colorscale[0], [1, data.colours[head.label]]],
    colorbar: isNarrow ? colorbarAbove : emptyHeatmap.colorbar,
  };
  const hasMouse = matchMedia("(pointer: fine)").matches;
  return draw(element, { data: [heatmap], layout }, {
    height: Math.min(element.clientWidth, 760) + (isNarrow ? 70 : -30),
    margin: { ...layout.margin, t: isNarrow ? 72 : 30 },
    title: { text: `Attention of ${head.head}`, font: { size: 14 } },
    dragmode: hasMouse ? "zoom" : false, // A finger that drags should scroll the page.
    uirevision: "kept", // The zoom stays when another head is selected.
  });
}
