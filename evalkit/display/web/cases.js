// Case sets: the view in which they are read and corrected, and the button that adds a row to one.

import { count, fill, h, latest } from "./dom.js";
import { button, choice, empty, form, labelled, pager, popover, submit } from "./controls.js";
import { conversation, turn } from "./detail.js";

let lastSet; // The set that a row was added to last.

/** "Add to cases" for one row, with a box for the right answer. */
export function addToCases(view, rowId) {
  function build(close) {
    const name = h("input", { required: true, value: lastSet ?? "regressions" });
    const answer = h("textarea", { placeholder: "If you know it" });
    const known = h(".ex-row.ex-wrap");
    view.tell("case_set_names").then((names) => {
      const pick = (one) => button(h("span.ex-clip", one), () => (name.value = one));
      fill(known, names.map(pick));
    }, view.complain);
    const add = view.guard(async () => {
      const args = { row_id: rowId, name: name.value.trim(), expected: answer.value };
      const said = await view.ask("add_to_cases", args);
      lastSet = args.name;
      close();
      view.notify(said, "good");
    });
    const fields = [labelled("Case set", name), known, labelled("The right answer", answer)];
    return form(".ex-stack", add, fields, submit("Add"));
  }
  return popover(button("Add to cases"), build);
}

export function casesView(view) {
  const { state, ask, guard } = view;
  const controls = h(".ex-row.ex-wrap.ex-controls");
  const list = h(".ex-stack");
  const drafts = new Map(); // What has been typed and not saved, which a redraw must not lose.
  const refresh = latest(() => ask("listing"), draw);
  const choose = guard((changes) => {
    Object.assign(state, { page: 0 }, changes);
    return refresh();
  });
  const change = guard(async (action, args, draft) => {
    const said = await ask(action, args);
    drafts.delete(draft);
    await refresh();
    view.notify(said, "good");
  });

  function card(one, editable) {
    const { scenario } = one;
    const key = JSON.stringify([state.name, scenario]);
    const typed = () => (editable && drafts.get(key)) || {};
    const save = submit("Save");
    save.disabled = !Object.keys(typed()).length;
    const box = (field, label) =>
      labelled(
        label,
        h("textarea", {
          value: typed()[field] ?? one[field],
          readOnly: !editable,
          oninput: ({ target }) => {
            drafts.set(key, { ...typed(), [field]: target.value });
            save.disabled = false;
          },
        }),
      );
    return h(
      ".ex-case.ex-kept",
      h(
        "header.ex-row",
        h("strong.ex-clip", { title: scenario }, scenario),
        h("span.ex-note.ex-grow.ex-clip", one.note),
        editable && button("Remove", () => change("remove", { scenario }, key)),
      ),
      form(
        ".ex-sides",
        () => change("edit", { scenario, ...typed() }, key),
        h(
          ".ex-side",
          one.input === null ? conversation(view, one.turns) : box("input", "Input"),
          one.references.map((each) => turn(view, each)),
        ),
        h(".ex-side", box("expected", "Expected answer"), editable && h(".ex-row", save)),
      ),
    );
  }

  function draw(found) {
    if (!found) {
      const advice = "Open a log or a result and press “Add to cases”, or call ws.cases.add().";
      fill(controls);
      return fill(list, empty("No case sets", advice));
    }
    Object.assign(state, { name: found.names.chosen, page: found.page });
    const onchange = ({ target }) => choose({ search: target.value });
    fill(
      controls,
      choice("Case set", found.names, (name) => choose({ name, version: null })),
      choice("Version", found.versions, (version) => choose({ version })),
      labelled("Search", h("input", { value: state.search, "aria-label": "Search", onchange })),
    );
    fill(
      list,
      h("p.ex-note", `${count(found.unanswered)} of ${count(found.all)} without an answer.`),
      found.cases.map((one) => card(one, found.editable)),
      found.total ? pager(found, (page) => choose({ page })) : empty("No cases match", ""),
    );
  }

  return { element: h(".ex-view", controls, list), refresh };
}
