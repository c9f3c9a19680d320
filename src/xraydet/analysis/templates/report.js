// The browser of misses and false alarms. Names from the data are only ever assigned to `textContent`.
"use strict";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const PAGE_SIZE = 10;
const CAPTION_ROWS = 30; // the longer side of a view, in caption heights
const MIN_ZOOM_FRACTION = 0.3; // of the scan's width and height

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const textMeasurer = document.createElement("canvas").getContext("2d");
let shownCount = PAGE_SIZE;

function appendElement(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(tag === "svg" ? SVG_NAMESPACE : parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function readFilters() {
  const modelValues = new Set([getElement("model").value, getElement("other-model").value]);
  const modelIndices = [...modelValues].filter(Boolean).map(Number);
  const className = data.classes[getElement("class").value];
  const errorType = getElement("error").value;
  const matchesType = (error) => !errorType || error === errorType || (errorType === "false alarm" && error !== "miss");
  return {
    modelIndices,
    matches: ({ label, error }) => Boolean(error) && (className ?? label) === label && matchesType(error),
    onlyDifferences: getElement("only-differences").checked && modelIndices.length === 2,
    zoom: getElement("zoom").checked,
  };
}

function selectErrors(scan, modelIndex, filters) {
  return scan.models[modelIndex]?.boxes.filter(filters.matches) ?? [];
}

function isScanSelected(scan, filters) {
  const wrongCount = filters.modelIndices.filter((index) => selectErrors(scan, index, filters).length).length;
  if (!filters.onlyDifferences) return wrongCount > 0;
  return wrongCount === 1 && filters.modelIndices.every((index) => scan.models[index]);
}

// Return the region to show, which has the aspect ratio of the scan.
function computeView(scan, filters) {
  if (!filters.zoom) return { x: 0, y: 0, width: scan.width, height: scan.height };
  const boxes = filters.modelIndices.flatMap((index) => selectErrors(scan, index, filters)).map(({ box }) => box);
  const [x1, y1] = [0, 1].map((axis) => Math.min(...boxes.map((box) => box[axis])));
  const [x2, y2] = [2, 3].map((axis) => Math.max(...boxes.map((box) => box[axis])));
  const errorFraction = Math.max((x2 - x1) / scan.width, (y2 - y1) / scan.height);
  const fraction = clamp(1.5 * errorFraction, MIN_ZOOM_FRACTION, 1);
  const width = fraction * scan.width;
  const height = fraction * scan.height;
  const x = clamp((x1 + x2 - width) / 2, 0, scan.width - width);
  const y = clamp((y1 + y2 - height) / 2, 0, scan.height - height);
  return { x, y, width, height };
}

function clamp(value, minimum, maximum) {
  return Math.max(minimum, Math.min(value, maximum));
}

function intersects(first, second) {
  const overlapX = Math.min(first.x + first.width, second.x + second.width) - Math.max(first.x, second.x);
  const overlapY = Math.min(first.y + first.height, second.y + second.height) - Math.max(first.y, second.y);
  return overlapX > 0.01 && overlapY > 0.01;
}

// Return the free rectangle in `view` that is nearest to the top or the bottom of `box`, or undefined if there is none.
function findCaptionRectangle(box, width, height, view, occupied) {
  for (let row = 0; row < CAPTION_ROWS; row++) {
    for (const top of [box.y - (row + 1) * height, box.y + box.height + row * height]) {
      const x = clamp(box.x, view.x, view.x + view.width - width);
      const y = clamp(top, view.y, view.y + view.height - height);
      const rectangle = { x, y, width, height };
      if (!occupied.some((other) => intersects(rectangle, other))) return rectangle;
    }
  }
  return undefined;
}

function describeBox({ label, score, error }) {
  if (score === null) return error ? { style: "miss", text: `${label}: missed` } : { style: "annotation", text: label };
  const text = `${label} ${score.toFixed(2)}`;
  return error ? { style: "false-alarm", text: `${text}: ${error}` } : { style: "correct", text };
}

function drawBoxes(svg, boxes, view, filters) {
  const outlineLayer = appendElement(svg, "g", { class: "outlines" });
  const captionLayer = appendElement(svg, "g");
  const height = Math.max(view.width, view.height) / CAPTION_ROWS;
  const fontSize = 0.72 * height;
  const occupied = [];
  textMeasurer.font = "100px sans-serif";
  for (const entry of boxes.toSorted((first, second) => filters.matches(second) - filters.matches(first))) {
    const [x1, y1, x2, y2] = entry.box;
    const box = { x: x1, y: y1, width: Math.max(x2 - x1, 1), height: Math.max(y2 - y1, 1) };
    if (!intersects(box, view)) continue;
    const { style, text } = describeBox(entry);
    const group = appendElement(outlineLayer, "g", { class: filters.matches(entry) ? `${style} selected` : style });
    appendElement(group, "title", {}, text);
    appendElement(group, "rect", { ...box, class: "outline" });

    const padding = fontSize / 4;
    const width = Math.min((textMeasurer.measureText(text).width * fontSize) / 100 + 2 * padding, view.width);
    const rectangle = findCaptionRectangle(box, width, height, view, occupied);
    if (!rectangle) continue;
    occupied.push(rectangle);
    const middle = rectangle.y + height / 2;
    const lineX = clamp(rectangle.x, x1, x2);
    appendElement(group, "line", { x1: lineX, y1: clamp(middle, y1, y2), x2: lineX, y2: middle, class: "outline" });
    appendElement(captionLayer, "rect", { ...rectangle, class: `caption ${style}` });
    const position = { x: rectangle.x + padding, y: middle, textLength: width - 2 * padding };
    appendElement(captionLayer, "text", { ...position, lengthAdjust: "spacingAndGlyphs", "font-size": fontSize }, text);
  }
}

function describePanel(scan, result) {
  if (!result) return "not scored on this scan";
  const countErrors = (isMiss) => result.boxes.filter(({ error }) => error && (error === "miss") === isMiss).length;
  const parts = [`missed ${countErrors(true)}`, `false alarms ${countErrors(false)}`];
  if (result.omitted) parts.push(`${result.omitted} further detections omitted`);
  if (!scan.image) parts.push("the image file has been moved or changed");
  return parts.join(", ");
}

function appendPanel(parent, scan, modelIndex, filters) {
  const figure = appendElement(parent, "figure");
  const caption = appendElement(figure, "figcaption");
  const result = scan.models[modelIndex];
  appendElement(caption, "b", {}, data.models[modelIndex].label);
  caption.append(`: ${describePanel(scan, result)}`);
  const view = computeView(scan, filters);
  const svg = appendElement(figure, "svg", { viewBox: `${view.x} ${view.y} ${view.width} ${view.height}` });
  if (scan.image) {
    const { image: href, width, height } = scan;
    appendElement(svg, "image", { href, width, height, preserveAspectRatio: "none" });
  }
  drawBoxes(svg, result?.boxes ?? [], view, filters);
}

function summarizeModel(modelIndex, filters) {
  const { label, counts } = data.models[modelIndex];
  const totalCount = counts.filter(filters.matches).reduce((sum, { count }) => sum + count, 0);
  const embeddedCount = data.scans.reduce((sum, scan) => sum + selectErrors(scan, modelIndex, filters).length, 0);
  return `Matching errors of ${label}: ${totalCount}, of which this file has ${embeddedCount}.`;
}

function renderScans() {
  const filters = readFilters();
  const scans = data.scans.filter((scan) => isScanSelected(scan, filters));
  const modelSummaries = filters.modelIndices.map((index) => summarizeModel(index, filters));
  getElement("summary").textContent = [`Scans: ${scans.length}.`, ...modelSummaries].join(" ");
  getElement("only-differences").disabled = filters.modelIndices.length < 2;
  getElement("more").hidden = scans.length <= shownCount;
  getElement("scans").replaceChildren();
  for (const scan of scans.slice(0, shownCount)) {
    const article = appendElement(getElement("scans"), "article");
    appendElement(article, "h3", {}, scan.file);
    const panels = appendElement(article, "div", { class: "panels" });
    for (const modelIndex of filters.modelIndices) appendPanel(panels, scan, modelIndex, filters);
  }
}

getElement("filters").addEventListener("change", () => {
  shownCount = PAGE_SIZE;
  renderScans();
});
getElement("more").addEventListener("click", () => {
  shownCount += PAGE_SIZE;
  renderScans();
});
renderScans();
