const ORANGE = "224, 123, 38";
const BLUE = "59, 123, 232";

// A value above 0 is shaded blue and one below it orange. The scale ends at `least`, or at the group's extreme.
const SHADES = {
  disagreement: {
    label: "Teacher disagreement",
    scale: "Orange: the teacher finds the token less likely than the student does. Blue: more likely.",
    extreme: "Largest disagreement",
    needs: ["teacher_logprobs", "logprobs"],
    value: (teacher, student) => teacher - student,
    least: 4,
  },
  advantages: {
    label: "Advantage",
    scale: "Blue: it turned out better than the critic expected before this token. Orange: worse.",
    extreme: "Largest advantage",
    needs: ["advantages"],
    value: (advantage) => advantage,
    least: 0.1,
  },
  values: {
    label: "Value",
    scale: "What the critic expected before this token. Blue: above 0. Orange: below.",
    extreme: "Largest value",
    needs: ["values"],
    value: (value) => value,
    least: 0.1,
  },
  logprobs: {
    label: "Log-prob",
    scale: "Stronger colour: less likely.",
    extreme: "Least likely token",
    needs: ["logprobs"],
    value: (logprob) => logprob,
    least: 4,
  },
  teacher: {
    label: "Teacher log-prob",
    scale: "Stronger colour: less likely to the teacher.",
    extreme: "Least likely token",
    needs: ["teacher_logprobs"],
    value: (logprob) => logprob,
    least: 4,
  },
  support: {
    label: "Support size",
    scale: "Stronger colour: more tokens to choose from. None: no choice.",
    extreme: "Widest choice",
    needs: ["support_sizes"],
    value: Math.log2,
    least: 6,
  },
};
const VALUE_NAMES = {
  logprobs: "log-prob",
  support_sizes: "support size",
  teacher_logprobs: "teacher log-prob",
  values: "value",
  advantages: "advantage",
};
const canShade = (sample, shade) => shade?.needs.every((key) => key in sample.per_token);

function shadeValues(sample, shade) {
  if (!canShade(sample, shade)) return null;
  return sample.tokens.map((_, index) => {
    const given = shade.needs.map((key) => sample.per_token[key][index]);
    return given.some((value) => value == null) ? 0 : shade.value(...given);
  });
}

// Line breaks and tokens of no width get a sign from the style sheet, which a copy of the text leaves out.
function tokenNode(token, strength) {
  const parts = token.split(/(\n)/).map((part) => (part === "\n" ? element("span", "break", part) : part));
  const node = element("span", /^[\p{Cf}\p{M}]*$/u.test(token) ? "token blank" : "token", ...parts);
  node.style.background = `rgba(${strength < 0 ? ORANGE : BLUE}, ${(0.65 * Math.abs(strength)).toFixed(3)})`;
  return node;
}

function completionNode(sample, values, scale) {
  if (!values?.length) return element("div", "text", sample.text || element("i", "", "(empty)"));
  const text = element("div", "text");
  const tokens = sample.tokens.map((token, index) => tokenNode(token, values[index] / scale));
  tokens.forEach((token, index) => {
    if (sample.tokens_left_out && index === tokens.length / 2) {
      text.append(element("i", "", ` [… ${counted(sample.tokens_left_out)} tokens left out …] `));
    }
    text.append(token);
  });
  let at = 0;

  function point(index) {
    if (index < 0) return;
    const rows = Object.entries(sample.per_token).map(([key, of]) => [[VALUE_NAMES[key]], of[index] == null ? "unknown" : figure(of[index])]);
    showTip(tokens[(at = index)], JSON.stringify(sample.tokens[index]), rows);
  }

  function walk(index) {
    tokens[index].scrollIntoView({ block: "nearest" });
    point(index);
  }

  const under = (event) => tokens.indexOf(event.target.closest(".token"));
  text.ariaLabel = "Completion. Arrow keys read its tokens.";
  walkable(text, () => tokens.length, () => at, walk);
  text.addEventListener("pointermove", (event) => event.pointerType === "mouse" && point(under(event)));
  text.addEventListener("pointerup", (event) => point(under(event)));
  text.addEventListener("reveal", (event) => {
    text.focus({ preventScroll: true });
    walk(under(event));
  });
  return text;
}

const passages = (sample) => (sample.episode ? [...sample.episode.messages, ...sample.episode.sequence] : [sample]);

function turnsNode(className, heading, turns, draw) {
  const node = (turn) => element("div", `turn ${turn.kind}`, element("div", "note", turn.label), turn.kind === "gap" ? "" : draw(turn));
  return element("div", className, element("b", "note", heading), ...turns.map(node));
}

function episodeNode({ messages, sequence, error }, draw) {
  const conversation = turnsNode("messages", "Conversation", messages, draw);
  conversation.append(element("p", "detail bad", error));
  return element("div", "episode", conversation, turnsNode("sequence", "Tokens (trained ones are underlined)", sequence, draw));
}

function sampleRow(sample, draw) {
  const score = element("div", "note score", element("b", "", sample.reward === null ? "no reward" : `reward ${sample.reward}`));
  const notes = Object.entries(sample.rewards).map(([name, value]) => `${name} ${value ?? "n/a"}`);
  if (notes.length === 1) notes.pop();
  if (sample.advantage !== null) notes.unshift(`advantage ${sample.advantage > 0 ? "+" : ""}${sample.advantage}`);
  if (sample.finish_reason === "length") notes.push("truncated");
  const { episode } = sample;
  if (episode) notes.push(`${episode.turns ?? "?"} turn${episode.turns === 1 ? "" : "s"}`, `end: ${episode.end_reason}`);
  score.append(...notes.map((note) => element("span", "", note)));
  return element("div", "row", score, episode ? episodeNode(episode, draw) : draw(sample));
}

