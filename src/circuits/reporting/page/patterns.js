"use strict";
// Draws the chosen head's attention patterns. A view is one sequence of `size` tokens. Its `cells` hold, in base64, the
// lower triangle of each head's pattern in turn, row by row, with attention from 0 to 1 as a byte from 0 to 255.
// Every token that is drawn has its label. So a narrow screen shows only the first ones, or else scrolls sideways.
const SMALLEST_CELL = 10; // Pixels, which still hold a label.
const FILE_CELL = 14; // Pixels, in a download.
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

// Returns the parts of a layout that depend on the size of a cell.
function sizedLayout(view, nTokens, cell) {
  const labels = {
    labelalias: { ...view.labels },
    categoryarray: view.figure.layout.xaxis.categoryarray.slice(0, nTokens),
    tickfont: { size: Math.min(11, cell - 1) },
  };
  return {
    width: Math.max(NARROWEST_FIGURE, MARGIN.l + nTokens * cell + MARGIN.r),
    height: MARGIN.t + nTokens * cell + MARGIN.b,
    xaxis: { ...view.figure.layout.xaxis, ...labels },
    yaxis: { ...view.figure.layout.yaxis, ...labels },
  };
}

function patternFigure(view, headIndex, nTokens, cell) {
  const head = data.heads[headIndex];
  const [empty] = view.figure.data;
  const heatmap = {
    ...empty,
    x: empty.x.slice(0, nTokens),
    y: empty.y.slice(0, nTokens),
    z: unpackPattern(view, headIndex, nTokens),
    colorscale: [empty.colorscale[0], [1, data.colours[head.label]]],
  };
  const cut = nTokens < view.size ? `: the first ${nTokens} tokens` : "";
  const title = { text: `Attention of ${head.head}${cut}`, subtitle: { text: view.subtitle, font: { size: 12 } } };
  const layout = { ...view.figure.layout, ...sizedLayout(view, nTokens, FILE_CELL), title, margin: MARGIN };
  const name = `${head.head} attention on ${view.figure.name}`;
  return { data: [heatmap], layout, name, fileWidth: layout.width, onScreen: sizedLayout(view, nTokens, cell) };
}

function drawPattern(figureElement, view) {
  const headIndex = Number(headMenu.value);
  const room = figureElement.querySelector(".sideways").clientWidth - MARGIN.l - MARGIN.r;
  const tokensForOffset = data.heads[headIndex].offset + data.rowsPastOffset + 1;
  const usualTokens = Math.max(Math.floor(room / SMALLEST_CELL), FEWEST_TOKENS, tokensForOffset);
  const showAll = figureElement.querySelector("input");
  showAll.closest("label").hidden = usualTokens >= view.size;
  const nTokens = showAll.checked ? view.size : Math.min(usualTokens, view.size);
  const cell = Math.min(LARGEST_CELL, Math.max(SMALLEST_CELL, Math.floor(room / nTokens)));
  draw(figureElement.querySelector(".plot"), patternFigure(view, headIndex, nTokens, cell));
}

document.querySelectorAll(".view").forEach((figureElement, viewIndex) => {
  const redraw = () => drawPattern(figureElement, data.views[viewIndex]);
  whenChosen(headMenu, redraw);
  figureElement.querySelector("input").addEventListener("change", redraw);
  addEventListener("resize", redraw);
});
