// A page for labelling without Python: the Label view's card, with the browser in place of the
// workspace. See display/label_page.py for the data, and importers/labels.py for the saved file.

import { count, h } from "./dom.js";
import { button, empty, form, labelled, popover, submit } from "./controls.js";
import { frame } from "./frame.js";
import { labelling } from "./label.js";

const data = JSON.parse(document.getElementById("data").textContent);
const ROWS_AHEAD = 3;
const NOT_KEPT = "This browser cannot keep your progress. Press Save labels before you close it.";

// Two people who give no name must still count as two.
const fresh = () => ({ by: "", nameless: `person-${Math.random().toString(36).slice(2, 8)}` });
let progress = { ...fresh(), labels: {} };
let isKept = true;

/** Read the progress, which another tab may have added to, and store it again after a change. */
function sync(change) {
  try {
    if (isKept) progress = JSON.parse(localStorage.getItem(data.key)) ?? progress;
  } catch {
    isKept = false;
  }
  change?.();
  try {
    if (isKept && change) localStorage.setItem(data.key, JSON.stringify(progress));
  } catch {
    isKept = false;
  }
}

const ACTIONS = {
  open: () => ({ view: "label", defaults: { label: {} }, states: { label: { position: null } } }),
  file(state, { reference }) {
    if (data.files[reference].error) throw new Error(data.files[reference].error);
    return data.files[reference];
  },
  current(state, { position }) {
    sync();
    const total = data.rows.length;
    const waiting = data.rows.flatMap(({ id }, place) => (id in progress.labels ? [] : place));
    position = Math.min(position ?? state.position ?? waiting[0] ?? total, total);
    const rows = data.rows.slice(position, position + 1 + ROWS_AHEAD).map((row) => {
      const { value = null, reason, expected } = progress.labels[row.id] ?? {};
      return { ...row, given: value, reason, expected };
    });
    return { position, total, labelled: total - waiting.length, answers: data.answers, rows };
  },
  label(state, { row_id, ...said }) {
    sync(() => (progress.labels[row_id] = { ...said, at: Date.now() }));
  },
};

function pageView(view) {
  const save = view.guard(async () => {
    await card.saved();
    sync();
    const by = data.by ?? (progress.by.trim() || progress.nameless);
    const labels = Object.entries(progress.labels).map(([row, said]) => ({ row, ...said }));
    const text = JSON.stringify({ ...data.saved, by, labels }, null, 1);
    const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    const download = `labels-${by.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 40)}.json`;
    h("a", { href, download }).click();
    view.notify(`Saved ${count(labels.length)} in ${download}. Send that file back.`, "good");
  });
  const saveButton = () => button("Save labels", save, {}, "button.ex-button.ex-primary");
  const card = labelling(view, () => [
    empty("Every row is labelled", "Save the labels, and send the file to whoever asked for them."),
    h(".ex-row.ex-answers", saveButton()),
  ]);

  const name = h("input", {
    "aria-label": "Your name",
    readOnly: data.by !== null,
    oninput: () => sync(() => (progress.by = name.value)),
    // With the keyboard in this box, nothing would be labelled.
    onkeydown(event) {
      if (event.key !== "Enter" || event.isComposing) return;
      event.stopPropagation();
      card.focus();
    },
    onchange: () => setTimeout(() => document.activeElement === document.body && card.focus()),
  });
  const confirm = (close) =>
    form(
      ".ex-stack",
      view.guard(async () => {
        close();
        sync(() => (progress = { ...fresh(), labels: {} }));
        view.state.position = null;
        await refresh();
      }),
      h("p", "Clear the labels in this browser, for another person? Saved files are kept."),
      submit("Clear"),
    );

  async function refresh() {
    sync(() => {});
    name.value = data.by ?? progress.by;
    await card.restart();
    card.focus();
    if (!isKept) view.notify(NOT_KEPT, "bad");
  }

  const controls = h(
    ".ex-row.ex-wrap.ex-controls.ex-labelling-tools",
    labelled("Your name", name),
    h("span.ex-grow"),
    popover(button("Start again"), confirm),
    saveButton(),
  );
  return { element: h(".ex-view", controls, card.elements), refresh };
}

addEventListener("beforeunload", (event) => {
  if (!isKept && Object.keys(progress.labels).length) event.preventDefault();
});

const send = async ({ action, state, args }) => ACTIONS[action](state, args);
frame(document.querySelector("main"), { label: pageView }, { send }).root.classList.add("ex-alone");
