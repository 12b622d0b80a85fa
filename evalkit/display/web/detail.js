// One row in full: its conversation, files, steps and scores. See views/detail.py for the data.

import { count, fill, h } from "./dom.js";
import { folded, pill } from "./controls.js";

const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

/** A file's content. Only kinds that can run no script in the page are shown; others download. */
function content(type, { base64, name }) {
  const source = `data:${type};base64,${base64}`;
  const blob = (type) => URL.createObjectURL(new Blob([bytesOf(base64)], { type }));
  const [family] = type.split("/");
  const download = h("a", { href: blob("application/octet-stream"), download: name }, "Download");
  let shown;
  if (family === "image") {
    const onclick = () => shown.classList.toggle("ex-whole");
    shown = h("img", { src: source, alt: type, onclick });
  } else if (family === "audio" || family === "video") {
    shown = h(family, { src: source, controls: true });
  } else if (type === "application/pdf") {
    shown = h("iframe", { src: blob(type), title: "PDF" });
  } else if (family === "text") {
    shown = h("pre", new TextDecoder().decode(bytesOf(base64).slice(0, 20000)));
  }
  return [shown, h("small", type, " · ", download)];
}

function file(view, { type, reference, url }) {
  // To fetch it would tell its server who is reading.
  if (url) return h(".ex-file", h("small", `${type} at ${url}`));
  const holder = h(".ex-file", h("small", type));
  view.file(reference).then(
    (found) => fill(holder, content(type, found)),
    (error) => fill(holder, h("small", `${type}: ${error.message}`)),
  );
  return holder;
}

const toolCall = (call) => h(".ex-call", h("strong", call.name), h("pre", call.arguments));

export const turn = (view, { role, name, failed, text, thoughts, tool_calls, files }) =>
  h(
    ".ex-turn",
    { "data-role": role, "data-failed": failed },
    h("span.ex-role", role === "tool" ? (failed ? "tool error" : "tool result") : role),
    name && h("code", name),
    thoughts && folded("Thoughts", h(".ex-thoughts", thoughts)),
    text && h(".ex-text", text),
    files?.map((one) => file(view, one)),
    tool_calls?.map(toolCall),
  );

export const conversation = (view, turns) =>
  turns.length
    ? h(
        ".ex-conversation",
        turns.map((one) => turn(view, one)),
      )
    : h("p.ex-note", "No text was recorded for this row.");

/** What was said, and what is known of the right answer. */
export const reading = (view, { turns, references }) => [
  conversation(view, turns),
  references.map((one) => turn(view, one)),
];

/** Scroll a box so that the end of its conversation shows: a long one would hide the answer. */
export function revealAnswer(box) {
  const answer = box?.querySelector(".ex-conversation > :last-child");
  if (!answer) return;
  const reveal = () => {
    const depth = answer.getBoundingClientRect().top - box.getBoundingClientRect().top;
    if (depth > box.clientHeight - 60) box.scrollTop += depth - box.clientHeight / 2;
  };
  reveal();
  // Files come later and push it down again. A reader who has scrolled by then is left there.
  let isRead = false;
  for (const type of ["wheel", "pointerdown", "keydown"]) {
    box.addEventListener(type, () => (isRead = true), { passive: true });
  }
  box.addEventListener("load", () => isRead || reveal(), true);
}

const score = ({ name, text, tone, reason }) =>
  h(".ex-score", h("span.ex-text", name), pill(text, tone), reason && h(".ex-reason", reason));

/** A step as a line of the tree, which opens to what went in and came out. */
function step(view, one) {
  if (one.left_out) return h("p.ex-note", `${count(one.left_out)} more steps are in ws.steps.`);
  const [start, length] = one.bar ?? [];
  const summary = h(
    "summary",
    { style: `--depth: ${Math.min(one.depth, 12)}` },
    h(
      "span.ex-text",
      h("strong", one.name),
      " ",
      h("small", one.kind),
      one.error && [" ", pill("failed", "bad")],
    ),
    h("small", [one.cost, one.duration].filter(Boolean).join(" · ")),
    h(".ex-span", one.bar && h("i", { style: `left: ${100 * start}%; width: ${100 * length}%` })),
  );
  const attributes = { "data-tone": one.error ? "bad" : "busy", "aria-current": one.is_this };
  const details = h("details.ex-step", { ...attributes, open: one.is_cause }, summary);
  const turns = [...one.turns, ...(one.error ? [{ role: "error", text: one.error }] : [])];
  const open = () => details.append(conversation(view, turns));
  details.addEventListener("toggle", open, { once: true });
  return details;
}

const facts = (pairs) =>
  h(
    ".ex-facts",
    pairs.map(([name, value]) => [h("span.ex-note", name), h(".ex-text", value)]),
  );

const section = (title, items, draw) => items?.length > 0 && [h("h4", title), draw(items)];

export const rowDetail = (view, row) => [
  reading(view, row),
  section("Metrics", row.scores, (scores) => scores.map(score)),
  section("Steps", row.steps, (steps) =>
    h(
      "div",
      steps.map((one) => step(view, one)),
    ),
  ),
  section("Metadata", row.metadata, facts),
  section("Details", row.facts, facts),
  row.bodies?.map(([name, text]) => folded(name, h("pre", text))),
];
