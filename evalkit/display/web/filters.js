// The filter bar. A filter is {field, operator, values}; only Python turns it into a query.

import { count, fill, h, icon, latest } from "./dom.js";
import { button, checklist, form, iconButton, popover, select, submit } from "./controls.js";

const WORDS = {
  is: "is",
  is_not: "is not",
  contains: "contains",
  gt: ">",
  ge: "≥",
  lt: "<",
  le: "≤",
  between: "between",
  missing: "is missing",
  present: "is present",
};
const TIME_WORDS = { ...WORDS, ge: "from", lt: "before" };
const TIME_EXAMPLE = "2026-03-01 or 2026-03-01 14:30";

const word = (field, operator) => (field.kind === "time" ? TIME_WORDS : WORDS)[operator];
const typed = (operator) => ({ missing: 0, present: 0, between: 2 })[operator] ?? 1;

function valueLabel(field, value) {
  const named = field.names.find(([known]) => known === value);
  if (named) return named[1];
  if (value === null) return "(none)";
  return String(value) || "(empty)";
}

function describe(field, { operator, values }) {
  const joint = field.kind === "pair" ? " = " : operator === "between" ? " and " : ", ";
  return `${word(field, operator)} ${values.map((value) => valueLabel(field, value)).join(joint)}`;
}

/** The commonest values of a field, to tick, with a search box where there may be many. */
function choices(view, field, chosen) {
  const list = h("div", h("p.ex-note", "Loading…"));
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search" });
  const load = latest(
    () => view.ask("values", { field: field.name, search: search.value }),
    (found) => {
      const counts = new Map(
        [...field.names.map(([value]) => value), ...chosen].map((v) => [v, 0]),
      );
      for (const [value, rows] of found) counts.set(value, rows);
      const options = [...counts].map(([value, rows]) => ({
        value,
        label: valueLabel(field, value),
        note: count(rows),
      }));
      fill(list, options.length ? checklist(options, chosen) : h("p.ex-note", "No values."));
    },
  );
  search.oninput = view.guard(load);
  search.oninput();
  return [!field.names.length && search, list];
}

/** A list of suggestions for an input, which follows what is typed there. */
function suggestions(view, input, args) {
  const list = h("datalist", { id: `ex-${Math.random().toString(36).slice(2)}` });
  const load = latest(
    () => view.ask("values", { ...args(), search: input.value }),
    (found) =>
      fill(
        list,
        found.map(([value]) => value !== null && h("option", { value: String(value) })),
      ),
  );
  input.setAttribute("list", list.id);
  input.oninput = input.onfocus = () => load().catch(() => {}); // Typing works without them.
  return list;
}

function editor(view, field, existing, onApply) {
  const filter = structuredClone(
    existing ?? { field: field.name, operator: field.operators[0], values: [] },
  );
  const inputs = h(".ex-stack");
  const ticked = () => field.kind === "choice" && filter.operator !== "contains";
  const input = (label, place) =>
    h("input", {
      type: field.kind === "number" ? "number" : "text",
      step: "any",
      required: true,
      placeholder: field.kind === "time" ? TIME_EXAMPLE : label,
      "aria-label": label,
      value: filter.values[place] ?? "",
    });
  const draw = () => {
    const labels = [[], ["Value"], ["From", "To"]][typed(filter.operator)];
    if (ticked()) fill(inputs, choices(view, field, filter.values));
    else {
      const boxes = (field.kind === "pair" ? ["Key", "Value"] : labels).map(input);
      const args = (place) => () => ({ field: field.name, key: place ? boxes[0].value : null });
      fill(
        inputs,
        boxes,
        field.suggests && boxes.map((box, place) => suggestions(view, box, args(place))),
      );
    }
  };
  const changeOperator = (operator) => {
    const wasTicked = ticked();
    filter.operator = operator;
    if (!ticked() || !wasTicked) filter.values = [];
    draw();
  };
  const apply = () => {
    if (!ticked())
      filter.values = [...inputs.querySelectorAll("input")].map((element) => element.value);
    onApply(ticked() && !filter.values.length ? null : filter);
  };
  const operators = field.operators.map((value) => ({ value, label: word(field, value) }));
  draw();
  return form(
    ".ex-stack",
    apply,
    h(
      ".ex-row",
      h("strong.ex-clip.ex-grow", field.label),
      select(operators, filter.operator, changeOperator, "Operator"),
    ),
    inputs,
    submit("Apply"),
  );
}

/** Chips for the filters in force, and buttons that add more. */
export function filterChips(view, fields, onChange) {
  const { filters } = view.state;
  const replace = (old, filter) =>
    onChange([...filters.filter((other) => other !== old), filter].filter(Boolean));
  const edit = (field, existing, close) =>
    editor(view, field, existing, (filter) => {
      close();
      replace(existing, filter);
    });

  const chip = (filter) => {
    // A metric may have gone since. Python says so, and the chip must be there to remove.
    const gone = {
      name: filter.field,
      label: filter.field,
      names: [],
      operators: [filter.operator],
    };
    const field = fields.find(({ name }) => name === filter.field) ?? gone;
    const text = h(
      "span.ex-clip",
      { title: describe(field, filter) },
      h("strong", field.label),
      " ",
      describe(field, filter),
    );
    return h(
      ".ex-chip",
      popover(button(text), (close) => edit(field, filter, close)),
      iconButton("close", `Remove the filter on ${field.label}`, () => replace(filter, null)),
    );
  };
  const adder = (label, build) =>
    popover(h("button.ex-button.ex-add", { type: "button" }, icon("plus"), label), build);
  const menu = (close) => {
    const holder = h("div");
    const item = (field) =>
      button(h("span.ex-clip", field.label), () => {
        fill(holder, edit(field, null, close))
          .querySelector("input")
          ?.focus();
      });
    return fill(holder, h(".ex-menu", fields.map(item)));
  };
  const unused = (field) => field.quick && !filters.some((filter) => filter.field === field.name);

  return [
    filters.map(chip),
    fields.filter(unused).map((field) => adder(field.label, (close) => edit(field, null, close))),
    adder("More filters", menu),
  ];
}