function showGroup(file, group) {
  const shown = group.samples.flatMap(passages);
  const shades = Object.entries(SHADES).filter(([, shade]) => shown.some((passage) => canShade(passage, shade)));
  const shade = SHADES[offer("shade", [...shades.map(([key, { label }]) => [key, label]), ["none", "Nothing"]])];
  const values = new Map(shown.map((passage) => [passage, shadeValues(passage, shade)]));
  const sizes = [...values.values()].flatMap((its) => its ?? []).map(Math.abs);
  const most = sizes.reduce((a, b) => Math.max(a, b), 0);
  const about = element("div", "note score", element("b", "", "Prompt"), element("span", "", group.origin));
  const draw = (passage) => completionNode(passage, values.get(passage), Math.max(most, shade?.least));
  const rows = group.samples.map((sample) => sampleRow(sample, draw));
  byId("shown").replaceChildren(element("div", "row prompt", about, element("div", "text", group.prompt)), ...rows);
  if (most) byId("shown").querySelectorAll(".token")[sizes.indexOf(most)].classList.add("extreme");
  Object.assign(byId("extreme"), { hidden: !most, textContent: shade?.extreme });
  byId("scale").textContent = shade?.scale ?? (file.is_greedy ? "Greedy decoding records no log-probs to shade by." : "");
  byId("advantage").hidden = group.samples.every((sample) => sample.advantage === null);
}

// Fills a menu, and chooses what the reader chose last if that is on offer.
function offer(id, options, fallback = 0) {
  const menu = byId(id);
  menu.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  const kept = options.findIndex(([value]) => value === place.get(id));
  menu.selectedIndex = kept >= 0 ? kept : fallback;
  menu.disabled = options.length < 2;
  return menu.value;
}

// The latest step, or the nearest to the reader's: a growing run's page holds other steps each time.
function usualFile(files) {
  if (place.has("step")) return nearest(files.map((file) => file.step), Number(place.get("step")));
  const latest = files.findLastIndex((file) => file.label.startsWith("Step"));
  return latest < 0 ? files.length - 1 : latest;
}

// A group whose rewards differ teaches more than one whose samples all scored alike.
const hasSignal = (group) => new Set(group.samples.map((sample) => sample.reward)).size > 1;

function groupChoice(file, group, isChosen, isFound) {
  const radio = Object.assign(element("input"), { type: "radio", name: "group", checked: isChosen });
  radio.addEventListener("change", () => {
    keep({ file: file.label, step: file.step, group: group.name });
    byId("file").value = file.label;
    showGroup(file, group);
  });
  const where = element("small", "", isFound ? `${file.label}, group ${group.name}` : `Group ${group.name}`);
  const title = element("span", "", element("bdi", "", group.title), where);
  return element("label", "", radio, element("b", "", group.reward === null ? "–" : group.reward), title);
}

function showSamples() {
  const run = offer("run", data.runs.map(({ name }) => [name, name]));
  const { files, files_on_disk } = data.samples[data.runs.findIndex(({ name }) => name === run)];
  offer("file", files.map(({ label }) => [label, label]), usualFile(files));
  const file = files[byId("file").selectedIndex];
  const words = byId("find").value.trim().toLowerCase();
  const prompts = (group) => group.samples.flatMap(passages).flatMap(({ kind, text }) => (kind === "prompt" ? [text] : []));
  const matches = (group) => [group.prompt, group.title, group.origin, ...prompts(group)].join("\n").toLowerCase().includes(words);
  const listed = (words || !file ? files : [file]).flatMap((file) => file.groups.filter(matches).map((group) => [file, group]));
  const here = listed.filter(([its]) => its === file);
  const chosen =
    here.find(([, group]) => group.name === place.get("group")) ?? here.find(([, group]) => hasSignal(group)) ?? here[0] ?? listed[0];
  byId("groups").replaceChildren(...listed.map((pair) => groupChoice(...pair, pair === chosen, words)));
  byId("browser").hidden = !chosen;
  byId("controls").hidden = !file && data.runs.length === 1;
  const nothing = file ? "No prompt on this page has these words." : "This run has no samples.";
  byId("coverage").textContent = chosen ? coverage(files.length, files_on_disk, chosen[0]) : nothing;
  if (!chosen) return;
  byId("file").value = chosen[0].label;
  showGroup(...chosen);
  const item = byId("groups").querySelector(":checked").parentElement;
  byId("groups").scrollTop = item.offsetTop - byId("groups").clientHeight / 3;
}

function coverage(embedded, onDisk, file) {
  const parts = [];
  if (embedded < onDisk) parts.push(`${embedded} of ${counted(onDisk)} sample files`);
  if (file.has_more_groups) parts.push(`this step's first ${file.groups.length} groups`);
  const cut = file.groups.find((group) => group.samples.length < group.size);
  if (cut) parts.push(`${cut.samples.length} of a group's ${cut.size} samples`);
  return parts.length ? `This page holds ${parts.join(", ")}. The rest is in the run's samples folder.` : "";
}

for (const id of ["run", "file", "shade", "find"]) {
  byId(id).addEventListener("input", ({ target }) => {
    keep({ [id]: target.value || null });
    const { files } = data.samples[byId("run").selectedIndex];
    if (id === "file") keep({ step: files[target.selectedIndex].step });
    showSamples();
  });
}
byId("extreme").addEventListener("click", () => {
  document.querySelector(".token.extreme").dispatchEvent(new Event("reveal", { bubbles: true }));
});
byId("find").value = place.get("find") ?? "";
showSamples();
