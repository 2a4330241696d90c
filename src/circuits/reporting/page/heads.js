"use strict";
// The head that is chosen, on the map or in the table, and its panel.
const [map, colouring, table] = ["map", "colouring", "table"].map((id) => document.getElementById(id));
let chosen = data.first;

function drawMap() {
  const x = chosen % data.headsPerLayer, y = Math.floor(chosen / data.headsPerLayer);
  const outline = { type: "rect", x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line: { color: data.ink, width: 2.5 } };
  return draw(map, data.maps[colouring.value], { shapes: [outline] });
}

function role(head) {
  if (!head.role) return "";
  return data.confirmed ? ` Its role in the circuit: it ${head.role}.` : ` It is only a ${head.role}: the checks did not confirm that.`;
}

function show(index) {
  chosen = index;
  const head = data.heads[index];
  const number = (value) => (value == null ? "–" : value.toFixed(2).replace("-0.00", "0.00"));
  document.getElementById("chosen").textContent = `${head.head}: ${head.label.replace("_", " ")}`;
  document.getElementById("meaning").textContent =
    data.meanings[head.label].replace("{offset}", head.offset) +
    role(head) +
    (head.out_of_reach ? " Its window is too short to reach the earlier copy." : "");
  for (const row of document.querySelectorAll("[data-score]")) {
    const [value, low, high, base] = ["", "_low", "_high", "_null"].map((end) => head[row.dataset.score + end]);
    const cells = [number(value), low == null ? "–" : `${number(low)} to ${number(high)}`, number(base)];
    cells.forEach((text, column) => (row.cells[column + 1].textContent = text));
    [row.cells[1].dataset.value, row.cells[3].dataset.value, row.hidden] = [value ?? "", base ?? "", value === undefined];
  }
  document.querySelectorAll(".view").forEach((element, at) => drawPattern(element, data.views[at], index));
  return drawMap();
}

show(chosen).then(() => map.on("plotly_click", ({ points }) => show(points[0].y * data.headsPerLayer + points[0].x)));
colouring.addEventListener("change", drawMap);
table.tBodies[0].addEventListener("click", ({ target }) => {
  show(Number(target.closest("tr").dataset.index));
  document.getElementById("detail").scrollIntoView();
});
sortBy([...table.tHead.rows[0].cells].find((header) => header.textContent === "induction"));
