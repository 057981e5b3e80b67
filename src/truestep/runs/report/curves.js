// Plotly only draws. Pointing and zooming are ours: its own tooltip takes each curve's nearest point, at any step.
const MARGIN = { l: 52, r: 14, t: 8, b: 24 };

function traces(curve, [from, to]) {
  const { colour } = data.runs[curve.run];
  const line = (points, width) => ({
    x: points.map(([step]) => step),
    y: points.map(([, value]) => value),
    mode: points.filter(([step]) => from <= step && step <= to).length <= 12 ? "lines+markers" : "lines",
    line: { color: colour, width },
    marker: { size: 5 },
  });
  const errors = { array: curve.margins, visible: curve.margins.length > 0, color: `${colour}77`, thickness: 1, width: 2 };
  if (!curve.trend.length) return [{ ...line(curve.points, 1.8), error_y: errors }];
  return [
    { ...line(curve.points, 1), error_y: errors, opacity: 0.3 },
    { ...line(curve.trend, 2), mode: "lines" },
  ];
}

function stepAxis([from, to]) {
  const span = Math.max(to - from, 1);
  const power = 10 ** Math.max(Math.floor(Math.log10(span / 4)), 0);
  const dtick = power * [1, 2, 5, 10].find((factor) => span / (factor * power) <= 4);
  return { range: [from - span / 30, to + span / 30], tick0: 0, dtick, tickformat: ",d", showgrid: false, showline: true };
}

function valueAxis(chart, [from, to]) {
  const values = chart.curves.flatMap(({ points, margins }) =>
    points.flatMap(([step, value], index) =>
      from <= step && step <= to ? [value - (margins[index] ?? 0), value + (margins[index] ?? 0)] : [],
    ),
  );
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  if (chart.logarithmic) {
    // Whole powers of ten, so that rounding noise looks as flat as it is.
    [low, high] = [Math.floor(Math.log10(low) - 0.1), Math.ceil(Math.log10(high) + 0.1)];
    return { type: "log", range: [low - 0.05, high + 0.05], dtick: Math.ceil((high - low) / 5), tickformat: ".0e" };
  }
  const isFlat = high - low <= 1e-4 * Math.abs(high);
  if (isFlat || chart.is_share) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  if (low === high) high = 1;
  const room = (high - low) / 12;
  const formats = { tickformat: chart.is_share ? ".3~%" : "", exponentformat: Math.max(-low, high) < 1 ? "e" : "SI" };
  return { range: [low - room, high + room], nticks: 6, ...formats };
}

function valueText(chart, curve, index) {
  const [value, margin] = [curve.points[index][1], curve.margins[index]];
  if (chart.is_share) return `${figure(100 * value)}%`;
  return figure(value, margin == null ? 5 : 4) + (margin == null ? "" : ` ± ${figure(margin, 2)}`);
}

// A thinned curve lacks most of its steps, so it offers its nearest, under that step's own number.
function textAt(chart, run, step) {
  for (const curve of chart.curves.filter((curve) => curve.run === run)) {
    const steps = curve.points.map(([step]) => step);
    const index = nearest(steps, step);
    if (steps[index] === step) return valueText(chart, curve, index);
    const isInside = steps[0] < step && step < steps.at(-1);
    if (curve.thinned && isInside) return `${valueText(chart, curve, index)} at step ${counted(steps[index])}`;
  }
  return "–";
}

