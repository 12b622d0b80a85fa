// The report: the explorer's components, with data that is part of the page. See report/page.py.

import { count, fill, h } from "./dom.js";
import { chart } from "./chart.js";
import { caseCard, notes, pooledParts, sides, verdictLine } from "./comparison.js";
import { button, empty, form, iconButton, pill, select, tiles } from "./controls.js";
import { rowDetail } from "./detail.js";
import { frame } from "./frame.js";
import { drawScenarios, outcomes } from "./scenarios.js";

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 50;
const REGRESSIONS = ["worse", "new_error"];
const TONES = { passed: "good", failed: "bad", error: "bad", regressed: "bad" };

/** A table that Python has written, with all its text escaped. */
const card = (html) => Object.assign(h(".ex-panel.ex-card"), { innerHTML: html });

/** A view of fixed parts. `build` gets a function that makes a chart's panel. */
const fixedView = (build) => (view) => {
  const charts = [];
  const figure = (layouts, options) => {
    const made = chart(view, { ...options, toolbar: true });
    charts.push(() => made.draw(layouts[view.width()]));
    return made.element;
  };
  const element = h(".ex-view", build(figure, view));
  return { element, refresh: () => Promise.all(charts.map((draw) => draw())) };
};

const verdicts = (lines) => lines.map(([verdict, sentence]) => verdictLine(verdict, sentence));

const overviewView = fixedView((figure, view) => [
  data.subject && h("h2", data.subject),
  tiles(data.tiles),
  data.comparisons.map((one) => [
    h("h2", one.title),
    verdicts(one.verdicts.slice(0, 3)),
    verdicts(one.crashes),
    one.pooled?.disagree && pooledParts(one.pooled),
    h(
      "p",
      button(
        `See the comparison: ${one.tally}`,
        view.guard(() => view.show("comparison")),
      ),
    ),
  ]),
  data.notes.map((note) => h("p", note)),
  data.overview.map((layouts) => figure(layouts)),
  card(data.summary),
]);

const comparisonView = fixedView((figure, view) => [
  data.comparisons.map((one, comparison) => {
    const list = (wanted) =>
      view.open("cases", { execution: null, changes: { comparison, ...wanted } });
    const onClick = ([variant, metric]) => list({ variant, metric });
    return [
      h("h2", one.title),
      verdicts(one.verdicts),
      verdicts(one.crashes),
      notes(one.notes),
      one.pooled && pooledParts(one.pooled),
      figure(one.figure, one.paired && { onClick, hint: "Click a bar for its cases" }),
      card(one.table),
      one.regressions.length > 0 &&
        h(
          ".ex-row.ex-wrap",
          h("h3.ex-grow", "Some of the largest regressions"),
          button(
            "See them all among the cases",
            view.guard(() => list({ regressed: true })),
          ),
        ),
      one.regressions.map((item) => caseCard(view, item.labels, item)),
    ];
  }),
  !data.comparisons.length &&
    empty(
      "Nothing was compared",
      "It takes two executions, models or prompts that share cases and a metric.",
    ),
  data.notes.map((note) => h("p", note)),
]);

const historyView = fixedView((figure) => [
  data.history.map((layouts) => figure(layouts)),
  data.executions && card(data.executions),
  data.choices.execution.length === 1 &&
    h("p.ex-note", "Each metric's trend appears here once there is a second execution."),
]);

/** Every text in a row, for the search. */
function searchText(row) {
  const texts = (value) =>
    value && typeof value === "object" ? Object.values(value).flatMap(texts) : [value];
  const said = [...row.turns, ...row.references].map(({ role, ...rest }) => rest);
  const parts = [
    row.id,
    row.title,
    row.tags,
    said,
    row.scores.map((one) => one.reason),
    row.metadata,
    row.steps,
  ];
  return (row.searchText ??= texts(parts).join("\n").toLowerCase());
}

