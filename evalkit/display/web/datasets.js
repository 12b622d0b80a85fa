// Saved datasets: open, evaluate, rename and delete them.

import { fill, h, latest } from "./dom.js";
import { button, empty, form, labelled, popover, submit, table } from "./controls.js";

export function datasetsView(view) {
  const { ask, guard } = view;
  const element = h(".ex-view");
  const refresh = latest(() => ask("listing"), draw);
  const change = guard(async (action, args) => {
    await ask(action, args);
    await refresh();
  });

  function actions({ name, view: target }) {
    const open = guard(() => view.open(target, { dataset: name }));
    const evaluate = guard(() => view.show("evaluations", { datasets: [`saved:${name}`] }));
    const rename = () => {
      const input = h("input", { required: true, value: name });
      const onSubmit = () => change("rename", { name, to: input.value });
      return form(".ex-stack", onSubmit, labelled("New name", input), submit("Rename"));
    };
    const confirm = () =>
      form(
        ".ex-stack",
        () => change("delete", { name }),
        h("p", `Delete “${name}”? Its rows and its evaluations are kept.`),
        submit("Delete dataset"),
      );
    return h(
      ".ex-row.ex-wrap.ex-actions",
      view.offers(target) && button("Open", open),
      view.offers("evaluations") && button("Evaluate", evaluate),
      popover(button("Rename"), rename),
      popover(button("Delete"), confirm),
    );
  }

  function draw(datasets) {
    if (!datasets.length) {
      const advice = "Filter the logs or the results, then press “Save as dataset”.";
      return fill(element, empty("No saved datasets", advice));
    }
    const row = (dataset) =>
      h(
        "tr",
        h("td.ex-wraps", h("strong", dataset.name)),
        h("td", dataset.source),
        h("td.ex-wide", { "data-tone": dataset.broken ? "bad" : null }, dataset.filter),
        h("td", { "data-kind": "number" }, dataset.rows),
        h("td", { "data-kind": "actions" }, actions(dataset)),
      );
    const headers = [
      ["Name", "Of", "Filter"].map((label) => h("th", label)),
      h("th", { "data-kind": "number" }, "Rows now"),
      h("th"),
    ];
    fill(
      element,
      h(".ex-list.ex-datasets", table(headers, datasets.map(row))),
      h("p.ex-note", "A saved dataset is live: it follows new rows that match its filter."),
    );
  }

  return { element, refresh };
}