function valuesTable(chart, runs, steps) {
  const row = (tag, ...cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const names = runs.map((run) => (data.runs.length > 1 ? data.runs[run].name : "Value"));
  const rows = steps.map((step) => row("td", counted(step), ...runs.map((run) => textAt(chart, run, step))));
  return element("table", "", row("th", "Step", ...names), ...rows);
}

function setUpChart(box) {
  const chart = data.charts[box.dataset.chart];
  const [plot, area, cursor, band, reset, values] = [".plot", ".area", ".cursor", ".band", ".reset", ".values"].map((name) =>
    box.querySelector(name),
  );
  const runs = [...new Set(chart.curves.map((curve) => curve.run))];
  const every = [...new Set(chart.curves.flatMap((curve) => curve.points.map(([step]) => step)))].sort((a, b) => a - b);
  let [steps, at] = [every, every.length - 1];
  let range, dragged;

  function draw(shown) {
    [steps, at] = [shown, nearest(shown, steps[at])];
    const ends = [steps[0], steps.at(-1)];
    const xaxis = { ...stepAxis(ends), zeroline: false };
    range = [...xaxis.range];
    const yaxis = { ...valueAxis(chart, ends), zeroline: false, ticklabelstandoff: 5 };
    const font = { family: getComputedStyle(document.body).fontFamily, size: 11 };
    const clear = { paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)" };
    const layout = { margin: MARGIN, font, showlegend: false, xaxis, yaxis, ...clear };
    Plotly.react(plot, chart.curves.flatMap((curve) => traces(curve, ends)), layout, { staticPlot: true, responsive: true });
    reset.hidden = steps.length === every.length;
  }

  const percent = (index) => (100 * (steps[index] - range[0])) / (range[1] - range[0]);

  function under(event) {
    const { left, width } = area.getBoundingClientRect();
    return nearest(steps, range[0] + ((event.clientX - left) / width) * (range[1] - range[0]));
  }

  function point(index) {
    cursor.style.left = `${percent((at = index))}%`;
    const rows = runs.map((run) => [[dot(run), data.runs[run].name], textAt(chart, run, steps[at])]);
    showTip(cursor, `Step ${counted(steps[at])}`, rows);
  }

  function zoom(shown) {
    draw(shown);
    point(at);
  }

  area.style.inset = `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px`;
  walkable(area, () => steps.length, () => at, point);
  area.addEventListener("pointerdown", (event) => {
    if (event.pointerType !== "mouse" || event.button) return;
    dragged = { index: under(event), x: event.clientX };
    area.setPointerCapture(event.pointerId);
  });
  area.addEventListener("pointermove", (event) => {
    point(under(event));
    if (!dragged) return;
    const [left, right] = [percent(Math.min(at, dragged.index)), percent(Math.max(at, dragged.index))];
    Object.assign(band.style, { left: `${left}%`, width: `${right - left}%` });
  });
  area.addEventListener("pointerup", (event) => {
    point(under(event));
    const isZoom = dragged && dragged.index !== at && Math.abs(event.clientX - dragged.x) > 8;
    if (isZoom) zoom(steps.slice(Math.min(at, dragged.index), Math.max(at, dragged.index) + 1));
    dragged = null;
    band.style.width = 0;
  });
  area.addEventListener("pointercancel", hideTip);
  area.addEventListener("dblclick", () => zoom(every));
  area.addEventListener("keydown", (event) => {
    const reach = Math.ceil(steps.length / 4);
    if (event.ctrlKey || event.metaKey) return;
    if (event.key === "+") zoom(steps.slice(Math.max(at - reach, 0), at + reach + 1));
    if (event.key === "-") zoom(every);
  });
  reset.addEventListener("click", () => draw(every));
  box.querySelector(".tabulate").addEventListener("click", ({ target }) => {
    values.hidden = !values.hidden;
    target.ariaPressed = String(!values.hidden);
    values.replaceChildren(...(values.hidden ? [] : [valuesTable(chart, runs, steps)]));
  });
  draw(every);
}

// One chart at a time, so that the page answers while many are being drawn.
function drawAll(container) {
  for (const box of container.querySelectorAll(":scope > .grid figure")) setTimeout(() => setUpChart(box));
}

if (byId("curves")) drawAll(byId("curves"));
byId("more")?.addEventListener("toggle", (event) => drawAll(event.target), { once: true });