function isChange({ comparison, variant, metric, regressed }, change) {
  if (change.comparison !== comparison) return false;
  return regressed
    ? REGRESSIONS.includes(change.change)
    : change.variant === variant && change.metric === metric;
}

/** Whether a row, or a group of the tree, is of the chosen execution and variant. */
const inGroup = (state, group) =>
  ["execution", "variant"].every((key) => state[key] === null || state[key] === group[key]);

function matching(state) {
  const words = state.search.toLowerCase().split(/\s+/).filter(Boolean);
  return data.cases.filter(
    (row) =>
      inGroup(state, row) &&
      (!state.failed || row.status === "failed" || row.status === "error") &&
      (state.tag === null || row.tags?.includes(state.tag)) &&
      (!state.path || `${row.title}.`.startsWith(`${state.path}.`)) &&
      (!state.changes || row.changes?.some((change) => isChange(state.changes, change))) &&
      words.every((word) => (row.searchText ?? searchText(row)).includes(word)),
  );
}

/** What a list of changed cases lacks, in words, since a large report holds only some. */
function missingChanges(wanted) {
  const sum = (changes) => changes.filter((change) => isChange(wanted, change));
  const all = sum(data.change_counts).reduce((total, one) => total + one.count, 0);
  const held = sum(data.cases.flatMap((row) => row.changes ?? [])).length;
  return (
    held < all && `This report has room for only ${count(held)} of these ${count(all)} changes.`
  );
}

function against(view, row) {
  const byBaseline = Map.groupBy(row.changes ?? [], (c) => `${c.baseline}\n${c.baseline_output}`);
  return [...byBaseline.values()].map((changes) => {
    const [{ baseline, baseline_output: output, variant }] = changes;
    const reason = changes
      .map((change) => change.baseline_reason)
      .filter(Boolean)
      .join("\n");
    const mark = (c) => pill(`${c.metric}: ${c.text}`, c.change === "better" ? "better" : "bad");
    const answer = row.turns.findLast(({ role }) => role === "assistant")?.text;
    const pair = { old: { pieces: [[output]], reason }, new: { pieces: [[answer]] } };
    return h(
      ".ex-case",
      h(
        "header.ex-row.ex-wrap",
        h("strong.ex-text.ex-grow", `Against ${baseline}`),
        changes.map(mark),
      ),
      sides(view, [baseline, variant], pair),
    );
  });
}

function caseRow(view, row) {
  // In a later comparison, it is only worse than another variant of its own execution.
  const regressed = row.changes?.some((one) => isChange({ comparison: 0, regressed: true }, one));
  const status = regressed
    ? "regressed"
    : row.status === "unscored" && !data.tree
      ? "ok"
      : row.status;
  const where = [data.choices.execution.length > 1 && row.execution, row.variant];
  where.push(row.iteration > 1 && `repeat ${row.iteration}`);
  const summary = h(
    "summary",
    pill(status, TONES[status] ?? "plain"),
    h("span.ex-text", h("strong", row.title), " ", h("small", where.filter(Boolean).join(" · "))),
    h("span.ex-clip.ex-note", row.preview),
  );
  const details = h("details.ex-listed", summary);
  const open = () => details.append(h(".ex-detail-body", rowDetail(view, row), against(view, row)));
  details.addEventListener("toggle", open, { once: true });
  return details;
}

