// The method and set selectors, and the per-image table.
const PAGE_ROWS = 50;
const view = { result: null, firstRow: 0 };
const imageTable = new SortedTable(find("#images"), ["Image", ...data.columns], () => showRows(0));
const classTitles = ["Class", "IoU", "Precision", "Recall", "% of pixels"];
const classTable = new SortedTable(find("#classes"), classTitles, () => showClasses(classTable, view.result), null);
const getSetResults = () => data.results.filter((result) => result.set === find("#set").selectedIndex);

function showOnly(key, index) {
  for (const node of document.querySelectorAll(`[data-${key}]`)) node.hidden = Number(node.dataset[key]) !== index;
}

function selectSet() {
  const method = find("#method").value;
  find("#method").replaceChildren(...getSetResults().map(({ method: name }) => new Option(name, name, false, name === method)));
  showOnly("set", find("#set").selectedIndex);
  selectMethod();
}

function selectMethod() {
  const result = (view.result = getSetResults()[find("#method").selectedIndex]);
  showOnly("result", data.results.indexOf(result));
  for (const section of document.querySelectorAll("[data-gallery]")) {
    const kind = section.dataset.gallery;
    const figures = (result.galleries[kind] ?? []).map((index) => createFigure(result, index));
    section.hidden = !(kind in result.galleries);
    section.querySelector(".gallery").replaceChildren(...(figures.length ? figures : ["There are none."]));
    section.querySelector("h2 small")?.replaceChildren(`(${result.outcomes[kind]?.length})`);
  }
  find("#no-images").hidden = result.hasImages;
  Object.assign(find("#outcome"), { value: "", hidden: !Object.keys(result.outcomes).length });
  if (data.classes) {
    showClasses(classTable, result);
    showConfusion(result);
  }
  showRows(0);
}

function showRows(firstRow) {
  const { result } = view;
  const query = find("#filter").value.toLowerCase();
  const candidates = result.outcomes[find("#outcome").value] ?? [...result.rows.keys()];
  const indices = imageTable.sortIndices(candidates.filter((index) => result.rows[index][0].toLowerCase().includes(query)), result.rows);
  const page = indices.slice(firstRow, firstRow + PAGE_ROWS);
  imageTable.show(page.map((index) => {
    const [name, ...values] = result.rows[index];
    const label = index in result.imageData ? createElement("button", { onclick: () => openZoomDialog(result, index) }, name) : name;
    return [createElement("td", {}, label), ...values.map((value, column) => createNumberCell(formatNumber(value, data.digits[column])))];
  }));
  view.firstRow = firstRow;
  find("#range").textContent = indices.length ? `${firstRow + 1}–${firstRow + page.length} of ${indices.length}` : "No image matches.";
  find("#previous").disabled = firstRow === 0;
  find("#next").disabled = firstRow + PAGE_ROWS >= indices.length;
}

find("#unlabeled").style.background = data.unlabeled;
find("#set").append(...data.sets.map((name) => new Option(name)));
find("#set").onchange = selectSet;
find("#method").onchange = selectMethod;
find("#markers").onchange = (event) => document.body.classList.toggle("markers", event.target.checked);
find("#zoom").oninput = applyZoom;
find("#filter").oninput = find("#outcome").onchange = () => showRows(0);
find("#previous").onclick = () => showRows(view.firstRow - PAGE_ROWS);
find("#next").onclick = () => showRows(view.firstRow + PAGE_ROWS);
selectSet();
