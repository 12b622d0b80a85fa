// The cases behind one difference, with both outputs side by side.

import { h } from "./dom.js";
import { pill } from "./controls.js";
import { conversation, folded, marked } from "./conversation.js";

function side(label, { pieces, from, score, reason, failed, turns = [] }, tag) {
  const name = from ? `${label} · ${from}` : label;
  return h(
    ".ex-side",
    h(".ex-row", h("span.ex-role.ex-grow", name), score && pill(score.text, score.tone ?? "plain")),
    marked(pieces, tag),
    reason && h(".ex-reason", { "data-tone": failed ? "bad" : null }, reason),
    turns.length > 0 && folded("Conversation", conversation(turns)),
  );
}

const sides = (labels, { old, new: changed }) =>
  h(".ex-sides", old && side(labels[0], old, "del"), changed && side(labels[1], changed, "ins"));

const line = (name, text) => text && h(".ex-line", h("span.ex-role", name), h(".ex-text", text));

export const caseCard = (labels, item) =>
  h(
    "article.ex-case",
    h(
      "header.ex-row",
      h("strong.ex-clip.ex-grow", { title: item.scenario }, item.scenario),
      h("small", item.means),
      item.change && pill(item.change, item.tone),
    ),
    line("Input", item.input),
    line("Expected", item.expected),
    sides(labels, item),
  );

export const promptDiff = (labels, parts) =>
  h(
    "details.ex-case.ex-prompts",
    { open: true },
    h("summary", "What changed in the prompt"),
    parts.map((part) =>
      sides(
        labels.map((label) => `${part.name} · ${label}`),
        part,
      ),
    ),
  );