function casesView(view) {
  const { state } = view;
  const filters = h(".ex-row.ex-wrap");
  const nodes = h("div");
  const status = h(".ex-row.ex-wrap.ex-status", { "aria-live": "polite" });
  const list = h("div");
  const narrow = view.guard((changes) => {
    Object.assign(state, changes);
    refresh();
  });
  const search = h("input.ex-grow", {
    type: "search",
    value: state.search,
    "aria-label": "Search",
    placeholder: "Search names, inputs, outputs and reasons",
    // A search begins on every execution. The drop-down shows that, and can narrow it again.
    oninput: () => narrow({ search: search.value, ...(!state.search && { execution: null }) }),
  });

  function drawFilters() {
    const one = ([key, values]) => {
      const options = values.map((value) => ({ value, label: value }));
      const all = { value: null, label: `All ${key}s` };
      const shown = values.length > (key === "tag" ? 0 : 1);
      return (
        shown && select([all, ...options], state[key], (value) => narrow({ [key]: value }), key)
      );
    };
    const onchange = ({ target }) => narrow({ failed: target.checked });
    const box = h("input", { type: "checkbox", checked: state.failed, onchange });
    fill(filters, Object.entries(data.choices).map(one), h("label.ex-row", box, "Failed only"));
  }

  /** Its counts are of all results, whether or not the report lists them. */
  function drawTree() {
    const groups = data.groups.flatMap((group, place) => (inGroup(state, group) ? place : []));
    const keep = (node) => {
      const { passed, failed, errors, unscored } = outcomes(node, groups);
      return failed + errors + (state.failed ? 0 : passed + unscored) > 0;
    };
    const onName =
      ({ path }) =>
      () =>
        narrow({ path, expanded: [...new Set([...state.expanded, path])] });
    const options = {
      onChange: view.guard(drawTree),
      onName,
      keep,
      chosen: state.path,
      fixed: true,
    };
    drawScenarios(nodes, data.tree, [{ label: "Pass rate", groups }], state, options);
  }

  function drawCases() {
    const rows = matching(state);
    const elsewhere = state.search
      ? matching({ ...state, execution: null }).length - rows.length
      : 0;
    const chip = (text, cleared) =>
      h(
        ".ex-chip",
        h("span.ex-clip", text),
        iconButton("close", "Remove this filter", () => narrow(cleared)),
      );
    const { regressed, metric, variant } = state.changes ?? {};
    fill(
      status,
      h(
        "span.ex-note",
        rows.length
          ? `${count(rows.length)} of ${count(data.cases.length)} listed`
          : "Nothing matches. Clear the search or a filter.",
      ),
      elsewhere > 0 &&
        button(`${count(elsewhere)} more in other executions`, () => narrow({ execution: null })),
      state.path && chip(state.path, { path: "" }),
      state.changes && [
        chip(regressed ? "regressions" : `${metric} changed in ${variant}`, { changes: null }),
        h("strong", missingChanges(state.changes)),
      ],
    );
    let listed = 0;
    const showMore = () => {
      more.before(...rows.slice(listed, (listed += PAGE)).map((row) => caseRow(view, row)));
      more.hidden = listed >= rows.length;
    };
    const more = h(".ex-row.ex-answers", button("Show more cases", showMore));
    fill(list, more);
    showMore();
  }

  function refresh() {
    drawFilters();
    if (data.tree) drawTree();
    drawCases();
  }
  const element = h(
    ".ex-view",
    form(".ex-row.ex-wrap", () => {}, search, filters),
    data.left_out && h("p.ex-left-out", data.left_out),
    h(
      data.tree ? ".ex-sidebar" : "div",
      data.tree && h(".ex-panel", nodes),
      h(".ex-list", status, list),
    ),
  );
  return { element, refresh };
}

// The newest execution comes first: a pass rate of all together would be that of none.
const cases = {
  search: "",
  execution: data.choices.execution[0] ?? null,
  variant: null,
  tag: null,
};
Object.assign(cases, { failed: false, path: "", changes: null, expanded: [], listed: {} });
const defaults = { overview: {}, comparison: {}, history: {}, cases };

async function send({ action, args }) {
  if (action === "open") return { view: "overview", defaults, states: structuredClone(defaults) };
  if (data.files[args.reference]) return data.files[args.reference];
  throw new Error("It is not in this report, which has no room for it.");
}

const views = {
  overview: overviewView,
  comparison: comparisonView,
  history: historyView,
  cases: casesView,
};
frame(document.querySelector("main"), views, { send, links: true, loadPlotly() {} });
