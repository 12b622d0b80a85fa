// Users' text reaches the page only through `element`, as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const whole = (count) => count.toLocaleString("en-US");
const PAGE = 50;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat().filter(Boolean));
  return made;
}

function button(className, text, onClick) {
  return Object.assign(element("button", className, text), { type: "button", onclick: onClick });
}

// Tabs and charts

function showTab() {
  const sections = [...document.querySelectorAll("main > section")];
  const chosen = sections.find((s) => `#${s.dataset.tab}` === location.hash) ?? sections[0];
  for (const section of sections) section.hidden = section !== chosen;
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.hash === `#${chosen.dataset.tab}`);
  }
  // A chart is drawn once it is visible, since a hidden one has no width.
  chosen.querySelectorAll(".chart").forEach(draw);
}

async function draw(holder) {
  const { data: traces, layout } = data.charts[holder.dataset.chart];
  const colour = (name) => getComputedStyle(holder).getPropertyValue(name);
  layout.font = { color: colour("--soft") };
  layout.title.font = { color: colour("--ink") };
  await Plotly.newPlot(holder, traces, layout, data.config);
  if (!holder.dataset.comparison) return;
  holder.on("plotly_click", ({ points: [{ customdata }] }) => {
    showChanges({ comparison: +holder.dataset.comparison, variant: customdata[0], metric: customdata[1] });
  });
}

// The filter

const state = { path: null, changes: null, limit: PAGE, open: new Set([""]), listed: new Map() };

function showChanges(wanted) {
  byId("filters").reset();
  if (byId("execution")) byId("execution").value = "";
  narrow({ path: null, changes: wanted });
  location.hash = "#cases";
  scrollTo(0, 0);
}

function narrow(changes = {}) {
  Object.assign(state, changes, { limit: PAGE });
  showTree();
  showCases();
}

function inGroup({ execution, variant }) {
  const allows = (id, value) => !byId(id)?.value || byId(id).value === `=${value}`;
  return allows("execution", execution) && allows("variant", variant);
}

function searchText(row) {
  row.searchText ??= [
    ["id", "scenario", "input", "output", "expected", "error", "context", "metadata", "tags"].map((key) => row[key]),
    row.metrics?.map((metric) => [metric.reason, metric.error]),
    row.transcript?.map((turn) => [turn.text, turn.tool_calls.map(Object.values)]),
  ].flat(Infinity).join("\n").toLowerCase();
  return row.searchText;
}

function matching() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const tag = byId("tag")?.value.slice(1);
  const failedOnly = byId("failed-only").checked;
  const wanted = Object.entries(state.changes ?? {});
  const changed = (row) => row.changes?.some((c) => wanted.every(([key, value]) => c[key] === value));
  return data.cases.filter(
    (row) =>
      inGroup(row) &&
      (!failedOnly || row.status === "failed" || row.status === "error") &&
      (!tag || row.tags?.includes(tag)) &&
      (!state.path || `${row.scenario}.`.startsWith(`${state.path}.`)) &&
      (!state.changes || changed(row)) &&
      words.every((word) => searchText(row).includes(word)),
  );
}

// The scenario tree. Its counts are of all results, whether or not the report lists them.

function outcomes(node) {
  const sum = { passed: 0, failed: 0, errors: 0, unscored: 0, cases: 0, cases_passed: 0 };
  for (const [group, ...counts] of node.outcomes) {
    if (inGroup(data.groups[group])) Object.keys(sum).forEach((key, i) => (sum[key] += counts[i]));
  }
  return sum;
}

function treeRow(node, sum) {
  const rated = sum.cases > 0;
  const percent = (100 * sum.cases_passed) / sum.cases;
  const filled = element("i");
  filled.style.width = `${percent}%`;
  const open = state.open.has(node.path);
  const flip = () => (open ? state.open.delete(node.path) : state.open.add(node.path));
  const toggle = button("toggle", open ? "▾" : "▸", () => (flip(), showTree()));
  toggle.setAttribute("aria-expanded", open);
  toggle.setAttribute("aria-label", `Scenarios under ${node.path}`);
  const choose = () => (state.open.add(node.path), narrow({ path: node.path || null }));
  // Neither a lone failure nor a lone pass is rounded away.
  const rounded = percent > 0 && percent < 100 ? Math.min(99, Math.max(1, Math.round(percent))) : percent;
  const row = element(
    "div",
    node.path === (state.path ?? "") ? "node chosen" : "node",
    node.children.length && node !== data.tree ? toggle : element("span"),
    button("name", node.path.split(".").pop() || (node === data.tree ? "All scenarios" : "(unnamed)"), choose),
    rated ? element("span", "meter", filled) : element("span"),
    element("span", "rate", rated ? `${rounded}%` : "–"),
  );
  const counts = ["passed", "failed", "errors", "unscored"].map((key) => `${whole(sum[key])} ${key}`);
  row.title = `${node.path}\n${counts.join(", ")}`.trim();
  return row;
}

