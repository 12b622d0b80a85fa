// A row's text: its conversation, its scores, and the words that differ from another's.

import { h } from "./dom.js";
import { pill } from "./controls.js";

const toolCall = (call) => h(".ex-call", h("strong", call.name), h("pre", call.arguments));

export const turn = ({ role, text, tool_calls: calls = [] }) =>
  h(
    ".ex-turn",
    { "data-role": role },
    h("span.ex-role", role),
    text && h(".ex-text", text),
    calls.map(toolCall),
  );

export const conversation = (turns) =>
  turns.length
    ? h(".ex-conversation", turns.map(turn))
    : h("p.ex-note", "No text was recorded for this row.");

/** Scroll a box so that the end of its conversation shows: a long one would hide the answer. */
export function revealAnswer(box) {
  const answer = box?.querySelector(".ex-conversation > :last-child");
  if (!answer) return;
  const depth = answer.getBoundingClientRect().top - box.getBoundingClientRect().top;
  if (depth > box.clientHeight - 60) box.scrollTop = depth - box.clientHeight / 2;
}

export const score = ({ name, text, tone, reason }) =>
  h(".ex-score", h("span.ex-clip", name), pill(text, tone), reason && h(".ex-reason", reason));

/** Pieces of a word diff, the changed ones in `tag`: "del" or "ins". */
export const marked = (pieces, tag) =>
  h(
    ".ex-text",
    pieces.map(([text, changed]) => (changed ? h(tag, text) : text)),
  );

export const facts = (pairs) =>
  h(
    ".ex-facts",
    pairs.map(([name, value]) => [h("span.ex-note", name), h(".ex-text", value)]),
  );

export const folded = (title, ...children) => h("details", h("summary", title), children);
