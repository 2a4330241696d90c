"use strict";
// Adds buttons that download each figure as SVG or PNG, and each table as CSV.

// `urlMakers` has a function for each file format, which returns the file as a URL.
function addDownloadButtons(container, name, urlMakers) {
  const buttons = Object.assign(document.createElement("p"), { className: "downloads" });
  for (const [format, makeUrl] of Object.entries(urlMakers)) {
    const button = Object.assign(document.createElement("button"), { textContent: format.toUpperCase() });
    button.setAttribute("aria-label", `Download ${name.replaceAll("_", " ")} as ${format.toUpperCase()}`);
    button.addEventListener("click", async () => {
      const link = Object.assign(document.createElement("a"), { href: await makeUrl(), download: `${name}.${format}` });
      link.click();
    });
    buttons.append(button);
  }
  container.append(buttons);
}

// Renders a figure without its menus and sliders, and at least 480 pixels wide, even on a phone.
function imageUrl(figure, format) {
  const size = { width: Math.max(figure.clientWidth, 480), height: figure.layout.height, scale: format === "png" ? 3 : 1 };
  const withoutControls = { data: figure.data, layout: { ...figure.layout, updatemenus: [], sliders: [] } };
  return Plotly.toImage(structuredClone(withoutControls), { format, ...size });
}

// Returns a cell's text as a CSV field. A cell with a name in bold and an explanation gives only the name.
function quotedText(cell) {
  const text = (cell.querySelector("b") ?? cell).textContent;
  const isFormula = /^[=+\-@\t\r]/.test(text); // A spreadsheet would run it, unless an apostrophe comes first.
  const safeText = isFormula ? `'${text}` : text;
  return `"${safeText.replaceAll('"', '""')}"`;
}

// Writes a table's visible rows as CSV. Numbers keep all their digits, and an interval gets two columns of its own.
function csvUrl(table) {
  const rows = [...table.tBodies[0].rows].filter((row) => !row.hidden);
  const hasInterval = (cell) => rows.length > 0 && "low" in rows[0].cells[cell.cellIndex].dataset;

  function headerFields(cell) {
    const fields = [quotedText(cell)];
    if (hasInterval(cell)) fields.push(`${cell.textContent} low`, `${cell.textContent} high`);
    return fields;
  }

  function valueFields(cell) {
    const fields = [cell.dataset.value ?? quotedText(cell)];
    if (hasInterval(cell)) fields.push(cell.dataset.low, cell.dataset.high);
    return fields;
  }

  const lines = [[...table.tHead.rows[0].cells].flatMap(headerFields).join(",")];
  for (const row of rows) lines.push([...row.cells].flatMap(valueFields).join(","));
  const byteOrderMark = "\ufeff"; // It tells a spreadsheet that the file is UTF-8.
  return URL.createObjectURL(new Blob([byteOrderMark, lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
}

for (const container of document.querySelectorAll(".figure")) {
  const figure = container.firstElementChild;
  // The map of heads and the attention patterns are drawn by their own scripts, and have no `data-figure`.
  const name = figure.dataset.figure ?? (figure.id === "map" ? "heads" : "attention");
  addDownloadButtons(container, name, { svg: () => imageUrl(figure, "svg"), png: () => imageUrl(figure, "png") });
}
for (const table of document.querySelectorAll(".table table")) {
  const name = table.id === "table" ? "heads" : table.id;
  addDownloadButtons(table.closest(".table"), name, { csv: () => csvUrl(table) });
}
