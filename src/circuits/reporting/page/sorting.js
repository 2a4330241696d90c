"use strict";
// A click on a column's heading sorts its table: numbers from the largest, and names from the first. A second click
// reverses the order. Empty cells always come last.
function sortBy(header) {
  const table = header.closest("table");
  const isNumeric = header.classList.contains("number");
  const previousOrder = header.getAttribute("aria-sort");
  const descending = previousOrder ? previousOrder === "ascending" : isNumeric;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const valueOf = (row) => row.cells[header.cellIndex].dataset.value ?? row.cells[header.cellIndex].textContent;
  // The collator puts L2H0 before L10H0.
  const compareValues = isNumeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const direction = descending ? -1 : 1;
  const rows = [...table.tBodies[0].rows];
  const emptyRows = rows.filter((row) => valueOf(row) === "");
  const filledRows = rows.filter((row) => valueOf(row) !== "");
  filledRows.sort((a, b) => direction * compareValues(valueOf(a), valueOf(b)));
  table.tBodies[0].append(...filledRows, ...emptyRows);
  table.closest(".scroll").scrollTop = 0;
}

for (const button of document.querySelectorAll("th button")) {
  button.parentElement.addEventListener("click", () => {
    sortBy(button.parentElement);
    button.focus({ preventScroll: true });
  });
}
