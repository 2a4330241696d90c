"use strict";
const [map, colouring, table] = ["map", "colouring", "table"].map((id) => document.getElementById(id));
let chosen = data.first;

function drawMap() {
  const x = chosen % data.headsPerLayer, y = Math.floor(chosen / data.headsPerLayer);
  const outline = { type: "rect", x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line: { color: data.ink, width: 2.5 } };
  return draw(map, data.maps[colouring.value], { shapes: [outline] });
}

function drawPattern(element, view, colour) {
  view.bytes ??= atob(view.cells);
  let at = (chosen * view.size * (view.size + 1)) / 2;
  const positions = [...Array(view.size).keys()];
  const z = positions.map((query) => positions.map((key) => (key <= query ? view.bytes.charCodeAt(at++) / 255 : null)));
  const trace = view.figure.data[0];
  const layout = { ...view.figure.layout, height: Math.min(element.clientWidth, 520) };
  draw(element, { data: [{ ...trace, z, colorscale: [trace.colorscale[0], [1, colour]] }], layout });
}

function show(index) {
  chosen = index;
  const head = data.heads[index];
  const number = (value) => (value == null ? "–" : value.toFixed(2).replace("-0.00", "0.00"));
  document.getElementById("chosen").textContent = `${head.head}: ${head.label.replace("_", " ")}`;
  document.getElementById("meaning").textContent =
    data.meanings[head.label].replace("{offset}", head.offset) +
    (head.role ? ` In the tested circuit, it ${head.role}.` : "") +
    (head.out_of_reach ? " Its window is too short to reach the earlier copy." : "");
  for (const row of document.getElementById("scores").rows) {
    const [value, low, high, base] = ["", "_low", "_high", "_null"].map((end) => head[row.dataset.score + end]);
    const cells = [number(value), low == null ? "–" : `${number(low)} to ${number(high)}`, number(base)];
    cells.forEach((text, column) => (row.cells[column + 1].textContent = text));
  }
  document.querySelectorAll(".view").forEach((element, i) => drawPattern(element, data.views[i], data.colours[head.label]));
  return drawMap();
}

function sortBy(header) {
  const descending = header.getAttribute("aria-sort") !== "descending";
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const cell = (row) => row.cells[header.cellIndex];
  const key = (row) => cell(row).dataset.value ?? cell(row).textContent;
  const order = (a, b) => ("value" in cell(a).dataset ? key(b) - key(a) : key(a).localeCompare(key(b)));
  const rows = [...table.tBodies[0].rows].sort((a, b) => (key(a) === "") - (key(b) === "") || (descending ? 1 : -1) * order(a, b));
  table.tBodies[0].append(...rows);
}

show(chosen).then(() => map.on("plotly_click", ({ points }) => show(points[0].y * data.headsPerLayer + points[0].x)));
colouring.addEventListener("change", drawMap);
table.addEventListener("click", ({ target }) => {
  if (target.closest("th")) return sortBy(target.closest("th"));
  if (!target.closest("td")) return;
  show(Number(target.closest("tr").dataset.index));
  document.getElementById("detail").scrollIntoView();
});
sortBy([...table.tHead.rows[0].cells].find((header) => header.textContent === "induction"));
