// Evaluations: start one, watch its status, and read its datasets side by side.

import { count, fill, h, latest } from "./dom.js";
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

const POLL_MS = 700;
const STATUSES = {
  in_progress: ["in progress", "busy"],
  completed: ["completed", "good"],
  with_errors: ["has errors", "bad"],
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
    // Python hears of every change, so that the code, there and here, is that of the form.
    const change = guard((changes) => {
      Object.assign(state, changes);
      offerJudge();
      return ask("keep");
    });
    const name = h("input", {
      required: true,
      value: state.name,
      placeholder: "Such as march-review",
      oninput: () => change({ name: name.value }),
    });
    const judge = h("input", {
      value: state.judge,
      placeholder: defaultJudge ?? "Such as gpt-5-mini",
      oninput: () => change({ judge: judge.value }),
    });
    const budget = h("input", {
      type: "number",
      min: 0,
      step: "any",
      value: state.budget_usd,
      placeholder: "No limit",
      oninput: () => change({ budget_usd: budget.value === "" ? null : Number(budget.value) }),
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
      state.shown = await ask("start");
      state.name = name.value = "";
      await load();
    });
    const group = (label, content) => h(".ex-field", h("span", label), content);
    state.datasets = state.datasets.filter((key) => datasets.some(({ value }) => value === key));
    offerJudge();
    const fields = [
      labelled("Name", name),
      group("Datasets", checklist(datasets, state.datasets, change)),
      group("Evaluators", checklist(evaluators, state.evaluators, change)),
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
        h("td.ex-wraps", button(h("strong", evaluation.name))),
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
    } else if (poll) {
      poll = null;
      guard(async () => drawSetup(await ask("choices")))(); // The rows have new metrics.
    }
  }

  function progress({ done, total, text, can_stop: canStop }, name) {
    const stop = guard(async () => {
      await ask("stop", { name });
      await load();
    });
    return h(
      ".ex-row.ex-wrap.ex-padded",
      h("progress.ex-grow", total ? { max: total, value: done } : {}),
      total > 0 && h("span", `${count(done)} of ${count(total)} scores`),
      h("span.ex-note", text),
      canStop && button("Stop", stop),
    );
  }

  async function drawOutcome(found) {
    figure.element.hidden = !found?.figure;
    if (!found) return fill(outcome);
    if (found.progress)
      return fill(outcome, panel(found.name, progress(found.progress, found.name)));
    if (found.advice) return fill(outcome, panel(found.name, empty(...found.advice)));
    const cell = ({ value, notes }) =>
      h(
        "td.ex-figure",
        h("strong", value),
        notes.map((note) => h("small", note)),
      );
    const row = ({ metric, cells }) => h("tr", h("td.ex-wraps", metric), cells.map(cell));
    const header = ({ name, size }) => h("th.ex-wraps", name, " ", h("small", size));
    const headers = [h("th", "Metric"), found.datasets.map(header)];
    const title = [found.name, h("small", "Means with 95% intervals")];
    const problems = found.problems.map((text) =>
      h("p.ex-reason.ex-problem", { "data-tone": "bad" }, text),
    );
    fill(outcome, panel(title, problems, table(headers, found.rows.map(row))));
    await figure.draw(found.figure);
  }

  async function refresh() {
    drawSetup(await ask("choices"));
    await load();
  }
  const element = h(".ex-sidebar", setup, h(".ex-view", list, outcome, figure.element));
  return { element, refresh };
}
