"use strict";
// A click on a column's heading sorts by it: numbers from the largest, and names from the first. Empty cells come last.
function sortBy(header) {
  const table = header.closest("table"), numeric = header.classList.contains("number");
  const before = header.getAttribute("aria-sort"), descending = before ? before === "ascending" : numeric;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const key = (row) => row.cells[header.cellIndex].dataset.value ?? row.cells[header.cellIndex].textContent;
  const order = numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const rows = [...table.tBodies[0].rows];
  rows.sort((a, b) => (key(a) === "") - (key(b) === "") || (descending ? -1 : 1) * order(key(a), key(b)));
  table.tBodies[0].append(...rows);
  table.closest(".scroll").scrollTop = 0;
}

for (const button of document.querySelectorAll("th button")) {
  button.parentElement.addEventListener("click", () => {
    sortBy(button.parentElement);
    button.focus({ preventScroll: true });
  });
}
