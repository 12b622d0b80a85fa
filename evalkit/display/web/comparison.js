// The parts of a comparison: verdicts, what they pool, and cases with both outputs side by side.
// See views/changes.py for the data.

import { count, h } from "./dom.js";
import { button, folded, pill } from "./controls.js";
import { conversation, turn } from "./detail.js";

const TONES = { better: "better", worse: "bad", "new errors": "bad" };
const PARTS_IN_VIEW = 6;
const toneOf = (verdict) => TONES[verdict] ?? "plain";

/** A verdict with its sentence, and anything that goes below that. */
export const verdictLine = (verdict, sentence, ...below) =>
  h(
    ".ex-verdict",
    { "data-tone": toneOf(verdict) },
    verdict && pill(verdict, toneOf(verdict)),
    h("div", h("p", sentence), below),
  );

export function notes(texts) {
  const lines = texts.map((note) => h("p.ex-note", note));
  return lines.length > 3 ? folded("Notes", lines) : lines;
}

/** The verdict for each model or prompt that a comparison pools. */
export function pooledParts({ summary, parts }, onClick) {
  const line = (part) =>
    h(
      ".ex-part",
      pill(part.verdict ?? "shift", toneOf(part.verdict)),
      onClick ? button(part.name, () => onClick(part)) : h("span", part.name),
      h("small", part.text),
    );
  const rest = parts.slice(PARTS_IN_VIEW);
  return h(
    "section.ex-panel.ex-parts",
    h("h3", summary),
    parts.slice(0, PARTS_IN_VIEW).map(line),
    rest.length > 0 && folded(`${count(rest.length)} more`, rest.map(line)),
  );
}

/** Pieces of a word diff, the changed ones in `tag`: "del" or "ins". */
const marked = (pieces, tag) =>
  h(
    ".ex-text",
    pieces.map(([text, changed]) => (changed ? h(tag, text) : text)),
  );

function side(view, label, { pieces, from, score, reason, failed, turns = [] }, tag) {
  const name = from ? `${label} · ${from}` : label;
  return h(
    ".ex-side",
    h(".ex-row", h("span.ex-role.ex-grow", name), score && pill(score.text, score.tone ?? "plain")),
    marked(pieces, tag),
    reason && h(".ex-reason", { "data-tone": failed ? "bad" : null }, reason),
    turns.length > 0 && folded("Conversation", conversation(view, turns)),
  );
}

export const sides = (view, labels, { old, new: changed }) =>
  h(
    ".ex-sides",
    old && side(view, labels[0], old, "del"),
    changed && side(view, labels[1], changed, "ins"),
  );

const line = (name, text) => text && h(".ex-line", h("span.ex-role", name), h(".ex-text", text));

export const caseCard = (view, labels, item) =>
  h(
    "article.ex-case",
    h(
      "header.ex-row.ex-wrap",
      h("strong.ex-text.ex-grow", item.scenario),
      h("small", item.means),
      item.change && pill(item.change, item.tone),
    ),
    line("Input", item.input),
    item.files?.length > 0 && turn(view, { role: "", files: item.files }),
    line("Expected", item.expected),
    sides(view, labels, item),
  );

export const promptDiff = (view, labels, parts) =>
  h(
    "details.ex-case.ex-prompts",
    { open: true },
    h("summary", "What changed in the prompt"),
    parts.map((part) =>
      sides(
        view,
        labels.map((label) => `${part.name} · ${label}`),
        part,
      ),
    ),
  );
