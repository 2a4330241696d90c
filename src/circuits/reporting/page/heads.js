"use strict";
// Shows the scores and attention patterns of the head that is selected, on the map of heads or in their table.
// A head's index counts through the layers: layer * headsPerLayer + head.
const headMap = document.getElementById("map");
const colourMenu = document.getElementById("colouring");
const headTable = document.getElementById("table");
let selectedIndex = data.first;

// Draws the map of heads in the colours of the menu's score, with an outline around the selected head.
function drawMap() {
  const x = selectedIndex % data.headsPerLayer;
  const y = Math.floor(selectedIndex / data.headsPerLayer);
  const outline = { type: "rect", x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line: { color: data.ink, width: 2.5 } };
  return draw(headMap, data.maps[colourMenu.value], { shapes: [outline] });
}

// Says where a head attends, and what it does in the circuit.
function describeHead(head) {
  let description = data.meanings[head.label].replace("{offset}", head.offset);
  if (head.role && data.confirmed) description += ` Its role in the circuit: it ${head.role}.`;
  else if (head.role) description += ` It is only a ${head.role}: the checks did not confirm that.`;
  if (head.out_of_reach) description += " Its window is too short to reach the earlier copy.";
  return description;
}

function formatScore(value) {
  return value == null ? "–" : value.toFixed(2).replace("-0.00", "0.00");
}

// Fills one row of the table of the selected head's scores, and hides it if the head lacks that score.
function fillScoreRow(row, head) {
  const score = row.dataset.score;
  const value = head[score];
  const low = head[`${score}_low`];
  const high = head[`${score}_high`];
  const baseline = head[`${score}_null`];
  const [, valueCell, intervalCell, baselineCell] = row.cells;
  valueCell.textContent = formatScore(value);
  valueCell.dataset.value = value ?? "";
  intervalCell.textContent = low == null ? "–" : `${formatScore(low)} to ${formatScore(high)}`;
  baselineCell.textContent = formatScore(baseline);
  baselineCell.dataset.value = baseline ?? "";
  row.hidden = value === undefined;
}

function selectHead(index) {
  selectedIndex = index;
  const head = data.heads[index];
  document.getElementById("chosen").textContent = `${head.head}: ${head.label.replace("_", " ")}`;
  document.getElementById("meaning").textContent = describeHead(head);
  for (const row of document.querySelectorAll("[data-score]")) fillScoreRow(row, head);
  document.querySelectorAll(".view").forEach((element, viewIndex) => drawPattern(element, data.views[viewIndex], index));
  return drawMap();
}

selectHead(selectedIndex).then(() => {
  headMap.on("plotly_click", ({ points }) => selectHead(points[0].y * data.headsPerLayer + points[0].x));
});
colourMenu.addEventListener("change", drawMap);
headTable.tBodies[0].addEventListener("click", ({ target }) => {
  selectHead(Number(target.closest("tr").dataset.index));
  document.getElementById("detail").scrollIntoView();
});
sortBy([...headTable.tHead.rows[0].cells].find((header) => header.textContent === "induction"));
