// Topics with their size, failure rate and cost, and the failure modes that Compare shows.

import { fill, h, latest } from "./dom.js";
import { button, choice, empty, panel, table } from "./controls.js";

const COLUMNS = { share: "Share", failing: "Failing", cost: "Cost" };

/** A figure with its note, over a bar that is full for the largest of its column. */
function measured(groups, column, tone) {
  const most = Math.max(...groups.map((group) => group[column].value ?? 0)) || 1;
  return (group) => {
    const { value, text, note } = group[column];
    const bar = h(".ex-amount", { "data-tone": tone });
    bar.style.width = `${(100 * (value ?? 0)) / most}%`;
    return h("td.ex-measured", h("strong", text), " ", h("small", note), bar);
  };
}

function named({ name, count, examples }, onClick) {
  const example = examples.find((text) => !name.includes(text.slice(0, 80)));
  return h(
    "td.ex-wraps.ex-named",
    onClick ? button(h("strong", name), onClick) : h("strong", name),
    " ",
    h("small", count),
    h("p.ex-note.ex-clip", { title: examples.join("\n") }, example),
  );
}

const noteLines = (notes) => h("p.ex-note", notes.join(" "));

export function topicsView(view) {
  const { state, ask, guard } = view;
  const element = h(".ex-view");
  const refresh = latest(() => ask("listing"), draw);
  const choose = guard((changes) => {
    Object.assign(state, changes);
    return refresh();
  });
  const find = guard(async ({ target }) => {
    const label = target.textContent;
    target.disabled = true;
    fill(target, "Reading the rows…");
    try {
      await ask("find");
    } finally {
      target.disabled = false;
      fill(target, label);
    }
    await refresh();
  });

  function draw(found) {
    const { topics, columns, dataset } = found;
    const controls = h(
      ".ex-row.ex-wrap.ex-controls",
      choice("Topics of", found.sources, (source) => choose({ source, column: null })),
      columns?.options.length > 1 && choice("Column", columns, (column) => choose({ column })),
      topics.length > 0 && choice("Failing on", found.metrics, (metric) => choose({ metric })),
      h(".ex-grow"),
      topics.length > 0 && found.can_add && button("Add the rows without a topic", find),
    );
    if (found.is_empty) return fill(element, controls, empty("No rows", "Choose others above."));
    if (!topics.length) {
      const advice =
        "Group these rows by what was asked. It runs on this machine, needs no key, and " +
        "downloads a small model the first time.";
      const start = empty("No topics yet", advice);
      start.append(button("Find topics", find, {}, "button.ex-button.ex-primary"));
      return fill(element, controls, start);
    }
    const open = ({ name }) => {
      const filters = [{ field: columns.chosen, operator: "is", values: [name] }];
      return view.offers(found.view) && guard(() => view.open(found.view, { dataset, filters }));
    };
    const cells = Object.keys(COLUMNS).map((column) =>
      measured(topics, column, column === "failing" ? "bad" : null),
    );
    const header = ([sort, label]) =>
      h(
        "th",
        { "aria-sort": state.sort === sort ? "descending" : null },
        h("button", { type: "button", onclick: () => choose({ sort }) }, label),
      );
    const row = (topic) =>
      h(
        "tr",
        named(topic, open(topic)),
        cells.map((cell) => cell(topic)),
      );
    const headers = [h("th", "Topic"), Object.entries(COLUMNS).map(header)];
    const listing = h(".ex-list.ex-groups", table(headers, topics.map(row)));
    fill(element, controls, listing, noteLines(found.notes));
  }

  return { element, refresh };
}

/** How the cases that got worse fail. They are grouped on request, since that takes a model. */
export function failureModes(view) {
  const element = h("div");
  const title = "How they fail";

  function draw({ modes, notes }) {
    const share = measured(modes, "share", "bad");
    const open = ({ sql }) =>
      view.offers("results") && view.guard(() => view.open("results", { sql }));
    const rows = modes.map((mode) => h("tr", named(mode, open(mode)), share(mode)));
    const listing = table([h("th", "Failure mode"), h("th", "Share")], rows);
    fill(element, panel(title, h(".ex-groups", listing), h(".ex-padded", noteLines(notes))));
  }

  function offer(found) {
    if (!found) return fill(element);
    const group = view.guard(async () => draw(await view.ask("failure_modes", { group: true })));
    const invitation = h(".ex-row.ex-wrap.ex-padded", button("Find failure modes", group));
    invitation.append(h("span.ex-note", found.advice));
    fill(element, panel(title, invitation));
  }

  return { element, load: latest(() => view.ask("failure_modes"), offer) };
}
