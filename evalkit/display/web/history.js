// Each metric over executions, and pass rates down the tree of scenario names.

import { fill, h, icon } from "./dom.js";
import { chart } from "./chart.js";
import { button, choice, empty, panel, table } from "./controls.js";
import { latest } from "./kernel.js";

export function historyView(view) {
  const { state, ask, guard } = view;
  const controls = h(".ex-row.ex-wrap.ex-controls");
  const figure = h("div");
  const tree = h("div");

  const onClick = async ([execution, metric, line]) =>
    view.show("compare", await ask("step", { execution, metric, line }));
  const hint = "Click a point to see what changed";
  const trend = chart(view, view.offers("compare") ? { onClick, hint } : {});

  const loadTrend = latest(() => ask("trend"), drawTrend);
  const loadTree = latest(() => ask("tree"), drawTree);
  const refresh = () => Promise.all([loadTrend(), loadTree()]);
  const choose = guard((changes) => {
    Object.assign(state, changes);
    return refresh();
  });

  async function drawTrend(found) {
    if (found.advice) return fill(figure, empty(...found.advice));
    const narrow = (column, value) => choose({ within: { ...state.within, [column]: value } });
    fill(
      controls,
      choice("Metric", { options: found.metrics, chosen: state.metric }, (metric) =>
        choose({ metric }),
      ),
      choice("Executions", { options: found.spans, chosen: state.last }, (last) =>
        choose({ last }),
      ),
      found.within.map((one) => choice(`Within ${one.column}`, one, (v) => narrow(one.column, v))),
    );
    const single =
      "There is one execution so far. Run the cases under another name to see a trend.";
    if (found.single) return fill(figure, h("p.ex-note", single));
    fill(figure, trend.element);
    await trend.draw(found.figure);
  }

  const toggle = guard(({ path, expanded }) => {
    const others = state.expanded.filter((other) => other !== path);
    state.expanded = expanded ? others : [...others, path];
    return loadTree();
  });
  const openCase = guard(({ path }) =>
    view.showRows("results", { filters: [{ field: "scenario", operator: "is", values: [path] }] }),
  );

  function nodeName(node) {
    const text = h("span.ex-clip", { title: node.path }, node.name);
    if (node.kind === "branch") {
      const arrow = icon(node.expanded ? "open" : "right");
      return button([arrow, text], () => toggle(node), { "aria-expanded": node.expanded });
    }
    return node.kind === "case" && view.offers("results")
      ? button(text, () => openCase(node))
      : text;
  }

  function drawTree(found) {
    if (!found) return fill(tree);
    const rate = ({ text, share, hint: title }) =>
      h(
        "td",
        { title },
        h(".ex-rate", h("span", text), share != null && h("progress", { value: share })),
      );
    const row = (node) =>
      h(
        "tr",
        { "data-node": node.kind },
        h("td.ex-node", { style: `--depth: ${node.depth}` }, nodeName(node)),
        node.rates.map(rate),
      );
    const lines = (parts) => parts.map((part) => h("div", part));
    const headers = [["Scenario"], ...found.columns].map((parts) => h("th.ex-wraps", lines(parts)));
    const title = ["Pass rate by scenario", h("small", found.note)];
    fill(tree, panel(title, table(headers, found.nodes.map(row))));
  }

  return { element: h(".ex-view", controls, figure, tree), refresh };
}
