// The small parts that every view is built from.

import { count, fill, h, icon } from "./dom.js";

/** A button. With `aria-disabled` it does nothing, but unlike a disabled one it keeps the focus. */
export function button(label, onClick, attributes = {}, selector = "button.ex-button") {
  const onclick = attributes["aria-disabled"] ? null : onClick;
  return h(selector, { type: "button", onclick, ...attributes }, label);
}

export const submit = (label) => h("button.ex-button.ex-primary", { type: "submit" }, label);

export const iconButton = (name, label, onClick, attributes = {}) =>
  button(
    icon(name),
    onClick,
    { title: label, "aria-label": label, ...attributes },
    "button.ex-button.ex-square",
  );

export const pill = (text, tone) => h("span.ex-pill", { "data-tone": tone, title: text }, text);

export const labelled = (label, control) => h("label.ex-field", h("span", label), control);

export const empty = (title, advice) => h(".ex-empty", h("strong", title), h("p", advice));

export const panel = (title, ...children) => h("section.ex-panel", h("h3", title), children);

export const folded = (title, ...children) => h("details", h("summary", title), children);

/** Headline figures, from [{label, value, note}]. */
export const tiles = (figures) =>
  h(
    ".ex-tiles",
    figures.map(({ label, value, note }) =>
      h(".ex-tile", h("span", label), h("strong", value), h("small", note)),
    ),
  );

/** A form that calls `onSubmit` where it would have left the page. */
export function form(selector, onSubmit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return h(`form${selector}`, { onsubmit }, children);
}

const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);

/** A drop-down of [{value, label}], whose values may be any JSON. */
export function select(options, value, onChange, label) {
  const onchange = ({ target }) => onChange(options[target.selectedIndex].value);
  return h(
    "select",
    { "aria-label": label, onchange },
    options.map((option) => h("option", { selected: same(option.value, value) }, option.label)),
  );
}

export const choice = (label, { options, chosen }, onChange) =>
  labelled(label, select(options, chosen, onChange, label));

/** A row of buttons, one of them pressed, from [{value, label, count}]. */
export function segments(options, value, onChange) {
  return h(
    ".ex-segments",
    options.map((option) =>
      button(
        [option.label, option.count != null && h("span.ex-count", count(option.count))],
        () => onChange(option.value),
        { "aria-pressed": option.value === value },
      ),
    ),
  );
}

/** Checkboxes for [{value, label, note}]. It edits the array `chosen` in place. */
export function checklist(options, chosen, onChange = () => {}) {
  const place = (option) => chosen.findIndex((value) => same(value, option.value));
  const item = (option) => {
    const onchange = ({ target }) => {
      if (target.checked) chosen.push(option.value);
      else chosen.splice(place(option), 1);
      onChange();
    };
    return h(
      "label",
      { title: option.hint },
      h("input", { type: "checkbox", checked: place(option) >= 0, onchange }),
      h("span", option.label),
      h("small", option.note),
    );
  };
  return h(".ex-checklist", options.map(item));
}

/** Make `trigger` open a floating panel, whose content is `build(close)`. */
export function popover(trigger, build) {
  const floating = h(".ex-popover", { popover: "auto" });
  const close = () => floating.hidePopover();
  floating.onbeforetoggle = ({ newState }) => fill(floating, newState === "open" && build(close));
  floating.addEventListener("toggle", () => floating.querySelector("input")?.focus());
  trigger.popoverTargetElement = floating;
  return h("span.ex-anchor", trigger, floating);
}

/** "21–40 of 1,200", with buttons for the pages on either side. */
export function pager({ page, size, total }, onTurn) {
  const last = Math.min(total, (page + 1) * size);
  return h(
    ".ex-pager",
    h("span", `${count(page * size + 1)}–${count(last)} of ${count(total)}`),
    iconButton("left", "Previous page", () => onTurn(page - 1), { "aria-disabled": page === 0 }),
    iconButton("right", "Next page", () => onTurn(page + 1), { "aria-disabled": last >= total }),
  );
}

/** A table from header cells and rows, which scrolls sideways when it must. */
export const table = (headers, rows) =>
  h(".ex-scroll", h("table.ex-table", h("thead", h("tr", headers)), h("tbody", rows)));
