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

// The view lives in the history entry, because Back loads a page from disk anew.
const view = history.state ?? {};
// After every event that changes it, and after a link within the page has emptied the entry.
for (const event of ["click", "input", "popstate"]) addEventListener(event, () => history.replaceState(view, ""));

/* The ids of the rows that `query` asks for, given each row's terms as "key=value". A row needs
   every word, except that words which name different values of one key are alternatives. */
function rowsMatching(query, termsOf) {
  const words = query.toLowerCase().split(/[\s,()]+/).filter(Boolean);
  const terms = [...new Set(Object.values(termsOf).flat())];
  const keyOf = term => term.split("=")[0];
  const areAlternatives = (a, b) => {
    if (a.includes(b) || b.includes(a)) return true;
    const [withA, withB] = [a, b].map(word => terms.filter(term => term.includes(word)));
    const shareKey = withA.some(term => withB.some(other => keyOf(term) === keyOf(other)));
    return shareKey && !withA.some(term => withB.includes(term));
  };
  const needs = words.map(word => words.filter(other => areAlternatives(word, other)));
  const fits = own => needs.every(any => any.some(word => own.some(term => term.includes(word))));
  return new Set(Object.keys(termsOf).filter(id => fits(termsOf[id])));
}

function sorted(rows, column, order) {
  const keyed = rows.map(row => {
    const cell = row.cells[column];
    const text = (cell.dataset.v ?? cell.textContent).trim();
    return { row, text, missing: text === "" || text === "–" };
  });
  const compare = (a, b) => Number(a) - Number(b) || a.localeCompare(b, "en", { numeric: true });
  const sign = order === "ascending" ? 1 : -1;
  keyed.sort((a, b) => a.missing - b.missing || sign * compare(a.text, b.text));
  return keyed.map(item => item.row);
}

/* Sorts, filters and folds a table, and does so again on its "change" event. */
function control(table, state) {
  const headers = all("thead th", table), rows = all("tbody tr", table);
  const limit = Number(table.dataset.limit ?? 15);
  const more = Object.assign(document.createElement("button"), { type: "button", className: "more" });
  const status = Object.assign(document.createElement("p"), { className: "note", role: "status" });
  (table.closest(".scroll") ?? table).after(more, status);

  const show = () => {
    const filter = filters.get(table.closest(".benchmark"));
    let ordered = rows;
    if (headers[state.column]) {
      for (const header of headers) header.ariaSort = header.cellIndex === state.column ? state.order : null;
      table.tBodies[0].append(...(ordered = sorted(rows, state.column, state.order)));
    }
    for (const row of rows) row.hidden = filter ? !filter.ids.has(row.dataset.row) : false;
    const matching = ordered.filter(row => !row.hidden);
    // A button that would reveal a row or two takes as much room as they do.
    more.hidden = matching.length <= limit + 2;
    matching.forEach((row, n) => row.classList.toggle("folded", n >= limit && !more.hidden && !state.expanded));
    more.textContent = state.expanded ? "Show fewer" : `Show all ${matching.length}`;
    more.ariaExpanded = Boolean(state.expanded);
    status.hidden = !filter?.query;
    status.textContent = filter?.query ? `${matching.length} of ${rows.length} rows match “${filter.query}”.` : "";
  };
  const change = changes => { Object.assign(state, changes); show(); };
  more.addEventListener("click", () => {
    change({ expanded: !state.expanded });
    if (!state.expanded) more.scrollIntoView({ block: "center" });
  });
  for (const header of all("th[data-first]", table)) {
    header.addEventListener("click", () => {
      const order = { ascending: "descending", descending: "ascending" }[header.ariaSort];
      change({ column: header.cellIndex, order: order ?? header.dataset.first });
    });
  }
  table.addEventListener("change", show);
  show();
}

const filters = new Map();
for (const input of all("input[data-terms]")) {
  const section = input.closest(".benchmark"), key = `filter ${section.id}`;
  const termsOf = JSON.parse(input.dataset.terms.toLowerCase());
  const apply = () => {
    filters.set(section, { query: input.value.trim(), ids: rowsMatching(input.value, termsOf) });
    for (const table of all("table", section)) table.dispatchEvent(new Event("change"));
  };
  input.hidden = false;
  input.value = view[key] ?? "";
  input.addEventListener("input", () => { view[key] = input.value; apply(); });
  apply();
}
all("table[data-sortable], table[data-limit]").forEach((table, n) => control(table, view[`table ${n}`] ??= {}));

// What the styles for paper, phones and narrow windows need to know of a table.
for (const table of all(".scroll table")) table.style.setProperty("--columns", table.rows[0]?.cells.length);
const rankings = all("table.ranking");
for (const table of rankings) {
  const labels = all("thead th", table).map(header => header.textContent);
  for (const cell of all("td", table)) cell.dataset.label = labels[cell.cellIndex];
  table.classList.add("labelled");
}
function tighten() {
  for (const table of rankings) table.classList.remove("tight");
  const wide = rankings.filter(table => table.offsetWidth > table.parentElement.offsetWidth);
  for (const table of wide) table.classList.add("tight");
}
addEventListener("resize", tighten);
tighten();
