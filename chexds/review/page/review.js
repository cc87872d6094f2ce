// Names and metadata are the user's text, so they enter the page as text nodes, and never as markup.
"use strict";
const $ = (id) => document.getElementById(id);
const form = $("filters");
const state = { split: null, start: 0, total: 0, page: 1, cases: [], current: 0, zoom: 1, request: 0 };
const percent = (share) => `${(100 * share).toFixed(share < 0.01 ? 2 : 1)}%`;

function element(tag, text, ...children) {
  const made = document.createElement(tag);
  made.append(text ?? "", ...children);
  return made;
}

async function call(address, method = "GET") {
  try {
    const response = await fetch(address, { method });
    if (!response.ok) throw new Error((await response.json().catch(() => ({}))).error ?? response.statusText);
    return response;
  } catch (error) {
    throw error instanceof TypeError ? new Error("The server has ended. Run chexds review again.") : error;
  }
}

// Shows what went wrong in an action, where it would otherwise fail unseen.
const guarded = (action) => async (...values) => {
  try {
    await action(...values);
    $("error").hidden = true;
  } catch (error) {
    $("error").textContent = error.message;
    $("error").hidden = false;
  }
};

function buildFilters({ run, classes, groups }) {
  $("run").textContent = run;
  const finding = form.elements.finding;
  if (!finding.length) finding.append(new Option("any", ""), ...classes.map((name, n) => new Option(name, n)));
  $("groups").replaceChildren(...groups.map(([column, values]) => {
    const select = element("select", null, new Option("any", ""), ...values.map((value) => new Option(value, value)));
    select.name = `by:${column}`;
    return element("label", column, select);
  }));
}

const load = guarded(async (start, current = 0) => {
  const split = form.elements.split.value, request = ++state.request;
  if (split !== state.split) $("groups").replaceChildren();  // The other set has other values.
  const query = new URLSearchParams([...new FormData(form), ["start", start]]);
  const found = await (await call(`${split}/cases?${query}`)).json();
  if (request !== state.request) return;
  if (split !== state.split) buildFilters(found);
  Object.assign(state, { split, start, total: found.total, page: found.page, cases: found.cases });
  $("test-note").hidden = split !== "test";
  $("marked").textContent = found.marked;
  const span = `${(start + 1).toLocaleString("en")} to ${(start + found.cases.length).toLocaleString("en")}`;
  $("count").textContent = found.total ? `${span} of ${found.total.toLocaleString("en")}` : "No case fits these filters.";
  $("previous-page").disabled = start === 0;
  $("next-page").disabled = start + found.page >= found.total;
  $("list").replaceChildren(...found.cases.map(card));
  select(Math.min(current, found.cases.length - 1));
});

function card(one, number) {
  const image = Object.assign(new Image(), { loading: "lazy", alt: "", src: `${state.split}/${one.row}.png` });
  const [name, outcome, score] = [one.finding, one.outcome, percent(one.probability)].map((text) => element("span", text));
  name.className = "name";
  outcome.dataset.outcome = one.outcome;
  const button = element("button", image, name, outcome, score);
  button.className = one.doubtful ? "card doubtful" : "card";
  button.onclick = () => {
    select(number);
    $("case").scrollIntoView({ block: "nearest" });
  };
  return button;
}

