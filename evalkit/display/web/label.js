// Labelling a random sample by keyboard. No score, model or feedback comes with a row.

import { count, fill, h } from "./dom.js";
import { button, choice, empty, iconButton, labelled, panel, table } from "./controls.js";
import { reading, revealAnswer } from "./detail.js";

const SCROLLS = { ArrowUp: -0.2, ArrowDown: 0.2, PageUp: -0.9, PageDown: 0.9, " ": 0.9 };

export function labelView(view) {
  const { state, ask, guard } = view;
  const controls = h(".ex-row.ex-wrap.ex-controls");
  const header = h("header.ex-row");
  const body = h("div");
  const card = h(".ex-labelling", { tabIndex: 0, onkeydown }, header, body);
  // The next few rows come with each one, so that a key shows the next at once while it is saved.
  const rows = new Map();
  let sample, drawn;
  let saving = Promise.resolve();

  /** Do some work once all that was asked for before it is done. */
  function inTurn(work) {
    const done = saving.then(work);
    saving = done.catch(() => {});
    return done;
  }

  function take(found) {
    sample = found;
    found.rows?.forEach((row, offset) => rows.set(found.position + offset, row));
  }

  const reload = () =>
    inTurn(async () => {
      take(await ask("current"));
      state.position ??= sample.position;
      draw();
    });

  const move = guard((position) => {
    state.position = position === null ? null : Math.max(0, Math.min(position, sample.total));
    if (position !== null) draw();
    return reload();
  });

  const give = guard(async (value) => {
    const position = state.position++;
    draw();
    const saved = inTurn(async () => {
      if (!rows.has(position)) take(await view.tell("current", { position }));
      const row = rows.get(position);
      await view.tell("label", { row_id: row.id, value });
      row.given = value;
    }).catch((error) => {
      state.position = Math.min(state.position, position); // Back to what was not saved.
      throw error;
    });
    await Promise.all([saved, reload()]);
  });

  function onkeydown(event) {
    if (!sample?.total || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === " " && event.target !== card) return; // It presses a button.
    const answer = sample.answers.find(({ key }) => key === event.key.toLowerCase());
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const scroll = SCROLLS[event.key];
    if (!answer && !offset && !scroll) return;
    event.preventDefault();
    event.stopPropagation();
    const box = body.querySelector(".ex-reading");
    if (scroll) box?.scrollBy(0, scroll * box.clientHeight);
    else if (event.repeat || state.position === null) return;
    else if (offset) move(state.position + offset);
    else if (state.position < sample.total) give(answer.value);
  }

  const choose = guard(async (changes) => {
    await saving;
    Object.assign(state, changes, { position: null });
    await restart();
  });

  async function restart() {
    sample = drawn = null;
    rows.clear();
    fill(header);
    fill(body);
    const choices = await ask("choices");
    drawControls(choices);
    await reload();
  }

  function drawControls({ dataset, datasets, scales, size }) {
    const input = (name, attributes, parse) =>
      h("input", {
        ...attributes,
        onchange: ({ target }) => choose({ [name]: parse(target.value) }),
      });
    const one = (name, label, options, chosen) =>
      choice(label, { options, chosen }, (value) => choose({ [name]: value }));
    const texts = (label, value) => ({ value, "aria-label": label });
    fill(
      controls,
      one("dataset", "Sample from", datasets, dataset),
      labelled("Rows", input("size", { ...texts("Rows", size), type: "number", min: 1 }, Number)),
      labelled(
        "Save as metric",
        input("name", texts("Save as metric", state.name), (name) => name.trim()),
      ),
      one("scale", "Scale", scales, state.scale),
    );
  }

  function question(row) {
    const answer = ({ key, label, value }) =>
      button([h("kbd", key.toUpperCase()), label], () => give(value), {
        "aria-pressed": row.given !== null && Number(row.given) === Number(value),
      });
    return [
      h(".ex-reading", reading(view, row)),
      h(".ex-row.ex-wrap.ex-answers", sample.answers.map(answer)),
    ];
  }

  function ending({ total, labelled: done, agreement }) {
    const title = done === total ? "The sample is labelled" : `${count(total - done)} skipped`;
    const advice =
      done === total
        ? "Raise Rows to label more. Code shows how to check a judge against these labels."
        : "Go back and label them: leaving out the hard rows makes a judge look better than it is.";
    const cells = (tag, texts) => texts.map((text) => h(tag, text));
    const row = (texts) => h("tr", cells("td", texts));
    return [
      empty(title, advice),
      done < total &&
        h(
          ".ex-row.ex-answers",
          button("Go to the first skipped row", () => move(null)),
        ),
      agreement?.rows.length > 0 &&
        panel(
          "Agreement with your labels",
          table(cells("th", agreement.columns), agreement.rows.map(row)),
        ),
    ];
  }

  function draw() {
    if (sample.advice) return fill(body, empty(...sample.advice));
    const { total } = sample;
    const position = (state.position = Math.min(state.position, total));
    const focused = card.contains(card.getRootNode().activeElement);
    const row = rows.get(position);
    fill(
      header,
      h(
        "strong",
        position < total ? `Row ${count(position + 1)} of ${count(total)}` : "End of the sample",
      ),
      h("progress.ex-grow", { max: total, value: sample.labelled }),
      h("span.ex-note", `${count(sample.labelled)} labelled`),
      iconButton("left", "Back (←)", () => move(position - 1), { "aria-disabled": position === 0 }),
      iconButton("right", "Skip (→)", () => move(position + 1), {
        "aria-disabled": position === total,
      }),
    );
    // Drawing the same row again would throw away how far it has been read.
    if (!row || drawn !== row.id) {
      const ended = position === total && sample.position === total;
      fill(body, row ? question(row) : ended ? ending(sample) : h(".ex-reading", "Loading…"));
      revealAnswer(body.querySelector(".ex-reading"));
      if (focused) card.focus({ preventScroll: true });
    }
    drawn = row?.id;
  }

  async function refresh() {
    await restart();
    // Only after a click in the explorer, or in a page of its own: keys for a cell would label rows.
    const root = card.closest(".ex-root");
    const active = card.getRootNode().activeElement;
    if (root?.contains(active) || root?.closest(".ex-page")) card.focus({ preventScroll: true });
  }

  const help = h(
    "p.ex-note",
    "Scores, models and feedback are hidden, so that they cannot sway you. ",
    "Click the card, then use the keys: ← and → move, ↑ and ↓ scroll.",
  );
  return { element: h(".ex-view", controls, card, help), refresh };
}
