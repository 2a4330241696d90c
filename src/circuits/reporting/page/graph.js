"use strict";
// The graph of a circuit. Choosing a node fades all edges but its own and its backups, and lists those.
// Pointing at an edge gives its score. Each edge and node is a trace, whose coordinates are pixels of the figure at its
// own size (edge_diagram.py).
const graph = document.getElementById("graph");
const nodeMenu = document.getElementById("node");
const edgeTable = document.getElementById("edges");
const edgeTip = Object.assign(document.createElement("p"), { className: "tip on-screen", hidden: true });
graph.after(edgeTip);
const MOUSE_REACH = 5; // Pixels of the screen.
const FINGER_REACH = 14;

const tracesWith = (key) => drawnFigures.get(graph).data.filter((trace) => trace.meta?.[key]);
const elementOf = (trace) => graph.querySelector(".scatterlayer").children[drawnFigures.get(graph).data.indexOf(trace)];

function distanceToBox({ x, y }, { meta }) {
  const [left, top, right, bottom] = meta.box;
  return Math.hypot(Math.max(left - x, 0, x - right), Math.max(top - y, 0, y - bottom));
}

function distanceToLine({ x, y }, line) {
  let least = Infinity;
  for (let end = 1; end < line.x.length; end++) {
    const [alongX, alongY] = [line.x[end] - line.x[end - 1], line.y[end] - line.y[end - 1]];
    const [toX, toY] = [x - line.x[end - 1], y - line.y[end - 1]];
    const share = Math.min(1, Math.max(0, (toX * alongX + toY * alongY) / (alongX ** 2 + alongY ** 2)));
    least = Math.min(least, Math.hypot(toX - share * alongX, toY - share * alongY));
  }
  return least;
}

// Returns the trace that is nearest to the pointer, or undefined if none is within so many pixels of the screen.
function nearest(event, traces, distanceTo, reach) {
  const toScreen = graph.querySelector(".scatterlayer").getScreenCTM();
  const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(toScreen.inverse());
  const distances = traces.map((trace) => distanceTo(point, trace) * toScreen.a);
  const least = Math.min(...distances);
  return least <= reach ? traces[distances.indexOf(least)] : undefined;
}

// An edge's `nodes` are its sender, its receiver, and any that it replaces as a backup.
function isOfChosenNode(nodes) {
  return nodeMenu.value === "" || nodes.includes(nodeMenu.value); // It is empty for "all nodes".
}

const unfadedEdges = () => tracesWith("edge").filter(({ meta }) => isOfChosenNode(meta.edge));

// Shows an edge's score above the pointer. Without an edge, it hides the last one's.
function showScore(edge, event) {
  graph.querySelector(".pointed")?.classList.remove("pointed");
  edgeTip.hidden = !edge;
  if (!edge) return;
  elementOf(edge).classList.add("pointed");
  edgeTip.textContent = edge.hovertext;
  const frame = graph.getBoundingClientRect();
  const left = event.clientX - frame.left - edgeTip.offsetWidth / 2;
  edgeTip.style.left = `${left + shiftInto(left, left + edgeTip.offsetWidth, 0, frame.width)}px`;
  edgeTip.style.top = `${event.clientY - frame.top - edgeTip.offsetHeight - FINGER_REACH}px`;
}

function showChosenNode() {
  const node = nodeMenu.value;
  const edges = unfadedEdges();
  const joined = new Set(edges.flatMap(({ meta }) => meta.edge.slice(0, 2)));
  for (const trace of tracesWith("edge")) elementOf(trace).classList.toggle("faded", !edges.includes(trace));
  for (const trace of tracesWith("node")) {
    elementOf(trace).classList.toggle("faded", !joined.has(trace.meta.node));
    elementOf(trace).classList.toggle("chosen", trace.meta.node === node);
  }
  showScore(undefined);

  const rows = [...edgeTable.tBodies[0].rows];
  for (const row of rows) row.hidden = !isOfChosenNode(row.dataset.nodes.split(" "));
  const listed = rows.filter((row) => !row.hidden);
  const nBackups = listed.filter((row) => row.classList.contains("backup")).length;
  const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
  let heading = `${node || "The circuit"}: ${count(listed.length - nBackups, "edge")}`;
  if (nBackups) heading += ` and ${count(nBackups, "backup")}`;
  if (edges.length < listed.length) heading += `, of which ${edges.length} drawn`;
  document.getElementById("edges-listed").textContent = heading;
  edgeTable.closest(".beside").classList.toggle("of-one-node", node !== "");
  edgeTable.dataset.name = `edges ${node}`;
}

graph.addEventListener("pointermove", (event) => {
  if (event.pointerType === "touch") return;
  const node = nearest(event, tracesWith("node"), distanceToBox, 0);
  graph.style.cursor = node ? "pointer" : "";
  showScore(node ? undefined : nearest(event, unfadedEdges(), distanceToLine, MOUSE_REACH), event);
});
graph.addEventListener("mouseleave", () => showScore(undefined));

// A finger that lands just beside a node means that node, and not one of the edges that crowd around it.
graph.addEventListener("pointerup", (event) => {
  if (event.button !== 0) return;
  const isTouch = event.pointerType === "touch";
  const node = nearest(event, tracesWith("node"), distanceToBox, isTouch ? FINGER_REACH / 2 : 0);
  const edge = nearest(event, unfadedEdges(), distanceToLine, isTouch ? FINGER_REACH : MOUSE_REACH);
  if (node) choose(nodeMenu, node.meta.node);
  else if (edge) showScore(edge, event);
  else choose(nodeMenu, "");
});

whenChosen(nodeMenu, showChosenNode);
document.getElementById("edges-drawn").addEventListener("change", showChosenNode);
