// Building elements. Strings become text nodes, so users' text is never read as markup.

/** An element from "tag.class.class", optional attributes and `on…` listeners, then children. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null) continue;
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, children);
}

const FOCUSABLE = "button, input, select, summary, a, [tabindex]";

/** What a control is called, without any count or value in that, which may have changed. */
const nameOf = (control) =>
  control.tagName + (control.ariaLabel ?? control.textContent).replace(/[\d,]+%?$/, "");

/**
 * Replace an element's children, leaving out false, null and empty text. If one of them had the
 * keyboard's focus, the new control of that name gets it, or else the element itself.
 */
export function fill(element, ...children) {
  const active = element.getRootNode().activeElement;
  const held = active && active !== element && element.contains(active);
  const alike = () =>
    [...element.querySelectorAll(FOCUSABLE)].filter((other) => nameOf(other) === nameOf(active));
  const place = held && alike().indexOf(active);
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  if (held) {
    const heir = element.contains(active) ? active : alike()[place];
    if (!heir && !element.hasAttribute("tabindex")) element.tabIndex = -1;
    (heir ?? element).focus({ preventScroll: true });
  }
  return element;
}

/**
 * A function that loads and then draws. Calls made while it loads are merged into one, and only
 * the last answer is drawn, so fast clicking neither queues queries nor shows a stale page.
 */
export function latest(load, draw) {
  let loading = null;
  let outdated = false;
  async function run() {
    let outcome;
    while (outdated) {
      outdated = false;
      [outcome] = await Promise.allSettled([load()]);
    }
    loading = null;
    if (outcome.status === "rejected") throw outcome.reason;
    await draw(outcome.value);
  }
  return () => {
    outdated = true;
    return (loading ??= run());
  };
}

const ICONS = {
  up: "M5 7v7H2V7zM5 7l3-5c1.5 0 2 1 1.6 2.4L9.2 6H13c.8 0 1.3.7 1.1 1.5l-1.2 5.3c-.2.7-.7 1.2-1.5 1.2H5",
  down: "M5 9V2H2v7zM5 9l3 5c1.5 0 2-1 1.6-2.4L9.2 10H13c.8 0 1.3-.7 1.1-1.5l-1.2-5.3C12.7 2.5 12.2 2 11.4 2H5",
  close: "M4 4l8 8M12 4l-8 8",
  plus: "M8 3.5v9M3.5 8h9",
  left: "M10 3.5L5.5 8l4.5 4.5",
  right: "M6 3.5L10.5 8L6 12.5",
  open: "M4 6l4 4l4-4",
  code: "M5 4.5L1.5 8L5 11.5M11 4.5L14.5 8L11 11.5",
  refresh: "M13.5 8a5.5 5.5 0 1 1-1.8-4.1L13.5 5.5M13.5 2v3.5H10",
};

export function icon(name) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("class", "ex-icon");
  path.setAttribute("d", ICONS[name]);
  return svg;
}

export const count = (number) => number.toLocaleString("en-US");
