// Each metric over executions, and pass rates down the tree of scenario names.

import { fill, h, latest } from "./dom.js";
import { chart } from "./chart.js";
import { choice, empty, panel } from "./controls.js";
import { drawScenarios } from "./scenarios.js";

export function historyView(view) {
  const { state, ask, guard } = view;
  const controls = h(".ex-row.ex-wrap.ex-controls");
  const figure = h("div");
  const note = h("small");
  const nodes = h("div");
  const tree = panel(["Pass rate by scenario", note], nodes);
  tree.hidden = true;

  /** Go where a point or a cell leads: to what changed, or else to its results. */
  async function step(args) {
    const { view: name, state: chosen, notice } = await ask("step", args);
    if (view.offers(name)) await view.open(name, chosen);
    if (notice) view.notify(notice, "plain");
  }
  const leads = view.offers("compare");
  const onClick = ([execution, metric, line]) => step({ execution, metric, line });
  const trend = chart(view, leads ? { onClick, hint: "Click a point to see what changed" } : {});

  const loadTrend = latest(() => ask("trend"), drawTrend);
  const loadTree = latest(() => ask("tree"), drawTree);
  const refresh = () => Promise.all([loadTrend(), loadTree()]);
  const choose = guard((changes) => {
    Object.assign(state, changes);
    fill(nodes);
    return refresh();
  });

  async function drawTrend(found) {
    if (found.advice) return fill(figure, empty(...found.advice));
    const one = (name, label, options) =>
      choice(label, { options, chosen: state[name] }, (value) => choose({ [name]: value }));
    const narrow = (column, value) => choose({ within: { ...state.within, [column]: value } });
    fill(
      controls,
      one("metric", "Metric", found.metrics),
      one("last", "Executions", found.spans),
      found.within.map((one) => choice(`Within ${one.column}`, one, (v) => narrow(one.column, v))),
    );
    const single =
      "There is one execution so far. Run the cases under another name to see a trend.";
    if (found.single) return fill(figure, h("p.ex-note", single));
    fill(figure, trend.element);
    await trend.draw(found.figure);
  }

  function drawTree(found) {
    tree.hidden = !found;
    if (!found) return;
    fill(note, found.note, leads && " Click a cell to see what changed.");
    const results = ({ path }) => ({
      filters: [{ field: "scenario", operator: "is", values: [path] }],
    });
    drawScenarios(nodes, found.root, found.columns, state, {
      marksFalls: found.in_time_order,
      onChange: guard(loadTree),
      onName: (node) =>
        node.is_branch || !view.offers("results")
          ? null
          : guard(() => view.open("results", results(node))),
      onCell: leads && guard(({ path }, column) => step({ ...column.step, group: path })),
    });
  }

  return { element: h(".ex-view", controls, figure, tree), refresh };
}
