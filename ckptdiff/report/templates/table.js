"use strict";
// Only a page of rows is ever in the document, so the number of tensors hardly matters.
const PAGE = 200;
const element = (id) => document.getElementById(id);
const { columns, rows } = JSON.parse(element("data").textContent);
const table = element("tensors");
const numeric = columns.map((_, n) => rows.some((row) => typeof row[n] === "number"));
const entries = rows.map((row) => ({
  row,
  words: row.filter((cell) => typeof cell === "string").join(" ").toLowerCase(),
}));
let shown = PAGE;

function text(cell) {
  if (typeof cell !== "number") return cell ?? "-";
  return Number.isInteger(cell) ? cell.toLocaleString("en") : String(Number(cell.toPrecision(4)));
}

function draw() {
  const wanted = element("filter").value.toLowerCase().split(/\s+/);
  const matches = entries.filter(({ words }) => wanted.every((word) => words.includes(word)));
  const body = table.tBodies[0];
  body.replaceChildren();
  for (const { row } of matches.slice(0, shown)) {
    const line = body.insertRow();
    row.forEach((value, n) => {
      const cell = line.insertCell();
      cell.textContent = text(value);
      cell.className = numeric[n] ? "number" : "";
    });
  }
  element("count").textContent = `${text(matches.length)} of ${text(rows.length)}`;
  element("more").hidden = matches.length <= shown;
}

function sortBy(header, n) {
  const now = header.getAttribute("aria-sort");
  const down = now ? now === "ascending" : numeric[n];
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", down ? "descending" : "ascending");
  for (const entry of entries) {
    const value = entry.row[n];
    // Padded, so that layers.2 comes before layers.10; a missing number is always last.
    entry.key = numeric[n]
      ? value ?? (down ? -Infinity : Infinity)
      : (value ?? "").replace(/\d+/g, (digits) => digits.padStart(12, "0"));
  }
  entries.sort((a, b) => ((a.key > b.key) - (a.key < b.key)) * (down ? -1 : 1));
  draw();
}

columns.forEach((name, n) => {
  const header = table.tHead.rows[0].appendChild(document.createElement("th"));
  header.className = numeric[n] ? "number" : "";
  header.appendChild(document.createElement("button")).textContent = name;
  header.addEventListener("click", () => sortBy(header, n));
});
element("filter").addEventListener("input", () => { shown = PAGE; draw(); });
element("more").addEventListener("click", () => { shown *= 2; draw(); });
draw();
