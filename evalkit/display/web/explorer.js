// The explorer: its views, and the Python for what is on screen.

import { fill, h, icon } from "./dom.js";
import { button, iconButton } from "./controls.js";
import { casesView } from "./cases.js";
import { compareView } from "./compare.js";
import { datasetsView } from "./datasets.js";
import { evaluationsView } from "./evaluations.js";
import { frame } from "./frame.js";
import { historyView } from "./history.js";
import { labelView } from "./label.js";
import { rowsView } from "./rows.js";
import { topicsView } from "./topics.js";

const VIEWS = {
  logs: rowsView,
  results: rowsView,
  steps: rowsView,
  sessions: rowsView,
  topics: topicsView,
  compare: compareView,
  history: historyView,
  datasets: datasetsView,
  cases: casesView,
  evaluations: evaluationsView,
  label: labelView,
};

/** Show the explorer in `el`. The host is a frame's, with `waiting`: what to say if it is slow. */
export function explorer(el, host) {
  const code = h(".ex-code", { hidden: true });
  const codeButton = button([icon("code"), "Code"], toggleCode, { "aria-pressed": false });
  const tools = [
    h("span.ex-waiting", host.waiting),
    iconButton("refresh", "Refresh", () => shown.refresh()),
    codeButton,
  ];
  const shown = frame(el, VIEWS, { ...host, tools, banner: code, onSettled });

  function toggleCode() {
    code.hidden = !code.hidden;
    codeButton.setAttribute("aria-pressed", !code.hidden);
    shown.guard(() => {})();
  }

  async function onSettled() {
    host.onSettled?.(shown.root);
    // Again, if a click changed the state while the code for the one before was on its way.
    for (let asked; !code.hidden && asked !== JSON.stringify(shown.current().state);) {
      const view = shown.current();
      asked = JSON.stringify(view.state);
      showCode(await view.ask("code").catch(() => "# There is no code for a view that failed."));
    }
  }

  function showCode(text) {
    const copy = button("Copy", async () => {
      await navigator.clipboard.writeText(text);
      fill(copy, "Copied");
    });
    fill(code, h("pre", text), navigator.clipboard && copy);
  }
}
