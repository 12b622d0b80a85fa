// Labelling a queue's rows by keyboard. No score, model or feedback comes with a row.

import { count, fill, h } from "./dom.js";
import { button, choice, empty, iconButton, labelled, panel, table } from "./controls.js";
import { reading, revealAnswer } from "./detail.js";

const SCROLLS = { ArrowUp: -0.2, ArrowDown: 0.2, PageUp: -0.9, PageDown: 0.9, " ": 0.9 };
const MARGIN = "Half the width of the 95% interval of the mean. More labels narrow it.";
const NOTE_KEYS = { c: "reason", a: "expected" };

/**
 * The card on which rows are labelled, in the explorer and in a page of its own. `ending` draws
 * what follows the last row, once every row has a label.
 */
export function labelling(view, ending) {
  const { state, ask, guard } = view;
  const header = h("header.ex-row");
  const body = h("div");
  const card = h(".ex-labelling", { tabIndex: 0, onkeydown }, header, body);
  // The next few rows come with each one, so that a key shows the next at once while it is saved.
  const rows = new Map();
  const notes = new Map(); // What has been typed about each row, by its id.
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

  async function store(row, value) {
    const { reason, expected } = { ...row, ...notes.get(row.id) };
    await view.tell("label", { row_id: row.id, value, reason, expected });
    row.given = value;
  }

  const give = guard(async (value) => {
    const position = state.position++;
    draw();
    const saved = inTurn(async () => {
      if (!rows.has(position)) take(await view.tell("current", { position }));
      await store(rows.get(position), value);
    }).catch((error) => {
      state.position = Math.min(state.position, position); // Back to what was not saved.
      throw error;
    });
    await Promise.all([saved, reload()]);
  });

  function onkeydown(event) {
    if (!sample?.total || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.matches("textarea")) return finishTyping(event);
    if (event.key === " " && event.target !== card) return; // It presses a button.
    const field = body.querySelector(`[name="${NOTE_KEYS[event.key.toLowerCase()]}"]`);
    const answer = sample.answers.find(({ key }) => key === event.key.toLowerCase());
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const scroll = SCROLLS[event.key];
    if (!answer && !offset && !scroll && !field) return;
    event.preventDefault();
    event.stopPropagation();
    const box = body.querySelector(".ex-reading");
    if (field) field.focus();
    else if (scroll) box?.scrollBy(0, scroll * box.clientHeight);
    else if (event.repeat || state.position === null) return;
    else if (offset) move(state.position + offset);
    else if (state.position < sample.total) give(answer.value);
  }

  function finishTyping(event) {
    const isEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (!isEnter && event.key !== "Escape") return;
    event.preventDefault();
    event.stopPropagation();
    card.focus({ preventScroll: true });
  }

  function question(row) {
    const isGiven = (value) => row.given !== null && [value, Number(value)].includes(row.given);
    const answer = ({ key, label, value }) =>
      button([key && h("kbd", key.toUpperCase()), label], () => give(value), {
        "aria-pressed": isGiven(value),
      });
    const note = (key, label) => {
      const name = NOTE_KEYS[key];
      const box = h("textarea", {
        name,
        rows: 1,
        placeholder: label,
        "aria-label": label,
        value: { ...row, ...notes.get(row.id) }[name] ?? "",
        oninput: () => notes.set(row.id, { ...notes.get(row.id), [name]: box.value }),
        // A note is stored with its label, which a row that is visited again has already.
        onchange: guard(() => inTurn(() => row.given !== null && store(row, row.given))),
      });
      return h("label.ex-row", h("kbd", key.toUpperCase()), box);
    };
    return [
      h(".ex-reading", reading(view, row)),
      h(
        ".ex-labelling-foot",
        h(".ex-notes", note("c", "Comment"), note("a", "The right answer")),
        h(".ex-row.ex-wrap.ex-answers", sample.answers.map(answer)),
      ),
    ];
  }

  function end({ total, labelled: done }) {
    if (done === total) return ending(sample);
    const advice =
      "Go back and label them: leaving out the hard rows makes a judge look better than it is.";
    return [
      empty(`${count(total - done)} skipped`, advice),
      h(
        ".ex-row.ex-answers",
        button("Go to the first skipped row", () => move(null)),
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
      sample.margin && h("span.ex-note", { title: MARGIN }, sample.margin),
      iconButton("left", "Back (←)", () => move(position - 1), { "aria-disabled": position === 0 }),
      iconButton("right", "Skip (→)", () => move(position + 1), {
        "aria-disabled": position === total,
      }),
    );
    // Drawing the same row again would throw away how far it has been read.
    if (!row || drawn !== row.id) {
      const ended = position === total && sample.position === total;
      fill(body, row ? question(row) : ended ? end(sample) : h(".ex-reading", "Loading…"));
      revealAnswer(body.querySelector(".ex-reading"));
      if (focused) card.focus({ preventScroll: true });
    }
    drawn = row?.id;
  }

  /** Forget the rows, do any work that changes them, and load them again. */
  async function restart(prepare) {
    await saving;
    sample = drawn = null;
    rows.clear();
    notes.clear();
    fill(header);
    fill(body);
    await prepare?.();
    await reload();
  }

  function focus() {
    // Only after a click in the explorer, or in a page of its own: keys for a cell would label rows.
    const root = card.closest(".ex-root");
    const active = card.getRootNode().activeElement;
    if (root?.contains(active) || root?.closest(".ex-page")) card.focus({ preventScroll: true });
  }

  const help = h(
    "p.ex-note",
    "Scores, models and others' labels are hidden, so that they cannot sway you. ",
    "Click the card, then use the keys: ← and → move, ↑ and ↓ scroll, Enter ends a note.",
  );
  return { elements: [card, help], restart, focus, saved: () => saving };
}

function outcome({ outcome, agreement }) {
  const advice = "Raise Rows to label more. Code shows how to check a judge against these labels.";
  const cells = (tag, texts) => texts.map((text) => h(tag, text));
  const row = (texts) => h("tr", cells("td", texts));
  return [
    empty("The sample is labelled", `${outcome ?? ""} ${advice}`),
    agreement?.rows.length > 0 &&
      panel(
        "Agreement with the labels",
        table(cells("th", agreement.columns), agreement.rows.map(row)),
      ),
  ];
}

export function labelView(view) {
  const { state, ask, guard } = view;
  const controls = h(".ex-row.ex-wrap.ex-controls");
  const card = labelling(view, outcome);
  const restart = (changes) =>
    card.restart(async () => {
      Object.assign(state, changes);
      drawControls(await ask("choices"));
    });
  const choose = guard((changes) => restart({ ...changes, position: null }));

  function drawControls({ dataset, datasets, scales, size, guides }) {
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
      guides.length > 0 && one("guide", "Rows chosen by", guides, state.guide),
      labelled("Your name", input("by", texts("Your name", state.by), String)),
    );
  }

  async function refresh() {
    await restart();
    card.focus();
  }
  return { element: h(".ex-view", controls, card.elements), refresh };
}
