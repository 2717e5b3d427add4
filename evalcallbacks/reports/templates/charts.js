// Draws curves as SVG. Text is inserted only through textContent, which prevents HTML injection.

const MARGIN = { left: 46, right: 14, top: 24, bottom: 24 };
const START_GAP = 36;
const formatNumber = (number) => number.toLocaleString("en-US", { maximumSignificantDigits: 12 });
const formatCompact = (number) => number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 4 });
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function appendSvgElement(parent, name, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function createScale(low, high, from, to, transform = (value) => value) {
  const [start, span] = [transform(low), transform(high) - transform(low)];
  return (value) => (span ? from + ((transform(value) - start) / span) * (to - from) : (from + to) / 2);
}

function getExtent(values) {
  return values.reduce(([low, high], value) => (value === null ? [low, high] : [Math.min(low, value), Math.max(high, value)]), [Infinity, -Infinity]);
}

function getLinearTicks(low, high, count) {
  if (!(high > low)) return [low];
  const unit = 10 ** Math.floor(Math.log10((high - low) / count));
  const gap = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= count);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap + 0);
}

function getLogTicks(low, high) {
  if (high / low < 8) return getLinearTicks(low, high, 6);
  const factors = high / low < 1000 ? [1, 2, 5] : [1];
  const ticks = Array.from({ length: 19 }, (_, power) => factors.map((factor) => factor * 10 ** power));
  return ticks.flat().filter((tick) => tick >= low && tick <= high);
}

// Splits points into contiguous segments: a step with a missing value breaks the line.
function splitSegments(points) {
  const segments = [[]];
  for (const point of points) point.includes(null) ? segments.push([]) : segments.at(-1).push(point);
  return segments.filter((segment) => segment.length);
}

const toPathData = (points, x, y) => "M" + points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join("L");

function drawSparkline(cell, steps, values, [low, high]) {
  const svg = appendSvgElement(cell, "svg", { width: 96, height: 24, "aria-hidden": true });
  const [x, y] = [createScale(steps[0], steps.at(-1), 1, 95), createScale(low, high, 22, 2)];
  for (const segment of splitSegments(steps.map((step, index) => [step, values[index]]))) {
    appendSvgElement(svg, "path", { class: "score", d: toPathData(segment, x, y) });
  }
}

function getValueRange(curve, points) {
  const [low, high] = getExtent([...points.flatMap((point) => point.slice(1, 4)), curve.chance]);
  const padding = (high - low || Math.abs(high) || 1) * 0.05;
  return [low - padding, high + padding];
}

