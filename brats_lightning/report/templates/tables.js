// A browser keeps <noscript> as text, so a closed table has no DOM nodes until it is opened.
for (const source of document.querySelectorAll("details > noscript")) {
  source.parentElement.addEventListener("toggle", () => (source.outerHTML = source.textContent), { once: true });
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest(".sortable thead th");
  if (!heading) return;
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const cell of heading.parentElement.cells) cell.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";

  const isNumeric = heading.classList.contains("number");
  const collator = new Intl.Collator("en", { numeric: true });
  const body = heading.closest("table").tBodies[0];
  const entries = Array.from(body.rows, (row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, key: isNumeric ? Number(text.replace("inf", "Infinity")) : text };
  });
  // A missing number is last in both directions.
  const compare = isNumeric
    ? (a, b) => Number.isNaN(a) - Number.isNaN(b) || direction * ((a > b) - (a < b))
    : (a, b) => direction * collator.compare(a, b);
  entries.sort((a, b) => compare(a.key, b.key));
  body.replaceChildren();
  body.append(...entries.map(({ row }) => row));
});
