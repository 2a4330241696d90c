"use strict";
// Shows the scores and attention patterns of the head that is chosen: from its menu, on the map, or in the table.
// A head's index counts through the layers: layer * headsPerLayer + head.
const [nLayers, headsPerLayer] = data.shape;
const headMap = document.getElementById("map");
const headMenu = document.getElementById("head");
const headTable = document.getElementById("heads");
const scoreTable = document.getElementById("scores");

function outlineChosenHead() {
  const x = headMenu.value % headsPerLayer;
  const y = Math.floor(headMenu.value / headsPerLayer);
  const line = { color: data.ink, width: 2.5 };
  Plotly.relayout(headMap, { shapes: [{ type: "rect", x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line }] });
}

// Returns the index of the head under the pointer, or undefined. Plotly's own click names the point of its last
// tooltip, which lags behind quick taps.
function headAt({ clientX, clientY }) {
  const cells = headMap.querySelector(".hm image").getBoundingClientRect();
  const head = Math.floor(((clientX - cells.left) / cells.width) * headsPerLayer);
  const layer = Math.floor(((clientY - cells.top) / cells.height) * nLayers);
  if (head < 0 || head >= headsPerLayer || layer < 0 || layer >= nLayers) return undefined;
  return layer * headsPerLayer + head;
}

function formatScore(value) {
  return value == null ? "–" : value.toFixed(2).replace("-0.00", "0.00");
}

// Fills one row of the table of the chosen head's scores, and hides it if the head lacks that score.
function fillScoreRow(row, head) {
  const score = row.dataset.score;
  const [value, low, high, baseline] = ["", "_low", "_high", "_null"].map((suffix) => head[score + suffix]);
  const [, valueCell, baselineCell] = row.cells;
  const [valueText, intervalText] = valueCell.children;
  valueText.textContent = formatScore(value);
  intervalText.textContent = low == null ? "" : `(${formatScore(low)} to ${formatScore(high)})`;
  Object.assign(valueCell.dataset, { value: value ?? "", low: low ?? "", high: high ?? "" });
  baselineCell.textContent = formatScore(baseline);
  baselineCell.dataset.value = baseline ?? "";
  row.hidden = value === undefined;
}

whenChosen(headMenu, (index) => {
  const head = data.heads[index];
  document.getElementById("chosen").textContent = head.heading;
  document.getElementById("meaning").textContent = head.description;
  for (const row of scoreTable.tBodies[0].rows) fillScoreRow(row, head);
  scoreTable.dataset.name = `${head.head} scores`;
  outlineChosenHead();
});
document.getElementById("colouring").addEventListener("change", outlineChosenHead);

headMap.addEventListener("click", (event) => {
  const index = headAt(event);
  if (headMenu.querySelector(`option[value="${index}"]`)) choose(headMenu, index);
});
headTable.tBodies[0].addEventListener("click", ({ target }) => {
  choose(headMenu, target.closest("tr").dataset.index);
  const heading = document.getElementById("chosen");
  heading.focus({ preventScroll: true });
  heading.scrollIntoView();
});
sortBy([...headTable.tHead.rows[0].cells].find((header) => header.textContent === "induction"));