function drawChart(container, curve, preferLogScale) {
  container.replaceChildren();
  const svg = appendSvgElement(container, "svg", { width: "100%", height: "100%", role: "img", "aria-label": curve.sentence });
  const [left, right, top, bottom] = [MARGIN.left, container.clientWidth - MARGIN.right, MARGIN.top, container.clientHeight - MARGIN.bottom];
  const logarithmic = preferLogScale && curve.steps.at(-1) > 0;
  const all = curve.steps.map((step, index) => [step, ...curve.estimates[index], curve.labels[index]]);
  const points = all.filter(([step]) => step > 0 || !logarithmic);
  // A log axis has no step 0, so that point is drawn separately at the left, unless it is an outlying initial loss.
  const isOutlier = !curve.higherIsBetter && all[0][1] > 1.5 * all.at(-1)[1];
  const detached = points.length < all.length && !isOutlier ? [all[0]] : [];
  const measured = [...detached, ...points].filter((point) => point[1] !== null);
  if (!measured.length) return appendSvgElement(svg, "text", { x: left, y: top }, "No finite values.");

  const [first, last] = [points[0][0], points.at(-1)[0]];
  const [low, high] = getValueRange(curve, measured);
  const stepScale = createScale(first, last, left + detached.length * START_GAP, right, logarithmic ? Math.log : undefined);
  const x = (step) => (logarithmic && step === 0 ? left : stepScale(step));
  const y = createScale(low, high, bottom, top);
  for (const tick of getLinearTicks(low, high, 6)) {
    appendSvgElement(svg, "path", { class: "grid", d: `M${left},${y(tick)}H${right}` });
    appendSvgElement(svg, "text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, formatCompact(tick));
  }
  const ticks = logarithmic ? getLogTicks(first, last) : getLinearTicks(first, last, 7);
  const end = ticks.every((tick) => x(last) - x(tick) > 44) ? [last] : [];
  for (const tick of [...detached.map(([step]) => step), ...ticks.filter(Number.isInteger), ...end]) {
    appendSvgElement(svg, "text", { x: x(tick), y: bottom + 18, "text-anchor": "middle" }, formatCompact(tick));
  }
  drawAnnotations(svg, curve, x, y, { left, right, top, bottom });
  for (const segment of splitSegments(points.map(([step, , lower, upper]) => [step, lower, upper]))) {
    const outline = [...segment, ...segment.map(([step, , upper]) => [step, upper]).reverse()];
    appendSvgElement(svg, "path", { class: "band", d: toPathData(outline, x, y) + "Z" });
  }
  for (const segment of splitSegments(points.map((point) => point.slice(0, 2)))) appendSvgElement(svg, "path", { class: "score", d: toPathData(segment, x, y) });
  for (const [, , lower, upper] of detached.filter((point) => !point.includes(null))) {
    appendSvgElement(svg, "rect", { class: "band", x: left - 4, y: y(upper), width: 8, height: y(lower) - y(upper) });
  }
  if (measured[0] === detached[0] && measured.length > 1) appendSvgElement(svg, "path", { class: "score gap", d: toPathData(measured.slice(0, 2), x, y) });
  if (measured.length <= 60) for (const [step, value] of measured) appendSvgElement(svg, "circle", { class: "dot", cx: x(step), cy: y(value), r: 2.4 });
  const fitted = curve.fitted.filter(([step, value]) => step >= first && step <= last && value >= low && value <= high);
  const legend = appendSvgElement(svg, "text", { x: right, y: 12, "text-anchor": "end" }, curve.chance === null ? "" : "··· chance");
  if (fitted.length) {
    appendSvgElement(svg, "path", { class: "fit", d: toPathData(fitted, x, y) });
    appendSvgElement(legend, "tspan", { class: "fit-label", dx: 12 }, "— fit");
  }
  attachTooltip(svg, measured, x, y, left);
}

function drawAnnotations(svg, curve, x, y, { left, right, top, bottom }) {
  if (curve.chance !== null) appendSvgElement(svg, "path", { class: "chance", d: `M${left},${y(curve.chance)}H${right}` });
  if (curve.since) {
    const sinceX = clamp(x(curve.since), left, right);
    const flipped = sinceX > right - 130;
    appendSvgElement(svg, "rect", { class: "plateau", x: sinceX, y: top, width: right - sinceX, height: bottom - top });
    appendSvgElement(svg, "path", { class: "since", d: `M${sinceX},${top}V${bottom}` });
    const position = { x: sinceX + (flipped ? -6 : 6), y: curve.higherIsBetter ? bottom - 28 : top + 16, "text-anchor": flipped ? "end" : "start" };
    appendSvgElement(svg, "text", { class: "since-label", ...position }, `saturated at ${formatNumber(curve.since)}`);
  }
}

function attachTooltip(svg, points, x, y, left) {
  const [dot, readout] = [appendSvgElement(svg, "circle", { class: "dot", r: 4 }), appendSvgElement(svg, "text", { class: "readout", x: left, y: 12 })];
  const show = ([step, value, , , label]) => {
    dot.setAttribute("cx", x(step));
    dot.setAttribute("cy", y(value));
    readout.textContent = `step ${formatNumber(step)}: ${label}`;
  };
  svg.onpointermove = (event) => {
    const distance = ([step]) => Math.abs(x(step) - (event.clientX - svg.getBoundingClientRect().left));
    show(points.reduce((nearest, point) => (distance(point) < distance(nearest) ? point : nearest)));
  };
  svg.onpointerleave = () => show(points.at(-1));
  show(points.at(-1));
}

function drawCard(card, history) {
  const [container, tabs] = [card.querySelector(".chart"), [...card.querySelectorAll(".tabs button")]];
  const logarithmic = document.getElementById("logarithmic");
  let selectedIndex = 0;
  const draw = () => {
    const curve = history.curves[selectedIndex];
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === selectedIndex));
    card.querySelector(".sentence").textContent = curve.sentence + (curve.higherIsBetter ? "" : " · lower is better");
    drawChart(container, curve, logarithmic.checked);
  };
  tabs.forEach((tab, index) => tab.addEventListener("click", () => ((selectedIndex = index), draw())));
  logarithmic.addEventListener("change", draw);
  new ResizeObserver(draw).observe(container);
  const sharedExtent = getExtent(history.types.flat());
  card.querySelectorAll(".types .spark").forEach((cell, index) => drawSparkline(cell, history.curves[0].steps, history.types[index], sharedExtent));
}

function drawCurves(histories) {
  for (const cell of document.querySelectorAll("#verdicts .spark")) {
    const { steps, estimates } = histories[cell.dataset.history].curves[0];
    drawSparkline(cell, steps, estimates.map(([value]) => value), getExtent(estimates.flat()));
  }
  histories.forEach((history, index) => drawCard(document.getElementById(`curve-${index}`), history));
}
