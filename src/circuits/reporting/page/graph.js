"use strict";
// The graph of a circuit. Choosing a node fades all edges but its own and its backups, and lists those.
// Pointing at an edge gives its score. Each edge and node is a trace, which edge_diagram.py makes.
const graph = document.getElementById("graph");
const nodeMenu = document.getElementById("node");
const edgeTable = document.getElementById("edges");
const edgeTip = Object.assign(document.createElement("p"), { className: "tip on-screen", hidden: true });
graph.after(edgeTip);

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

// An edge's `nodes` are its sender, its receiver, and any that it replaces as a backup.
function isOfChosenNode(nodes) {
  return nodeMenu.value === "" || nodes.includes(nodeMenu.value); // It is empty for "all nodes".
}

const unfadedEdges = () => tracesWith(graph, "edge").filter(({ meta }) => isOfChosenNode(meta.edge));

// Shows an edge's score above the pointer. Without an edge, it hides the last one's.
function showScore(edge, event) {
  graph.querySelector(".pointed")?.classList.remove("pointed");
  edgeTip.hidden = !edge;
  if (!edge) return;
  elementOf(graph, edge).classList.add("pointed");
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
  for (const trace of tracesWith(graph, "edge")) elementOf(graph, trace).classList.toggle("faded", !edges.includes(trace));
  for (const trace of tracesWith(graph, "node")) {
    elementOf(graph, trace).classList.toggle("faded", !joined.has(trace.meta.node));
    elementOf(graph, trace).classList.toggle("chosen", trace.meta.node === node);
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
  const node = boxAt(event, "node");
  graph.style.cursor = node ? "pointer" : "";
  showScore(node ? undefined : nearest(event, unfadedEdges(), distanceToLine, MOUSE_REACH), event);
});
graph.addEventListener("mouseleave", () => showScore(undefined));

// A finger that lands just beside a node means that node, and not one of the edges that crowd around it.
graph.addEventListener("pointerup", (event) => {
  if (event.button !== 0) return;
  const isTouch = event.pointerType === "touch";
  const node = boxAt(event, "node");
  const edge = nearest(event, unfadedEdges(), distanceToLine, isTouch ? FINGER_REACH : MOUSE_REACH);
  if (node) choose(nodeMenu, node.meta.node);
  else if (edge) showScore(edge, event);
  else choose(nodeMenu, "");
});

whenChosen(nodeMenu, showChosenNode);
document.getElementById("edges-drawn").addEventListener("change", showChosenNode);
