// The frame around the views: tabs, notices, and the code for what is on screen.

import { fill, h, icon } from "./dom.js";
import { button, iconButton } from "./controls.js";
import { connect } from "./kernel.js";
import { compareView } from "./compare.js";
import { datasetsView } from "./datasets.js";
import { evaluationsView } from "./evaluations.js";
import { historyView } from "./history.js";
import { labelView } from "./label.js";
import { rowsView } from "./rows.js";

// Each takes a `view` (see `show`) and returns {element, refresh}.
const VIEWS = {
  logs: rowsView,
  results: rowsView,
  compare: compareView,
  history: historyView,
  datasets: datasetsView,
  evaluations: evaluationsView,
  label: labelView,
};
const WAITING = "A cell may be running. If the kernel was restarted, run this cell again.";
const UNFILTERED = { dataset: null, filters: [], sql: "", page: 0, row: null };

/** What Enter does in any other page. Inside a cell, JupyterLab cancels it. */
function submitOnEnter(event) {
  const input = event.target;
  if (event.key !== "Enter" || event.isComposing || input.tagName !== "INPUT") return;
  event.preventDefault();
  if (input.form) input.form.requestSubmit();
  else input.blur();
}

export function mount(model, el, signal) {
  const tabs = h("nav.ex-tabs", { role: "tablist" });
  const notice = h(".ex-notice", { role: "status", hidden: true });
  const code = h(".ex-code", { hidden: true });
  const body = h(".ex-body");
  const codeButton = button([icon("code"), "Code"], guard(toggleCode), { "aria-pressed": false });
  const root = h(
    ".ex-root",
    // Without this, JupyterLab would take keys such as 1 and Y as commands for the cell.
    { "data-lm-suppress-shortcuts": true, onkeydown: submitOnEnter },
    h(
      "header.ex-header",
      tabs,
      h("span.ex-waiting", { title: WAITING }, "Waiting for the kernel…"),
      iconButton(
        "refresh",
        "Refresh",
        guard(() => current.refresh()),
      ),
      codeButton,
    ),
    notice,
    code,
    body,
  );
  el.append(root);

  const send = connect(model);
  const askExplorer = (action) => send({ action });
  let states;
  let current;
  let working = 0;
  let leaving = new AbortController();
  signal.addEventListener("abort", () => leaving.abort());

  function notify(text, tone) {
    notice.hidden = !text;
    notice.dataset.tone = tone;
    fill(
      notice,
      h("span", text),
      iconButton("close", "Dismiss", () => notify()),
    );
  }

  function complain(error) {
    if (error.name === "AbortError") return;
    notify(error.message, "bad");
    notice.scrollIntoView({ block: "nearest" });
  }

  /** A listener that shows that it is at work, and its errors, which a notebook would swallow. */
  function guard(listener) {
    return async (...args) => {
      notify();
      root.setAttribute("aria-busy", ++working > 0);
      try {
        await listener(...args);
        if (!code.hidden) await showCode();
      } catch (error) {
        complain(error);
      }
      root.setAttribute("aria-busy", --working > 0);
    };
  }

  async function showCode() {
    const text = await current.ask("code");
    const copy = button("Copy", async () => {
      await navigator.clipboard.writeText(text);
      fill(copy, "Copied");
    });
    fill(code, h("pre", text), navigator.clipboard && copy);
  }

  function toggleCode() {
    code.hidden = !code.hidden;
    codeButton.setAttribute("aria-pressed", !code.hidden);
  }

  async function show(name, changes = {}) {
    leaving.abort();
    leaving = new AbortController();
    const left = leaving.signal;
    const state = Object.assign(states[name], changes);
    // A view that has been left neither asks nor hears, or it would disturb the next.
    const ask = async (action, args = {}) => {
      left.throwIfAborted();
      return send({ view: name, action, state, args }).finally(() => left.throwIfAborted());
    };
    const view = {
      name,
      state,
      ask,
      askExplorer,
      guard,
      notify,
      complain,
      show,
      showRows: (other, selection) => show(other, { ...UNFILTERED, ...selection }),
      offers: (other) => other in states,
      onLeave: (listener) => left.addEventListener("abort", listener),
    };
    for (const tab of tabs.children) tab.setAttribute("aria-selected", tab.name === name);
    current = { ask, ...VIEWS[name](view) };
    fill(body, current.element);
    await current.refresh();
  }

  guard(async () => {
    const opened = await askExplorer("open");
    states = opened.states;
    const tab = (name) =>
      h("button", { role: "tab", name, onclick: guard(() => show(name)) }, name);
    fill(tabs, Object.keys(states).map(tab));
    await show(opened.view);
  })();
}