function select(number) {
  const one = state.cases[state.current = number];
  $("case").hidden = !one;
  if (!one) return;
  [...$("list").children].forEach((button, place) => button.setAttribute("aria-current", place === number));
  $("outcome").textContent = `${one.outcome}:`;
  $("outcome").dataset.outcome = one.outcome;
  $("finding").textContent = one.finding;
  $("image").src = `${state.split}/${one.row}.png`;
  const facts = [
    ["probability", `${percent(one.probability)}, and the threshold is ${percent(one.threshold)}`],
    ["label", ["negative", "positive"][one.label] ?? "none"],
    ["all positive labels", one.labels.join(", ") || "none"],
    ["image", one.image], ["patient", one.patient], ...one.metadata,
  ];
  $("facts").replaceChildren(...facts.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
  showMark(one);
  zoom(1);
  $("heatmap").hidden = true;  // The last case's map must never stand beside this image.
  $("heat-note").textContent = "Drawing the heat map…";
  drawHeatmap();
}

// One at a time, so that holding a key down does not queue a map for each case that it passes.
let drawing = false;
async function drawHeatmap() {
  const one = state.cases[state.current];
  if (drawing || !one) return;
  drawing = true;
  let note = "Where the model found most evidence. Every map has a hot spot.", picture = null;
  try {
    const blob = await (await call(`${state.split}/${one.row}/${one.column}.png`)).blob(), reader = new FileReader();
    picture = await new Promise((done) => { reader.onload = () => done(reader.result); reader.readAsDataURL(blob); });
  } catch (error) {
    note = `No heat map: ${error.message}`;
  }
  drawing = false;
  if (one !== state.cases[state.current]) return drawHeatmap();
  if (picture) Object.assign($("heatmap"), { src: picture, hidden: false, alt: `The heat map for ${one.finding}` });
  $("heat-note").textContent = note;
}

function showMark(one) {
  $("list").children[state.cases.indexOf(one)]?.classList.toggle("doubtful", one.doubtful);
  if (one !== state.cases[state.current]) return;
  $("doubt").setAttribute("aria-pressed", one.doubtful);
  $("doubt").textContent = one.doubtful ? "Marked as doubtful" : "Mark the label as doubtful";
}

const toggleMark = guarded(async () => {
  const one = state.cases[state.current];
  if (!one) return;
  const doubtful = !one.doubtful;
  const response = await call(`${state.split}/${one.row}/${one.column}/mark`, doubtful ? "PUT" : "DELETE");
  one.doubtful = doubtful;
  showMark(one);
  $("marked").textContent = (await response.json()).marked;
});

function move(step) {
  const place = state.start + state.current + step;
  if (place < 0 || place >= state.total) return;
  const start = place - place % state.page;
  if (start !== state.start) return load(start, place - start);
  select(place - start);
  // Where the list lies below the case, scrolling to it would hide the case.
  if (getComputedStyle($("case")).position === "sticky") $("list").children[state.current].scrollIntoView({ block: "nearest" });
}

function turn(step) {
  const start = state.start + step * state.page;
  if (start >= 0 && start < state.total) load(start);
}

function zoom(factor) {
  state.zoom = Math.min(8, Math.max(1, factor));
  $("views").style.setProperty("--zoom", state.zoom);
}

const actions = {
  previous: () => move(-1), next: () => move(1), "previous-page": () => turn(-1), "next-page": () => turn(1),
  "zoom-in": () => zoom(state.zoom * 1.5), "zoom-out": () => zoom(state.zoom / 1.5), doubt: toggleMark,
};
const keys = {
  ArrowLeft: actions.previous, k: actions.previous, ArrowRight: actions.next, j: actions.next, d: toggleMark,
  PageUp: actions["previous-page"], PageDown: actions["next-page"],
  "+": actions["zoom-in"], "=": actions["zoom-in"], "-": actions["zoom-out"], 0: () => zoom(1),
};
for (const [id, action] of Object.entries(actions)) $(id).onclick = () => action();
document.onkeydown = (event) => {
  const action = keys[event.key] ?? keys[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target.tagName === "SELECT") return;
  event.preventDefault();
  action();
};
for (const view of document.querySelectorAll(".view")) {
  view.onpointermove = ({ clientX, clientY }) => {
    const { left, top, width, height } = view.getBoundingClientRect();
    $("views").style.setProperty("--origin", `${100 * (clientX - left) / width}% ${100 * (clientY - top) / height}%`);
  };
  view.ondblclick = () => zoom(state.zoom > 1 ? 1 : 3);
}
let byPointer = false;  // After a choice with the mouse, the keys go back to moving among cases.
form.onpointerdown = () => { byPointer = true; };
form.onkeydown = () => { byPointer = false; };
form.onchange = ({ target }) => {
  if (byPointer) target.blur();
  load(0);
};
form.reset();  // A reload would bring back the test set.
load(0);
