"use strict";
// Every figure as SVG and PNG, and every table as CSV.
function offer(holder, name, makers) {
  const links = Object.assign(document.createElement("p"), { className: "downloads" });
  for (const [format, make] of Object.entries(makers)) {
    const button = Object.assign(document.createElement("button"), { textContent: format.toUpperCase() });
    button.setAttribute("aria-label", `Download ${name.replaceAll("_", " ")} as ${format.toUpperCase()}`);
    button.addEventListener("click", async () => {
      Object.assign(document.createElement("a"), { href: await make(), download: `${name}.${format}` }).click();
    });
    links.append(button);
  }
  holder.append(links);
}

function picture(figure, format) {
  const size = { width: Math.max(figure.clientWidth, 480), height: figure.layout.height, scale: format === "png" ? 3 : 1 };
  const bare = { data: figure.data, layout: { ...figure.layout, updatemenus: [], sliders: [] } };
  return Plotly.toImage(structuredClone(bare), { format, ...size });
}

// Numbers keep all their digits, and an interval gets columns of its own. Text that a spreadsheet would run stays text.
function asCsv(table) {
  const text = (cell) => `"${(cell.querySelector("b") ?? cell).textContent.replace(/^(?=[=+\-@\t\r])/, "'").replaceAll('"', '""')}"`;
  const rows = [...table.tBodies[0].rows].filter((row) => !row.hidden);
  const ranged = (cell) => "low" in (rows[0]?.cells[cell.cellIndex].dataset ?? {});
  const heading = (cell) => [text(cell), ...(ranged(cell) ? ["low", "high"].map((end) => `${cell.textContent} ${end}`) : [])];
  const values = (cell) => [cell.dataset.value ?? text(cell), ...(ranged(cell) ? [cell.dataset.low, cell.dataset.high] : [])];
  const lines = [[...table.tHead.rows[0].cells].flatMap(heading), ...rows.map((row) => [...row.cells].flatMap(values))];
  return URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
}

for (const holder of document.querySelectorAll(".figure")) {
  const figure = holder.firstElementChild;
  const name = figure.dataset.figure ?? (figure.id ? "heads" : "attention");
  offer(holder, name, { svg: () => picture(figure, "svg"), png: () => picture(figure, "png") });
}
for (const table of document.querySelectorAll(".table table")) {
  offer(table.closest(".table"), table.id === "table" ? "heads" : table.id, { csv: () => asCsv(table) });
}
