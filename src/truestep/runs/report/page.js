"use strict";

// What curves and samples share. Text from a run reaches the page only as text nodes, and Plotly gets none.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const counted = (value) => value.toLocaleString("en");

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function figure(value, digits = 4) {
  const size = Math.abs(value);
  if (size >= 10 ** digits && size < 1e9) return counted(Math.round(value));
  const short = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e9) ? short.toExponential() : String(short);
}

// The index of the step that is nearest to `target`.
function nearest(steps, target) {
  return steps.reduce((best, step, index) => (Math.abs(step - target) < Math.abs(steps[best] - target) ? index : best), 0);
}

function dot(run) {
  const node = element("span", "dot");
  node.style.background = data.runs[run].colour;
  return node;
}

// The reader's place is in the address, so that it outlasts a reload and can be sent to someone.
const place = new URLSearchParams(location.hash.slice(1));

function keep(choices) {
  for (const [key, value] of Object.entries(choices)) value === null ? place.delete(key) : place.set(key, value);
  history.replaceState(null, "", `#${place}`);
}

for (const details of document.querySelectorAll("details[id]")) {
  details.open = place.has(details.id);
  details.addEventListener("toggle", () => keep({ [details.id]: details.open ? "open" : null }));
}

// One tooltip serves the mouse, the finger and the keyboard, and screen readers announce it.
const tip = byId("tip");
let marked = null;

function showTip(mark, heading, rows) {
  marked?.classList.remove("marked");
  (marked = mark).classList.add("marked");
  const lines = rows.map(([name, value]) => element("div", "", element("span", "", ...name), element("b", "", value)));
  tip.replaceChildren(element("strong", "", heading), ...lines);
  const [box] = mark.getClientRects();
  const left = clamp(box.left - 24, 6, document.documentElement.clientWidth - tip.offsetWidth - 6);
  const fitsAbove = box.top > tip.offsetHeight + 8;
  tip.style.left = `${scrollX + left}px`;
  tip.style.top = `${scrollY + (fitsAbove ? box.top - tip.offsetHeight - 6 : box.bottom + 6)}px`;
}

function hideTip() {
  marked?.classList.remove("marked");
  tip.replaceChildren();
}

// Arrow keys walk over `count()` things in an area. `at()` is the present one's index.
function walkable(area, count, at, go) {
  area.tabIndex = 0;
  area.role = "application";
  area.addEventListener("focus", () => area.matches(":focus-visible") && go(at()));
  area.addEventListener("blur", () => area.contains(marked) && hideTip());
  area.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTip());
  area.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    go(clamp(at() + move, 0, count() - 1));
  });
}

addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener("pointerdown", hideTip, { capture: true });

// A run that is killed cannot say so, so its last page doubts itself as it ages.
const written = new Date(byId("written").dateTime);
byId("written").textContent = written.toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

function doubtRunning() {
  for (const card of document.querySelectorAll("article:has(.state.running)")) {
    const state = card.querySelector(".state");
    if (Date.now() - written < 1000 * state.dataset.patience) continue;
    state.className = "state silent";
    state.textContent = state.textContent.replace("Running", "Last heard of");
    card.querySelector(".detail").textContent =
      `This page has not been rewritten since ${byId("written").textContent}. Reload it. If it stays the same, ` +
      "the run may have been killed: truestep report tells.";
  }
}
doubtRunning();
setInterval(doubtRunning, 30_000);
