// Every figure of a pair comes with the page. Its address names the two rows, as #ID,ID.
const { rows, pairs } = JSON.parse(document.getElementById("pair").dataset.figures);
const pickers = all("select"), languages = document.querySelector("#languages table");
const fill = (name, text) => { for (const each of all(`[data-shows="${name}"]`)) each.textContent = text; };

function showLanguages(a, b) {
  for (const row of languages.tBodies[0].rows) {
    const [first, second] = [a, b].map(each => each.recall[row.dataset.language]);
    const difference = first - second, size = Math.abs(difference).toFixed(1);
    const sign = Number(size) ? (difference < 0 ? "−" : "+") : "";
    const [, , ...cells] = row.cells;
    cells[0].textContent = first?.toFixed(1) ?? "–";
    cells[1].textContent = second?.toFixed(1) ?? "–";
    cells[2].textContent = isNaN(difference) ? "–" : sign + size;
    cells[2].dataset.v = isNaN(difference) ? "" : Math.abs(difference);
  }
  languages.dispatchEvent(new Event("change"));
}

function showPair() {
  const [a, b] = pickers.map(picker => picker.selectedIndex).sort((x, y) => x - y);
  document.getElementById("pair").hidden = a === b;
  document.getElementById("same").hidden = a !== b;
  if (a === b) return;
  for (const [side, row] of [["a", rows[a]], ["b", rows[b]]]) {
    for (const field of ["name", "quoted", "value", "interval", "seeds"]) fill(`${side} ${field}`, row[field]);
    document.querySelector(`a[data-shows="${side} name"]`).href = `rows/${row.id}.html`;
  }
  const [difference, interval, p, verdict] = pairs[a][b - a - 1].split("|");
  for (const [name, text] of Object.entries({ difference, interval, p })) fill(name, text);
  for (const each of all("[data-verdict]")) each.hidden = each.dataset.verdict !== verdict;
  if (languages) showLanguages(rows[a], rows[b]);
}

function readAddress() {
  location.hash.slice(1).split(",", 2).forEach((id, n) => {
    if (rows.some(row => row.id === id)) pickers[n].value = id;
  });
  showPair();
}

for (const picker of pickers) {
  picker.addEventListener("change", () => location.replace(`#${pickers.map(each => each.value)}`));
}
addEventListener("hashchange", readAddress);
readAddress();
// The languages that differ most come first, unless Back has brought another order.
if (!languages?.querySelector("[aria-sort]")) languages?.querySelector("thead th:last-child").click();