function treeChildren(node) {
  const failedOnly = byId("failed-only").checked;
  const children = node.children
    .map((child) => [child, outcomes(child)])
    .filter(([, sum]) => sum.failed + sum.errors + (failedOnly ? 0 : sum.passed + sum.unscored));
  const listed = state.listed.get(node) ?? PAGE;
  const rows = children.slice(0, listed).flatMap(([child, sum]) => [
    treeRow(child, sum),
    state.open.has(child.path) && element("div", "branch", treeChildren(child)),
  ]);
  if (children.length > listed) {
    const more = () => (state.listed.set(node, listed + 4 * PAGE), showTree());
    return [...rows, button("rest", `Show ${whole(children.length - listed)} more`, more)];
  }
  return [...rows, node.left_out && element("p", "rest", `${whole(node.left_out)} more, counted above`)];
}

function showTree() {
  if (!data.tree) return;
  const rows = [treeRow(data.tree, outcomes(data.tree)), ...treeChildren(data.tree)];
  byId("nodes").replaceChildren(...rows.filter(Boolean));
}

// The cases

function block(heading, text, className = "") {
  return element("div", "", element("h3", "", heading), element("div", `text ${className}`, text));
}

function turnBlocks({ role, text, tool_calls: calls = [] }) {
  const called = calls.map((call) => block(`${role} calls ${call.name}`, call.arguments, "code"));
  return [(text || !calls.length) && block(role, text), ...called];
}

function metricRow({ name, text, passed, reason, error }) {
  const tone = error ? "error" : { true: "passed", false: "failed" }[passed] ?? "";
  const badge = element("span", `badge ${tone}`, error ? "error" : text);
  return element("div", "metric", element("span", "", name), badge, element("span", "soft", error ?? reason));
}

function changeBlocks(row) {
  const byBaseline = Map.groupBy(row.changes ?? [], (c) => `${c.baseline}\n${c.baseline_output}`);
  return [...byBaseline.values()].map((changes) => {
    const [{ baseline, baseline_output: output, variant }] = changes;
    const badges = changes.flatMap((c) => [" ", element("span", `badge ${c.change}`, `${c.metric}: ${c.text}`)]);
    const before = block(baseline, output);
    before.append(...changes.map((c) => element("p", "soft", c.baseline_reason)));
    return [
      element("p", "", element("b", "", `Against ${baseline}`), badges),
      element("div", "pair", before, block(variant, row.output)),
    ];
  });
}

function caseBody(row) {
  const simple = [{ role: "input", text: row.input }, { role: "output", text: row.output }];
  const turns = row.transcript ?? simple.filter((turn) => turn.text !== undefined);
  const optional = (name, className) => row[name] !== undefined && block(name, row[name], className);
  return element(
    "div",
    "body",
    turns.flatMap(turnBlocks),
    [optional("expected"), optional("error", "error")],
    row.metrics?.length && element("div", "", element("h3", "", "metrics"), row.metrics.map(metricRow)),
    changeBlocks(row).flat(),
    [optional("context"), optional("retrieved", "code"), optional("metadata", "code")],
    element("p", "soft", [row.facts, ...(row.tags ?? []).map((tag) => `#${tag}`), row.id].filter(Boolean).join(" · ")),
  );
}

function caseRow(row) {
  const regressed = row.changes?.some((change) => change.change === "worse");
  const status = regressed ? "regressed" : row.status;
  const repeat = row.iteration > 1 && element("span", "soft", ` repeat ${row.iteration}`);
  const where = [byId("execution") && row.execution, row.variant].filter(Boolean).join(" · ");
  const preview = [row.asked ?? row.input, row.error ?? row.output].filter(Boolean).map((text) => (text.length > 90 ? `${text.slice(0, 89)}…` : text));
  const summary = element(
    "summary",
    "",
    element("span", `badge ${status}`, status === "unscored" && !data.tree ? "ok" : status),
    element("span", "line", element("b", "", row.scenario ?? (row.facts || row.id)), repeat),
    element("span", "line soft", where),
    element("span", "line soft preview", preview.join("  →  ")),
  );
  const details = element("details", "case", summary);
  details.addEventListener("toggle", () => details.append(caseBody(row)), { once: true });
  return details;
}

function showCases() {
  const rows = matching();
  const { variant, metric, change } = state.changes ?? {};
  const chip = (text, cleared) => button("chip", `${text} ✕`, () => narrow(cleared));
  const count = rows.length
    ? `${whole(rows.length)} of ${whole(data.cases.length)} listed`
    : "Nothing matches. Clear the search or a filter.";
  byId("count").replaceChildren(
    element("span", "soft", count),
    state.path ? chip(state.path, { path: null }) : "",
    state.changes ? chip(change ? "regressions" : `${metric} changed in ${variant}`, { changes: null }) : "",
  );
  const more = button("more", "Show more", () => {
    more.before(...rows.slice(state.limit, (state.limit += 2 * PAGE)).map(caseRow));
    more.hidden = rows.length <= state.limit;
  });
  more.hidden = rows.length <= state.limit;
  byId("list").replaceChildren(...rows.slice(0, state.limit).map(caseRow), more);
}

byId("filters").addEventListener("input", () => narrow());
byId("filters").addEventListener("submit", (event) => event.preventDefault());
for (const link of document.querySelectorAll("a[data-comparison]")) {
  link.onclick = () => showChanges({ comparison: +link.dataset.comparison, change: "worse" });
}
addEventListener("hashchange", showTab);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showTab);
narrow();
showTab();
