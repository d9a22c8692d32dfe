// Per-class scores, the confusion matrix and the legends.
const MAX_NUMBERED_CLASSES = 30; // a larger matrix shows its values only as colors and tooltips
const getClassName = (id) => data.classes[id]?.[0] ?? "no class";
const createSwatch = (id) => createElement("i", { style: `background: ${data.classes[id][1]}` });
const createClassLabel = (id) => createElement("span", { className: "class" }, createSwatch(id), getClassName(id));
const createClassLegend = (ids) => createElement("p", { className: "legend" }, ...ids.filter((id) => data.classes[id]).map(createClassLabel));

function describeConfusion(target, predicted, fraction) {
  return `${(100 * fraction).toFixed(1)}% of the pixels are ${getClassName(target)} predicted as ${getClassName(predicted)}`;
}

function showClasses(table, result) {
  const totalPixels = result.classes.reduce((sum, scores) => sum + scores[3], 0);
  const rows = result.classes.map(([iou, precision, recall, pixels], id) =>
    [getClassName(id), iou, precision, recall, totalPixels ? (100 * pixels) / totalPixels : null]);
  table.show(table.sortIndices([...rows.keys()], rows).map((id) =>
    [createElement("td", {}, createClassLabel(id)), ...rows[id].slice(1).map((value) => createNumberCell(formatNumber(value, 2)))]));
}

function showConfusion(result) {
  const ids = [...data.classes.keys()];
  const showNumbers = ids.length <= MAX_NUMBERED_CLASSES;
  const cells = ids.map(() => ids.map(() => createElement("td", {})));
  for (const [target, predicted, pixels] of result.confusion) {
    const fraction = pixels / result.classes[target][3];
    const cell = cells[target][predicted];
    cell.title = `${getClassName(target)} predicted as ${getClassName(predicted)}: ${(100 * fraction).toFixed(2)}%, ${pixels.toLocaleString("en")} pixels`;
    cell.style.background = `rgb(${target === predicted ? "30 110 200" : "225 20 60"} / ${Math.sqrt(fraction)})`;
    cell.style.color = fraction > 0.4 ? "white" : "";
    if (showNumbers && fraction >= 0.005) cell.append((100 * fraction).toFixed(0));
  }
  const createHeader = (id) => createElement("th", { title: getClassName(id) }, createElement("span", {}, getClassName(id)));
  find("#confusion").className = showNumbers ? "" : "dense";
  find("#confusion").replaceChildren(
    createElement("thead", {}, createElement("tr", {}, createElement("td", {}), ...ids.map(createHeader))),
    createElement("tbody", {}, ...ids.map((id) => createElement("tr", {}, createHeader(id), ...cells[id]))));
}
