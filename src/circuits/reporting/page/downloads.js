"use strict";
// Adds buttons that download each figure as SVG or PNG, and each table as CSV. A file's name starts with the model's,
// and with that of the task or text.
const PNG_SCALE = 3; // Pixels in the file for each one on a screen, so that it is sharp in print.

function saveFile(url, name, format) {
  const input = data.input?.replace(/\.\w+$/, "");
  const words = `${data.model ?? ""} ${input ?? ""} ${name}`.match(/[\p{L}\p{N}]+/gu) ?? ["figure"];
  Object.assign(document.createElement("a"), { href: url, download: `${words.join("-")}.${format}` }).click();
}

function addDownloadButtons(container, what, formats, download) {
  const buttons = Object.assign(document.createElement("p"), { className: "downloads on-screen" });
  for (const format of formats) {
    const button = Object.assign(document.createElement("button"), { textContent: format.toUpperCase() });
    button.setAttribute("aria-label", `Download ${what.replaceAll("_", " ")} as ${format.toUpperCase()}`);
    button.addEventListener("click", () => download(format));
    buttons.append(button);
  }
  container.append(buttons);
}

// The file is drawn anew from the figure's JSON, so it has its title, and nothing of the window or of a selection.
async function downloadFigure(figure, format) {
  const size = { width: figure.fileWidth, height: figure.layout.height, scale: format === "png" ? PNG_SCALE : 1 };
  const url = await Plotly.toImage(structuredClone({ data: figure.data, layout: figure.layout }), { format, ...size });
  saveFile(url, figure.name, format);
}

function quoted(text) {
  const isFormula = /^[=+\-@\t\r]/.test(text); // A spreadsheet would run it, unless an apostrophe comes first.
  const safeText = isFormula ? `'${text}` : text;
  return `"${safeText.replaceAll('"', '""')}"`;
}

// Returns a table's visible rows as CSV. Numbers keep all their digits, and an interval gets two columns of its own.
function toCsv(table) {
  const rows = [...table.tBodies[0].rows].filter((row) => !row.hidden);
  const hasInterval = (cell) => rows.length > 0 && "low" in rows[0].cells[cell.cellIndex].dataset;

  function headerFields(cell) {
    const name = cell.textContent;
    return (hasInterval(cell) ? [name, `${name} low`, `${name} high`] : [name]).map(quoted);
  }

  // A cell with a name in bold and an explanation gives only the name. A marked token gets brackets.
  function textOf(cell) {
    const parts = [...(cell.querySelector("b") ?? cell).childNodes];
    return parts.map((part) => (part.nodeName === "MARK" ? `[${part.textContent}]` : part.textContent)).join("");
  }

  function valueFields(cell) {
    const value = cell.dataset.value ?? quoted(textOf(cell));
    return hasInterval(cell) ? [value, cell.dataset.low, cell.dataset.high] : [value];
  }

  const header = [...table.tHead.rows[0].cells].flatMap(headerFields);
  const lines = [header, ...rows.map((row) => [...row.cells].flatMap(valueFields))];
  return lines.map((fields) => `${fields.join(",")}\r\n`).join("");
}

function downloadTable(table) {
  const byteOrderMark = "\ufeff"; // It tells a spreadsheet that the file is UTF-8.
  const file = new Blob([byteOrderMark, toCsv(table)], { type: "text/csv" });
  saveFile(URL.createObjectURL(file), table.dataset.name, "csv");
}

for (const element of document.querySelectorAll(".plot")) {
  const download = (format) => downloadFigure(drawnFigures.get(element), format);
  addDownloadButtons(element.closest(".figure"), element.dataset.figure ?? element.id, ["svg", "png"], download);
}
for (const table of document.querySelectorAll(".table table")) {
  addDownloadButtons(table.closest(".table"), table.id, ["csv"], () => downloadTable(table));
}
