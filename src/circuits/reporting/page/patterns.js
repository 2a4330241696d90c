"use strict";
// Draws the chosen head's attention patterns. A view is one sequence of `size` tokens. Its `cells` hold, in base64, the
// lower triangle of each head's pattern in turn, row by row, with attention from 0 to 1 as a byte from 0 to 255.
// Every token that is drawn has its label. So a narrow screen shows only the first ones, or else scrolls sideways.
const SMALLEST_CELL = 10; // Pixels, which still hold a label.
const LARGEST_CELL = 20;
const MARGIN = { l: 74, r: 1, t: 62, b: 76, autoexpand: false };
const FEWEST_TOKENS = 30; // They hold the whole repeat of the random sequence.
const NARROWEST_FIGURE = 330; // Pixels, which hold the title.

// Returns the start of a head's pattern as [query][key], with null where the key comes after the query.
function unpackPattern(view, headIndex, nTokens) {
  view.bytes ??= atob(view.cells);
  const cellsPerHead = (view.size * (view.size + 1)) / 2;
  let offset = headIndex * cellsPerHead;
  const pattern = [];
  for (let query = 0; query < nTokens; query++) {
    const row = Array(nTokens).fill(null);
    for (let key = 0; key <= query; key++) row[key] = view.bytes.charCodeAt(offset + key) / 255;
    pattern.push(row);
    offset += query + 1;
  }
  return pattern;
}

// Returns how many tokens to draw in a figure of this width: those that fit, and enough to see the head's stripe.
function tokensFor(width, head) {
  const fitting = Math.floor((width - MARGIN.l - MARGIN.r) / SMALLEST_CELL);
  return Math.max(fitting, FEWEST_TOKENS, head.offset + data.rowsPastOffset + 1);
}

// Returns the figure of the first tokens. It is wider than `width` only if the smallest cells need that.
function patternFigure(view, headIndex, nTokens, width) {
  const head = data.heads[headIndex];
  const [empty] = view.figure.data;
  const positions = empty.x.slice(0, nTokens);
  const colorscale = [empty.colorscale[0], [1, data.colours[head.label]]];
  const heatmap = { ...empty, x: positions, y: positions, z: unpackPattern(view, headIndex, nTokens), colorscale };

  const fittingCell = Math.floor((width - MARGIN.l - MARGIN.r) / nTokens);
  const cell = Math.min(LARGEST_CELL, Math.max(SMALLEST_CELL, fittingCell));
  const labels = { labelalias: { ...view.labels }, categoryarray: positions, tickfont: { size: Math.min(11, cell - 1) } };
  const cut = nTokens < view.size ? `: the first ${nTokens} tokens` : "";
  const layout = {
    ...view.figure.layout,
    title: { text: `Attention of ${head.head}${cut}`, subtitle: { text: view.subtitle, font: { size: 12 } } },
    margin: MARGIN,
    width: Math.max(NARROWEST_FIGURE, MARGIN.l + nTokens * cell + MARGIN.r),
    height: MARGIN.t + nTokens * cell + MARGIN.b,
    xaxis: { ...view.figure.layout.xaxis, ...labels },
    yaxis: { ...view.figure.layout.yaxis, ...labels },
  };
  const name = `${head.head} attention on ${view.figure.name}${cut}`;
  return { data: [heatmap], layout, name, fileWidth: layout.width };
}

// The screen gets a figure for its own width, and the download one for the width of a paper.
function drawPattern(figureElement, view) {
  const headIndex = Number(headMenu.value);
  const showAll = figureElement.querySelector("input");
  const widths = [figureElement.querySelector(".sideways").clientWidth, view.figure.fileWidth];
  const usualTokens = (width) => Math.min(view.size, tokensFor(width, data.heads[headIndex]));
  showAll.closest("label").hidden = widths.every((width) => usualTokens(width) === view.size);
  const figureFor = (width) => patternFigure(view, headIndex, showAll.checked ? view.size : usualTokens(width), width);
  draw(figureElement.querySelector(".plot"), ...widths.map(figureFor));
}

document.querySelectorAll(".view").forEach((figureElement, viewIndex) => {
  const redraw = () => drawPattern(figureElement, data.views[viewIndex]);
  whenChosen(headMenu, redraw);
  figureElement.querySelector("input").addEventListener("change", redraw);
  addEventListener("resize", redraw);
});
