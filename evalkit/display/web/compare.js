// Variants against a baseline: the verdict, the differences, the grid, and the cases behind them.

import { count, fill, h, latest } from "./dom.js";
import { chart } from "./chart.js";
import { caseCard, notes, pooledParts, promptDiff, verdictLine } from "./comparison.js";
import { button, checklist, choice, empty, pager, panel, popover } from "./controls.js";
import { segments, select, table } from "./controls.js";
import { failureModes } from "./topics.js";

const FIRST_CASES = { change: null, page: 0 };

const startsWith = (keys, wanted) => keys && wanted.every((key, place) => key === keys[place]);

/** Put a band behind the bar whose cases are shown. */
function markBar({ data, layout }, keys) {
  const bar = data.find((trace) => trace.type === "bar" && startsWith(trace.customdata[0], keys));
  if (!bar) return;
  const across = { xref: `${bar.xaxis} domain`, x0: 0, x1: 1 };
  const down = { yref: bar.yaxis, y0: bar.y[0] - 0.5, y1: bar.y[0] + 0.5 };
  const look = { fillcolor: "rgba(47, 116, 208, 0.13)", line: { width: 0 }, layer: "below" };
  layout.shapes = [{ type: "rect", ...across, ...down, ...look }];
}

/** Outline the cell whose cases are shown. */
function markCell({ data, layout }, keys) {
  // Just inside the cell, since plotly cuts off what lies beyond the outer ones.
  const outline = (x, y) => ({ x0: x - 0.485, x1: x + 0.485, y0: y - 0.47, y1: y + 0.47 });
  layout.shapes = (data[0]?.customdata ?? [])
    .flatMap((row, y) => row.flatMap((cell, x) => (startsWith(cell, keys) ? outline(x, y) : [])))
    .map((shape) => ({ ...shape, type: "rect", line: { color: "#E69F00", width: 3 } }));
}

export function compareView(view) {
  const { state, ask, guard } = view;
  const controls = h(".ex-row.ex-wrap.ex-controls");
  const verdict = h(".ex-stack");
  const figures = h(".ex-figures");
  const cases = h(".ex-stack.ex-cases");
  const pooled = h("div");
  const losses = h("div");
  const modes = failureModes(view);
  const results = h(".ex-view", verdict, pooled, figures, losses, modes.element, cases);

  const onBar = ([variant, metric]) => focus({ variant, metric });
  const onCell = async ([model, prompt]) => focus(await ask("pick", { model, prompt }));
  const charts = {
    differences: chart(view, { onClick: onBar, hint: "Click a bar for its cases" }),
    grid: chart(view, { onClick: onCell, hint: "Click a cell" }),
    scores: chart(view, { onClick: onBar }),
  };

  const loadOverview = latest(() => ask("overview"), drawOverview);
  const loadCases = latest(() => ask("cases"), drawCases);
  const loadPooled = latest(
    () => ask("pooled"),
    (found) => fill(pooled, found && pooledParts(found, ({ state }) => focus(state))),
  );
  const loadLosses = latest(() => ask("losses"), drawLosses);

  async function refresh() {
    results.dataset.stale = true;
    await Promise.all([loadOverview(), loadCases()]);
    fill(pooled);
    fill(losses);
    fill(modes.element);
    results.dataset.stale = false;
    await Promise.all([loadPooled(), loadLosses(), modes.load()]); // Last, as the slowest.
  }
  const focus = guard((changes) => {
    Object.assign(state, FIRST_CASES, changes);
    return refresh();
  });
  const choose = (changes) => focus({ variant: null, ...changes });
  const browse = guard((changes) => {
    Object.assign(state, changes);
    return loadCases();
  });

  /** A button that says what is ticked, and opens the list. Nothing ticked means the default. */
  function several(name, label, { options, chosen }) {
    const some = chosen.length === options.length ? "All" : `${chosen.length} of ${options.length}`;
    const text = h("span.ex-clip", chosen.length === 1 ? chosen[0] : some);
    const trigger = h("button.ex-button.ex-dropdown", { "aria-label": label }, text);
    const list = () => checklist(options, chosen, () => choose({ [name]: [...chosen] }));
    return h(".ex-field", h("span", label), popover(trigger, list));
  }

  function drawControls(offer) {
    // Drawing them again would close a list in which the user is still ticking.
    const open = controls.querySelector(":popover-open");
    if (open) return (open.ontoggle = () => drawControls(offer));
    const narrow = (column, value) => choose({ within: { ...state.within, [column]: value } });
    fill(
      controls,
      offer && [
        choice("Compare by", offer.by, (by) =>
          choose({ by, baseline: null, candidates: [], within: {} }),
        ),
        choice("Baseline", offer.baseline, (baseline) => choose({ baseline, candidates: [] })),
        several("candidates", "Candidates", offer.candidates),
        several("metrics", "Metrics", offer.metrics),
        offer.groups.options.length > 1 &&
          choice("Scenarios", offer.groups, (group) => focus({ group })),
        offer.within.map((one) =>
          choice(`Within ${one.column}`, one, (v) => narrow(one.column, v)),
        ),
      ],
    );
  }

  async function drawOverview(found) {
    drawControls(found.controls);
    if (found.advice) {
      fill(figures);
      return fill(verdict, empty(...found.advice));
    }
    const crashes = found.crashes.map((line) => verdictLine(...line));
    fill(verdict, verdictLine(found.verdict, found.sentence, notes(found.notes)), crashes);
    markBar(found.differences, found.focus);
    figures.dataset.narrow = found.narrow;
    if (found.cell?.length === 2) markCell(found.grid, found.cell);
    const shown = Object.keys(charts).filter((name) => found[name]);
    fill(
      figures,
      shown.map((name) => charts[name].element),
    );
    await Promise.all(shown.map((name) => charts[name].draw(found[name])));
  }

  /** Where the cases that got worse are: by scenario group, and any slice that stands out. */
  function drawLosses(found) {
    if (!found) return fill(losses);
    const number = (tag, text) => h(tag, { "data-kind": "number" }, text);
    const row = ({ path, counts }) =>
      h(
        "tr",
        h(
          "td.ex-wraps",
          button(path, () => focus({ group: path })),
        ),
        counts.map((n) => number("td", count(n))),
      );
    const headers = [h("th", "Scenarios"), found.columns.map((name) => number("th", name))];
    const content = [
      found.slices.map((sentence) => h("p.ex-padded", sentence)),
      found.groups.length > 0 && table(headers, found.groups.map(row)),
    ];
    fill(losses, panel(["Where the loss is", h("small", found.note)], content));
  }

  function drawCases(found) {
    if (!found) return fill(cases);
    const { variant, metric, labels } = found;
    const turn = async (page) => {
      await browse({ page });
      cases.firstChild.scrollIntoView({ block: "nearest" });
    };
    fill(
      cases,
      h(
        ".ex-row.ex-wrap",
        h("h3", "Cases of"),
        select(found.variants, variant, (other) => focus({ variant: other, metric }), "Variant"),
        h("h3", "on"),
        select(found.metrics, metric, (other) => focus({ variant, metric: other }), "Metric"),
        h(".ex-grow"),
        found.changes
          ? segments(found.changes, state.change, (change) => browse({ change, page: 0 }))
          : h("span.ex-note", found.note),
      ),
      found.prompts.length > 0 && promptDiff(view, labels, found.prompts),
      found.cases.map((item) => caseCard(view, labels, item)),
      found.total ? pager(found, turn) : empty("No such cases", "Choose another group above."),
    );
  }

  return { element: h(".ex-view", controls, results), refresh };
}
