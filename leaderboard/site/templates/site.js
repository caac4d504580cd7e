"use strict";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

const theme = document.getElementById("theme");
const style = document.documentElement.style;
// Browsers may refuse storage to pages opened from disk; the choice then lasts for one page.
try { style.colorScheme = localStorage.getItem("lidbench-theme") ?? ""; } catch {}
theme.hidden = false;
theme.addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
  try { localStorage.setItem("lidbench-theme", style.colorScheme); } catch {}
});

function sortRows(table, header) {
  const current = header.getAttribute("aria-sort");
  const order = current ? (current === "ascending" ? "descending" : "ascending") : header.dataset.first;
  for (const other of all("th[aria-sort]", table)) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", order);
  const keyed = all("tbody tr", table).map(row => {
    const cell = row.cells[header.cellIndex];
    const text = (cell.dataset.v ?? cell.textContent).trim();
    return { row, text, missing: text === "" || text === "–" };
  });
  const compare = (a, b) => Number(a) - Number(b) || a.localeCompare(b, "en", { numeric: true });
  const sign = order === "ascending" ? 1 : -1;
  keyed.sort((a, b) => a.missing - b.missing || sign * compare(a.text, b.text));
  table.tBodies[0].append(...keyed.map(item => item.row));
}

for (const table of all("table[data-sortable], table[data-limit]")) {
  const filter = table.closest(".benchmark")?.querySelector("input");
  const limit = Number(table.dataset.limit ?? 15);
  const more = Object.assign(document.createElement("button"), { type: "button", className: "more" });
  const status = Object.assign(document.createElement("p"), { className: "note", role: "status" });
  (table.closest(".scroll") ?? table).after(more, status);
  let expanded = false;

  const show = () => {
    const words = filter?.value.toLowerCase().split(/\s+/).filter(Boolean) ?? [];
    const rows = all("tbody tr", table);
    const matching = rows.filter(row => {
      const text = all("th, .licence", row).map(cell => cell.textContent).join(" ").toLowerCase();
      return words.every(word => text.includes(word));
    });
    // A button that would reveal a row or two takes as much room as they do.
    more.hidden = matching.length <= limit + 2;
    const visible = new Set(expanded || more.hidden ? matching : matching.slice(0, limit));
    for (const row of rows) row.hidden = !visible.has(row);
    more.textContent = expanded ? "Show fewer" : `Show all ${matching.length}`;
    more.ariaExpanded = expanded;
    status.hidden = !words.length;
    status.textContent = `${matching.length} of ${rows.length} rows match.`;
  };
  more.addEventListener("click", () => { expanded = !expanded; show(); });
  for (const header of all("th[data-first]", table)) {
    header.addEventListener("click", () => { sortRows(table, header); show(); });
  }
  if (filter) {
    filter.hidden = false;
    filter.addEventListener("input", show);
  }
  show();
}
