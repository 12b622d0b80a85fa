// Evaluations: start one, watch its status, and read its datasets side by side.

import { fill, h } from "./dom.js";
import { chart } from "./chart.js";
import {
  button,
  checklist,
  empty,
  form,
  labelled,
  panel,
  pill,
  submit,
  table,
} from "./controls.js";
import { latest } from "./kernel.js";

const POLL_MS = 700;
const STATUSES = {
  in_progress: ["in progress", "busy"],
  completed: ["completed", "good"],
  error: ["error", "bad"],
};
const status = (evaluation) => pill(...STATUSES[evaluation.status]);

export function evaluationsView(view) {
  const { state, ask, guard } = view;
  const setup = h("div");
  const list = h("div");
  const outcome = h("div");
  const figure = chart(view);
  let poll;
  view.onLeave(() => clearTimeout(poll));

  const loadList = latest(() => ask("listing"), drawList);
  const loadOutcome = latest(() => ask("outcome"), drawOutcome);
  const load = () => Promise.all([loadList(), loadOutcome()]);

  function drawSetup({ datasets, evaluators, judge: defaultJudge }) {
    const name = h("input", { required: true, placeholder: "Such as march-review" });
    const judge = h("input", {
      value: state.judge,
      placeholder: defaultJudge ?? "Such as gpt-5-mini",
      oninput: () => (state.judge = judge.value),
    });
    const budget = h("input", {
      type: "number",
      min: 0,
      step: "any",
      value: state.budget_usd,
      placeholder: "No limit",
      oninput: () => (state.budget_usd = budget.value === "" ? null : Number(budget.value)),
    });
    const judging = h(
      ".ex-stack",
      labelled("Judge model", judge),
      labelled("Budget ($)", budget),
      h("p.ex-note", "The judge is called for every row of every dataset."),
    );
    const offerJudge = () => {
      judging.hidden = !evaluators.some(
        (one) => one.judged && state.evaluators.includes(one.value),
      );
    };
    const run = guard(async () => {
      await ask("start", { name: name.value });
      state.shown = name.value;
      name.value = "";
      await load();
    });
    const group = (label, content) => h(".ex-field", h("span", label), content);
    state.datasets = state.datasets.filter((key) => datasets.some(({ value }) => value === key));
    offerJudge();
    const fields = [
      labelled("Name", name),
      group("Datasets", checklist(datasets, state.datasets)),
      group("Evaluators", checklist(evaluators, state.evaluators, offerJudge)),
      judging,
      submit("Run evaluation"),
    ];
    fill(setup, panel("New evaluation", form(".ex-stack.ex-padded", run, fields)));
  }

  function drawList({ evaluations, shown }) {
    const choose = guard((name) => {
      state.shown = name;
      return load();
    });
    const row = (evaluation) =>
      h(
        "tr",
        { onclick: () => choose(evaluation.name), "aria-selected": evaluation.name === shown },
        h("td", { title: evaluation.name }, button(h("strong.ex-clip", evaluation.name))),
        h("td", status(evaluation)),
        h("td", { title: evaluation.datasets }, evaluation.datasets),
        h("td", evaluation.started),
      );
    const headers = ["Evaluation", "Status", "Datasets", "Started (UTC)"].map((text) =>
      h("th", text),
    );
    const advice = "Tick datasets and evaluators, name the evaluation, and run it.";
    fill(
      list,
      evaluations.length
        ? h(".ex-list.ex-short", table(headers, evaluations.map(row)))
        : empty("No evaluations yet", advice),
    );
    clearTimeout(poll);
    if (evaluations.some((evaluation) => evaluation.status === "in_progress")) {
      poll = setTimeout(() => load().catch(view.complain), POLL_MS);
    }
  }

  async function drawOutcome(found) {
    figure.element.hidden = !found?.figure;
    if (!found) return fill(outcome);
    if (found.advice) return fill(outcome, panel(found.name, empty(...found.advice)));
    const cell = ({ value, notes }) =>
      h(
        "td.ex-figure",
        h("strong", value),
        notes.map((note) => h("small", note)),
      );
    const row = ({ metric, cells }) => h("tr", h("td", { title: metric }, metric), cells.map(cell));
    const header = ({ name, size }) => h("th.ex-wraps", name, " ", h("small", size));
    const headers = [h("th", "Metric"), found.datasets.map(header)];
    const title = [found.name, h("small", "Means with 95% intervals")];
    fill(outcome, panel(title, table(headers, found.rows.map(row))));
    await figure.draw(found.figure);
  }

  async function refresh() {
    drawSetup(await ask("choices"));
    await load();
  }
  const element = h(".ex-sidebar", setup, h(".ex-view", list, outcome, figure.element));
  return { element, refresh };
}
