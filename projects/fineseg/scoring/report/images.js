// One sample's image, ground truth, prediction and errors: side by side, and in the zoom dialog.
const CAPTION_SCORES = ["IoU", "S", "wF", "HCE", "mIoU", "aAcc"];

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function createPanels(imageData) {
  const { width, height, image: imageUrl } = imageData;
  const createLayer = (href, kind) => createSvgElement("image", { href, width, height, class: kind, preserveAspectRatio: "none" });
  const createMarkers = (kind) => createSvgElement("path", { d: imageData[kind] ?? "", class: kind, transform: "translate(.5 .5)" });
  const faded = imageUrl ? [createLayer(imageUrl, "faded")] : [];
  const layers = {
    ...(imageUrl && { Image: [createLayer(imageUrl, "image")] }),
    "Ground truth": [createLayer(imageData.target, "mask")],
    Prediction: [createLayer(imageData.prediction, "mask")],
    Errors: [createSvgElement("rect", { width, height }), ...faded, createLayer(imageData.errors, "mask"), createMarkers("points"), createMarkers("regions")],
  };
  return Object.entries(layers).map(([title, parts]) =>
    createElement("span", { className: "panel" },
      createElement("small", {}, title),
      createElement("span", { className: "viewport" }, createSvgElement("svg", { viewBox: `0 0 ${width} ${height}` }, ...parts))));
}

function createFigure(result, index) {
  const [name, ...values] = result.rows[index];
  const imageData = result.imageData[index];
  const captionMetrics = CAPTION_SCORES.filter((metric) => data.columns.includes(metric));
  const scores = (captionMetrics.length ? captionMetrics : data.columns).map((metric) => {
    const column = data.columns.indexOf(metric);
    return `${metric} ${formatNumber(values[column], data.digits[column])}`;
  });
  const caption = [...scores, ...(imageData.topConfusion ? [describeConfusion(...imageData.topConfusion)] : [])].join(" · ");
  return createElement("figure", {},
    createElement("figcaption", {}, createElement("b", {}, name), " ", caption),
    createElement("button", { ariaLabel: `Enlarge ${name}`, onclick: () => openZoomDialog(result, index) }, ...createPanels(imageData)),
    ...(imageData.classes ? [createClassLegend(imageData.classes)] : []));
}

function openZoomDialog(result, index) {
  const imageData = result.imageData[index];
  find("#title").replaceChildren(result.rows[index][0], ...(imageData.classes ? [createClassLegend(imageData.classes)] : []));
  find("#large").replaceChildren(...createPanels(imageData));
  // Synchronize the scroll positions of the panels.
  const viewports = [...document.querySelectorAll("#large .viewport")];
  for (const scrolled of viewports) {
    scrolled.onscroll = () => viewports.forEach((other) => other === scrolled || other.scrollTo(scrolled.scrollLeft, scrolled.scrollTop));
  }
  find("dialog").showModal();
  find("#zoom").value = 1;
  applyZoom();
}

function applyZoom() {
  const viewport = find("#large .viewport");
  const x = (viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth;
  const y = (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight;
  find("#large").style.setProperty("--zoom", find("#zoom").value);
  viewport.scrollTo(x * viewport.scrollWidth - viewport.clientWidth / 2, y * viewport.scrollHeight - viewport.clientHeight / 2);
}
