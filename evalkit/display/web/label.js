// Labelling a random sample by keyboard. The kernel sends no score, model or feedback with a row.

import { count, fill, h } from "./dom.js";
import { button, choice, empty, iconButton, labelled, panel, table } from "./controls.js";
import { conversation, revealAnswer, turn } from "./conversation.js";

export function labelView(view) {
  const { state, ask, guard } = view;
  const controls = h(".ex-row.ex-wrap.ex-controls");
  const card = h(".ex-labelling", { tabIndex: 0, onkeydown });
  let shown;
  let working = false;

  // A key pressed before the next row is on screen would label a row that nobody has read.
  const step = guard(async (work) => {
    if (working) return;
    working = true;
    try {
      await work();
      draw(await ask("current"));
    } finally {
      working = false;
    }
  });
  const move = (position) =>
    step(() => (state.position = Math.max(0, Math.min(position, shown.total))));
  const give = (value) =>
    step(async () => {
      await ask("label", { row_id: shown.row.id, value });
      state.position = shown.position + 1;
    });

  function onkeydown(event) {
    if (!shown?.total || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    const answer = shown.row && shown.answers.find(({ key }) => key === event.key.toLowerCase());
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!answer && !offset) return;
    event.preventDefault();
    if (answer) give(answer.value);
    else move(shown.position + offset);
  }

  function drawControls({ datasets, scales }) {
    const choose = guard(async (changes) => {
      Object.assign(state, changes, { position: null });
      shown = null;
      fill(card);
      draw(await ask("current"));
    });
    const input = (name, attributes, parse) =>
      h("input", {
        ...attributes,
        value: state[name],
        onchange: ({ target }) => choose({ [name]: parse(target.value) }),
      });
    const one = (name, label, options) =>
      choice(label, { options, chosen: state[name] }, (value) => choose({ [name]: value }));
    fill(
      controls,
      one("dataset", "Sample from", datasets),
      labelled("Rows", input("size", { type: "number", min: 1 }, Number)),
      labelled("Save as metric", input("name", {}, String)),
      one("scale", "Scale", scales),
    );
  }

  function question({ row, answers }) {
    const answer = ({ key, label, value, given }) =>
      button([h("kbd", key.toUpperCase()), label], () => give(value), {
        "aria-pressed": given,
      });
    return [
      h(".ex-reading", conversation(row.turns), row.references.map(turn)),
      h(".ex-row.ex-answers", answers.map(answer)),
    ];
  }

  function ending({ total, labelled: done, agreement }) {
    const title = done === total ? "The sample is labelled" : `${count(total - done)} skipped`;
    const advice =
      done === total
        ? "Press Code to see how to check a judge against these labels."
        : "Go back and label them: leaving out the hard rows makes a judge look better than it is.";
    const cells = (tag, texts) => texts.map((text) => h(tag, text));
    return [
      empty(title, advice),
      done < total &&
        h(
          ".ex-row.ex-answers",
          button("Go to the first skipped row", () => step(() => (state.position = null))),
        ),
      agreement?.rows.length > 0 &&
        panel(
          "Agreement with your labels",
          table(
            cells("th", agreement.columns),
            agreement.rows.map((row) => h("tr", cells("td", row))),
          ),
        ),
    ];
  }

  function draw(found) {
    shown = found;
    if (found.advice) return fill(card, empty(...found.advice));
    const { position, total } = found;
    const focused = card.contains(document.activeElement);
    fill(
      card,
      h(
        "header.ex-row",
        h(
          "strong",
          found.row ? `Row ${count(position + 1)} of ${count(total)}` : "End of the sample",
        ),
        h("progress.ex-grow", { max: total, value: found.labelled }),
        h("span.ex-note", `${count(found.labelled)} labelled`),
        iconButton("left", "Back (←)", () => move(position - 1), { disabled: position === 0 }),
        iconButton("right", "Skip (→)", () => move(position + 1), { disabled: !found.row }),
      ),
      found.row ? question(found) : ending(found),
    );
    revealAnswer(card.querySelector(".ex-reading"));
    if (focused) card.focus({ preventScroll: true });
  }

  async function refresh() {
    const choices = await ask("choices");
    state.dataset = choices.dataset;
    drawControls(choices);
    draw(await ask("current"));
    // Only after a click on the tab: keys meant for a cell would label rows.
    const clicked = card.closest(".ex-root")?.contains(document.activeElement);
    if (clicked) card.focus({ preventScroll: true });
  }

  const help = h(
    "p.ex-note",
    "Scores, models and feedback are hidden, so that they cannot sway you. ",
    "Click the card, then use the keys; ← and → move.",
  );
  return { element: h(".ex-view", controls, card, help), refresh };
}
