"use strict";

// Text from a run reaches the page only as text nodes, or escaped where Plotly would read it as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const escapeMarkup = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Curves

function traces(curve) {
  const { name, colour } = data.runs[curve.run];
  const line = (points, width) => ({
    x: points.map(([step]) => step),
    y: points.map(([, value]) => value),
    name: escapeMarkup(name),
    mode: points.length <= 12 ? "lines+markers" : "lines",
    line: { color: colour, width },
    marker: { size: 5 },
    hovertemplate: "%{y:.6~g}",
  });
  const errors = { array: curve.margins, visible: curve.margins.length > 0, color: `${colour}66`, thickness: 1, width: 2 };
  if (!curve.trend.length) return [{ ...line(curve.points, 1.8), error_y: errors }];
  return [
    { ...line(curve.points, 1), error_y: errors, opacity: 0.22 },
    { ...line(curve.trend, 2), hovertemplate: "", hoverinfo: "skip" },
  ];
}

function draw(plot) {
  const chart = data.charts[plot.dataset.chart];
  const yaxis = { gridcolor: "#eef0f4", zeroline: false, automargin: true, exponentformat: "e", nticks: 6, ticklabelstandoff: 6 };
  if (chart.metric.endsWith("_share")) Object.assign(yaxis, { tickformat: ".3~%", rangemode: "tozero" });
  if (chart.logarithmic) Object.assign(yaxis, logarithmicAxis(chart));
  const layout = {
    margin: { l: 46, r: 14, t: 10, b: 26 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#667085" },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bordercolor: "#e4e7ec", namelength: -1 },
    xaxis: { showgrid: false, zeroline: false, showline: true, linecolor: "#e4e7ec", nticks: 7, spikethickness: 1 },
    yaxis,
  };
  if (chart.curves.every((curve) => curve.points.at(-1)[0] <= 6)) layout.xaxis.dtick = 1;
  Plotly.newPlot(plot, chart.curves.flatMap(traces), layout, { displayModeBar: false, responsive: true });
}

// Whole powers of ten, so that rounding noise looks as flat as it is.
function logarithmicAxis(chart) {
  const powers = chart.curves.flatMap((curve) => curve.points.map(([, value]) => Math.log10(value)));
  const low = Math.floor(Math.min(...powers) - 0.1);
  const high = Math.ceil(Math.max(...powers) + 0.1);
  return { type: "log", range: [low, high], dtick: Math.ceil((high - low) / 5), tickformat: ".0e" };
}

// One chart at a time, so that the page answers while many are being drawn.
function drawAll(container) {
  for (const plot of container.querySelectorAll(":scope > .grid .plot:empty")) setTimeout(() => draw(plot));
}

// Samples

const ORANGE = "224, 123, 38";
const BLUE = "47, 111, 222";
const tint = (colour, strength) => `rgba(${colour}, ${(0.6 * Math.min(Math.max(strength, 0), 1)).toFixed(2)})`;

const SHADES = {
  teacher_logprobs: {
    label: "Teacher disagreement",
    scale: "Orange: the teacher finds the token less likely than the student does. Blue: more likely.",
    colour(values, index) {
      const excess = values.teacher_logprobs[index] - (values.logprobs?.[index] ?? 0);
      return tint(excess < 0 ? ORANGE : BLUE, Math.abs(excess) / 4);
    },
  },
  logprobs: {
    label: "Log-prob",
    scale: "Darker: less likely. Point at a token for its numbers.",
    colour: (values, index) => tint(ORANGE, -values.logprobs[index] / 4),
  },
  support_sizes: {
    label: "Support size",
    scale: "Darker: more tokens to choose from. White: no choice.",
    colour: (values, index) => tint(BLUE, Math.log2(values.support_sizes[index]) / 6),
  },
};
const VALUE_NAMES = { logprobs: "log-prob", support_sizes: "support size", teacher_logprobs: "teacher log-prob" };

function tokenNode(sample, index, shade) {
  const node = element("span", "", sample.tokens[index]);
  if (sample.per_token[shade][index] != null) node.style.background = SHADES[shade].colour(sample.per_token, index);
  node.title = Object.entries(sample.per_token)
    .map(([key, values]) => `${VALUE_NAMES[key]} ${values[index] ?? "unknown"}`)
    .join("\n");
  return node;
}

function completionNode(sample, shade) {
  if (!sample.per_token[shade]) return element("div", "text", sample.text || element("i", "", "(empty)"));
  const text = element("div", "text");
  sample.tokens.forEach((_, index) => {
    if (sample.tokens_left_out && index === sample.tokens.length / 2) {
      text.append(element("i", "", ` [… ${sample.tokens_left_out} tokens left out …] `));
    }
    text.append(tokenNode(sample, index, shade));
  });
  return text;
}

function sampleRow(sample, shade) {
  const score = element("div", "note", element("b", "", sample.reward === null ? "no reward" : `reward ${sample.reward}`));
  if (sample.advantage !== null) score.append(` · adv. ${sample.advantage > 0 ? "+" : ""}${sample.advantage}`);
  if (sample.finish_reason === "length") score.append(element("div", "", "truncated"));
  const rewards = Object.entries(sample.rewards);
  if (rewards.length > 1) score.append(...rewards.map(([name, value]) => element("div", "", `${name} ${value ?? "n/a"}`)));
  return element("div", "row", score, completionNode(sample, shade));
}

// Fills a menu, keeping the option that was chosen if it is still there.
function offer(id, options, fallback = 0) {
  const menu = byId(id);
  const chosen = menu.selectedOptions[0]?.label;
  menu.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  const kept = [...menu.options].findIndex((option) => option.label === chosen);
  menu.selectedIndex = kept >= 0 ? kept : fallback;
  menu.disabled = options.length === 0;
  return menu.value;
}

// A group whose rewards differ teaches more than one whose samples all scored alike.
const hasSignal = (group) => new Set(group.samples.map((sample) => sample.reward)).size > 1;

function showSamples() {
  const { files, files_on_disk } = data.samples[byId("run").value];
  const latest = Math.max(files.findLastIndex((file) => file.label.startsWith("Step")), 0);
  const file = files[offer("file", files.map((file, index) => [index, file.label]), latest)];
  const groups = file?.groups ?? [];
  const telling = Math.max(groups.findIndex(hasSignal), 0);
  const group = groups[offer("group", groups.map((group, index) => [index, group.name]), telling)];
  const shades = Object.entries(SHADES).filter(([key]) => group?.samples.some((sample) => key in sample.per_token));
  const shade = offer("shade", [...shades.map(([key, { label }]) => [key, label]), ...(group ? [["", "Nothing"]] : [])]);
  byId("scale").textContent = SHADES[shade]?.scale ?? "";
  byId("shown").hidden = !group;
  document.querySelector(".controls").hidden = !group && data.runs.length === 1;
  byId("coverage").textContent = group ? coverage(files.length, files_on_disk, file, group) : "This run has no samples.";
  if (!group) return;
  const about = element("div", "note", element("b", "", "Prompt"), element("div", "", group.origin));
  const prompt = element("div", "row prompt", about, element("div", "text", group.prompt));
  byId("shown").replaceChildren(prompt, ...group.samples.map((sample) => sampleRow(sample, shade)));
}

function coverage(embedded, onDisk, file, group) {
  const parts = [];
  if (embedded < onDisk) parts.push(`${embedded} of ${onDisk.toLocaleString("en")} sample files`);
  if (file.has_more_groups) parts.push(`this step's first ${file.groups.length} groups`);
  if (group.samples.length < group.size) parts.push(`${group.samples.length} of this group's ${group.size} samples`);
  return parts.length ? `This page holds ${parts.join(", ")}. The rest is in the run's samples folder.` : "";
}

offer("run", data.runs.map((run, index) => [index, run.name]));
for (const menu of document.querySelectorAll("select")) menu.addEventListener("change", showSamples);
showSamples();
if (byId("curves")) drawAll(byId("curves"));
document.querySelector("#curves details")?.addEventListener("toggle", (event) => drawAll(event.target), { once: true });
